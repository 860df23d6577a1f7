"""Decide which step a logged value belongs to: loops log before their update as well as after it."""

from collections.abc import Mapping
from typing import Any

from gradstore.errors import InvalidInputError
from gradstore.history.meta import decode_meta, encode_meta
from gradstore.recording.capture import PendingNumber


class Logs:
    """The meta of the last step, while it is open, and of the coming one."""

    def __init__(self) -> None:
        self._last: dict[str, Any] | None = None
        self._coming: dict[str, Any] = {}
        self._always_ahead: set[str] | None = None  # the keys that came ahead of every update so far

    def add(self, values: Mapping[str, Any], step: int | None, last_step: int, is_update_near: bool) -> None:
        """Without a `step`, a value goes to the coming step if that is near, or if its key has always come ahead."""
        if step not in (None, last_step, last_step + 1) or (step == last_step and self._last is None):
            raise InvalidInputError(f"step {step} takes no logs now: the last step is {last_step}")
        copies = decode_meta(
            encode_meta({key: each for key, each in values.items() if type(each) is not PendingNumber})
        )
        for key, value in {**values, **copies}.items():
            is_ahead = (is_update_near or key in (self._always_ahead or ())) if step is None else step > last_step
            (self._coming if is_ahead or self._last is None else self._last)[key] = value

    def open_step(self) -> dict[str, Any]:
        """The meta of the step whose update has just been made. Logs go on changing it until `close_step`."""
        self._last, self._coming = self._coming, {}
        self._always_ahead = set(self._last) if self._always_ahead is None else self._always_ahead & set(self._last)
        return self._last

    def close_step(self) -> None:
        self._last = None
