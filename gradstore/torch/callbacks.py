"""The base class of the callbacks for Hugging Face's Trainer and for Lightning."""

import os
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradstore.recording.options import parse_options
from gradstore.store import Store
from gradstore.torch.ranks import find_membership
from gradstore.torch.recorder import TorchOptions, TorchRecorder, record


class RecordingCallback:
    """Records from `_start` to `close`. When the trainer resumes from a checkpoint, the ref is rewound to that step."""

    def __init__(self, store: Store | str | os.PathLike[str], ref: str, **options: Any) -> None:
        parse_options(TorchOptions, options)  # to report a wrong option before training starts
        self._store, self._ref, self._options = store, ref, options
        self._open = ExitStack()
        self.recorder: TorchRecorder | None = None
        """The recorder, for calling `log` or `dump`. None outside training, and on a process that does not record."""

    def _start(
        self, model: nn.Module, optimizer: Optimizer, step: int, scaler: Any, extra: dict[str, Any], is_main: bool
    ) -> None:
        self.close()
        if not is_main and not find_membership(model, self._options.get("ranks", "auto"), self._options.get("group")):
            return
        options = {"start_step": step, "rewind": step > 0, "extra": extra} | self._options
        with ExitStack() as opened:
            store = self._store if isinstance(self._store, Store) else opened.enter_context(Store(self._store))
            self.recorder = opened.enter_context(record(store, self._ref, model, optimizer, scaler=scaler, **options))
            self._open = opened.pop_all()

    def _catch_up(self, step: int) -> None:
        """Record the steps that the trainer counted without calling the optimizer."""
        while self.recorder and self.recorder.step < step:
            self.recorder.skip()

    def _flush(self) -> None:
        """Called when the trainer saves a checkpoint, so that a killed run can resume from it without a gap."""
        if self.recorder:
            self.recorder.flush()

    def close(self, error: BaseException | None = None) -> None:
        """Write the remaining steps and stop recording. Call it yourself if the trainer fails without calling back."""
        self.recorder = None
        self._open.__exit__(type(error) if error else None, error, None)
