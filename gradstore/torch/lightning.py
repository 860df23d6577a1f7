"""Record the runs of Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from gradstore.errors import InvalidInputError
from gradstore.torch.callbacks import RecordingCallback

__all__ = ["GradStoreCallback"]


class GradStoreCallback(RecordingCallback, Callback):
    """Record a Lightning run under `ref`, in a store or at a path. The options are those of `gradstore.torch.record`.

    Step N is the Trainer's `global_step` N, and its meta has the loss of its last batch.

        Trainer(callbacks=[GradStoreCallback("runs.gs", "run")])
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise InvalidInputError(f"a run has one optimizer, not {len(trainer.optimizers)}; call `record` for each")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        objects = {"scheduler": next((each.scheduler for each in trainer.lr_scheduler_configs), None), "scaler": scaler}
        extra = {name: each for name, each in objects.items() if each}
        self._start(pl_module, trainer.optimizers[0], trainer.global_step, scaler, extra, trainer.is_global_zero)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._catch_up(trainer.global_step)
        if self.recorder and isinstance(outputs, Mapping) and "loss" in outputs:
            self.recorder.log(loss=outputs["loss"])

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._flush()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.close(exception)
