"""Record the runs of Lightning's Trainer."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from gradstore.runs.attachments import numbered
from gradstore.torch.callbacks import RecordingCallback
from gradstore.torch.intercepting import intercepting

__all__ = ["GradStoreCallback"]


class GradStoreCallback(RecordingCallback, Callback):
    """Record a Lightning run under `ref`, in a store or at a path. The options are those of `gradstore.torch.record`.

    Step N is the Trainer's `global_step` N, and its meta has the loss of its last batch. With several optimizers,
    each of their updates is a step, as it is for `global_step`.

        Trainer(callbacks=[GradStoreCallback("runs.gs", "run")])
    """

    _loss: Any = None
    _step_before_batch = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        extra = {numbered("scheduler", at): each.scheduler for at, each in enumerate(trainer.lr_scheduler_configs)}
        extra |= {"scaler": scaler} if scaler else {}
        self._start(pl_module, trainer.optimizers, trainer.global_step, scaler, extra, trainer.is_global_zero)
        self._open.enter_context(intercepting(trainer.strategy, "training_step", self._training_step))

    def _training_step(self, training_step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Callbacks get the loss only after Lightning has divided it by `accumulate_grad_batches`."""
        self._step_before_batch = self.recorder.step if self.recorder else 0
        outputs = training_step(*arguments, **options)
        self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        return outputs

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._catch_up(trainer.global_step)
        loss, self._loss = self._loss, None
        if self.recorder and self.recorder.step > self._step_before_batch and loss is not None:
            self.recorder.log(loss=loss)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._flush()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.close(exception)
