"""Record the runs of Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from gradstore.torch.callbacks import Recording

__all__ = ["GradStoreCallback"]


class GradStoreCallback(Recording, TrainerCallback):
    """`Trainer(..., callbacks=[GradStoreCallback("runs.gs", "run")])`; takes the options of `record`.

    `run@N` is the Trainer's `global_step` N, and what the Trainer logs becomes that step's meta.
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
        logs = {key: value for key, value in objects["logs"].items() if key != "step"}
        if self.recorder and "train_runtime" not in logs:  # the closing timings would change the last CID every time
            self.recorder.log(**logs)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.close()
