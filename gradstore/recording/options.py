"""The keywords that every `record` and every `audit` takes; docs/recording.md explains them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike, codec_chooser
from gradstore.errors import InvalidInputError
from gradstore.history.walk import Progress, check_progress
from gradstore.recording.extras import Extra
from gradstore.values.names import suggestion


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `record`."""

    codec: CodecLike | Compressor = "lossless"
    snapshot_every: int = 1000
    every: int = 1
    names: str | Iterable[str] | None = None
    window: int = 0
    start_step: int | None = None
    rewind: bool = False
    extra: Extra = None
    queue_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        if not isinstance(self.codec, Compressor):
            codec_chooser(self.codec)
        for name, least in (("snapshot_every", 1), ("every", 1), ("window", 0), ("start_step", 0), ("queue_bytes", 0)):
            value = getattr(self, name)
            if not (name == "start_step" and value is None) and not (hasattr(value, "__index__") and value >= least):
                raise InvalidInputError(f"{name} must be an integer from {least} up, not {value!r}")
        if self.window and self.codec == "fingerprint":
            raise InvalidInputError("with window=, the run keeps fingerprints anyway, and codec= is for the window")

    @property
    def is_partial(self) -> bool:
        """Whether so much is left out that no step can be replayed."""
        return self.names is not None or self.every > 1 or self.window > 0 or self.codec == "fingerprint"


@dataclass(frozen=True, kw_only=True)
class Checks:
    """Those of `audit`."""

    tolerance: float = 0.0
    allow_edits: bool = False
    sample: int | Collection[int] | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < float("inf"):
            raise InvalidInputError(f"tolerance must be a number from 0 up, not {self.tolerance!r}")
        check_progress(self.progress)


K = TypeVar("K", bound=Options | Checks)


def keywords(kind: type[K], given: Mapping[str, Any]) -> K:
    known = [field.name for field in fields(kind)]
    if unknown := [name for name in given if name not in known]:
        raise InvalidInputError(f"unknown option {unknown[0]!r}{suggestion(unknown[0], known)}")
    return kind(**given)
