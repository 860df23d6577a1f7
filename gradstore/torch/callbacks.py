"""The base class of the callbacks for Hugging Face's Trainer and for Lightning."""

import os
from contextlib import ExitStack
from itertools import count
from typing import Any

from torch import nn

from gradstore.recording.options import parse_options
from gradstore.store import Store
from gradstore.torch.ranks import find_membership
from gradstore.torch.recorder import TorchOptions, TorchRecorder


class _TrainerRecorder(TorchRecorder):
    _counts_each_update = True  # as Lightning's `global_step` does


class RecordingCallback:
    """Records from `_start` to `close`. When the trainer resumes from a checkpoint, the ref is rewound to that step."""

    def __init__(self, store: Store | str | os.PathLike[str], ref: str, **options: Any) -> None:
        parse_options(TorchOptions, options)  # to report a wrong option before training starts
        self._store, self._ref, self._options = store, ref, options
        self._open, self._first_step = ExitStack(), 0
        self.recorder: TorchRecorder | None = None
        """The recorder, for calling `log` or `dump`. None outside training, and on a process that does not record."""

    def _start(
        self, model: nn.Module, optimizers: Any, step: int, scaler: Any, extra: dict[str, Any], is_main: bool
    ) -> None:
        """If the last training never ended, the trainer is trying again, as it does to find a batch size."""
        abandoned = self.recorder
        self.close()
        if not is_main and not find_membership(model, self._options.get("ranks", "auto"), self._options.get("group")):
            return
        options = parse_options(TorchOptions, {"start_step": step, "rewind": step > 0, "extra": extra} | self._options)
        with ExitStack() as opened:
            store = self._store if isinstance(self._store, Store) else opened.enter_context(Store(self._store))
            if abandoned and step == self._first_step and abandoned.ref in store.refs:
                self._set_aside(store, abandoned.ref, step)
            recorder = _TrainerRecorder(store, self._ref, model, optimizers, scaler, options)
            self.recorder, self._first_step = opened.enter_context(recorder), step
            self._open = opened.pop_all()

    def _set_aside(self, store: Store, own_ref: str, step: int) -> None:
        """Keep the abandoned attempt under a ref of its own, and take the run's ref back to before `step`."""
        names = (f"{self._ref}/attempt-{number}{own_ref.removeprefix(self._ref)}" for number in count(1))
        store.set_ref(next(name for name in names if name not in store.refs), own_ref)
        if earlier := next((each for each in store.log(own_ref) if each.step < step), None):
            store.set_ref(own_ref, earlier)
        else:
            store.drop(own_ref)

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
