"""What the callbacks for trainers share."""

import os
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradstore.recording.options import keywords
from gradstore.store import Store
from gradstore.torch.ranks import team_of
from gradstore.torch.recorder import TorchOptions, TorchRecorder, record


class Recording:
    """Records from `start` to `stop`. A trainer that resumes from a checkpoint takes the ref back to that step."""

    def __init__(self, store: Store | str | os.PathLike[str], ref: str, **options: Any) -> None:
        keywords(TorchOptions, options)
        self._store, self._ref, self._options = store, ref, options
        self._open = ExitStack()
        self.recorder: TorchRecorder | None = None
        """While training, on each process that records; for `log` and `dump`."""

    def _start(
        self, model: nn.Module, optimizer: Optimizer, step: int, scaler: Any, extra: dict[str, Any], is_main: bool
    ) -> None:
        self.close()
        if not is_main and not team_of(model, self._options.get("ranks", "auto"), self._options.get("group")):
            return
        options = {"start_step": step, "rewind": step > 0, "extra": extra} | self._options
        with ExitStack() as opened:
            store = self._store if isinstance(self._store, Store) else opened.enter_context(Store(self._store))
            self.recorder = opened.enter_context(record(store, self._ref, model, optimizer, scaler=scaler, **options))
            self._open = opened.pop_all()

    def _catch_up(self, step: int) -> None:
        while self.recorder and self.recorder.step < step:
            self.recorder.skip()

    def _flush(self) -> None:
        """When the trainer saves a checkpoint, so that a run which is killed can go on from that without a gap."""
        if self.recorder:
            self.recorder.flush()

    def close(self, error: BaseException | None = None) -> None:
        """Flush and detach. The trainer does this, unless it ends in an exception that it tells no callback of."""
        self.recorder = None
        self._open.__exit__(type(error) if error else None, error, None)
