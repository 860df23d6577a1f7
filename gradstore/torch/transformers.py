"""Record the runs of Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from gradstore.torch.callbacks import RecordingCallback

__all__ = ["GradStoreCallback"]

_NOT_LOGGED = ("step", "train_runtime", "train_tokens_per_second")  # timings would give every run another CID


class GradStoreCallback(RecordingCallback, TrainerCallback):
    """Record a Trainer's run under `ref`, in a store or at a path. The options are those of `gradstore.torch.record`.

    Step N is the Trainer's `global_step` N, and its meta has the values that the Trainer logs.

        Trainer(model, args, callbacks=[GradStoreCallback("runs.gs", "run")])
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        scaler = getattr(objects["optimizer"], "scaler", None)
        extra = {name: each for name, each in (("scheduler", objects["lr_scheduler"]), ("scaler", scaler)) if each}
        self._start(
            objects["model"], objects["optimizer"], state.global_step, scaler, extra, state.is_world_process_zero
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._catch_up(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        logs = objects["logs"]
        if self.recorder and not {"train_runtime", "train_loss"} <= logs.keys():  # the final summary is of no step
            self.recorder.log(**{key: value for key, value in logs.items() if key not in _NOT_LOGGED})

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.close()
