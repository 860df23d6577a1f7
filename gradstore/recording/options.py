"""The keyword options of `record()` and `audit()` in every framework. docs/recording.md explains each."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, TypeVar

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.lossy.encoder import is_lossy
from gradstore.codecs.registry import CodecLike, codec_chooser
from gradstore.errors import InvalidInputError
from gradstore.history.arguments import brief, check_seconds
from gradstore.history.walk import Progress, check_progress
from gradstore.recording.extras import Extra
from gradstore.transfer.addresses import Address, absolute
from gradstore.values.names import suggestion


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options for `record()`."""

    codec: CodecLike | Compressor = "lossless"
    fallback: CodecLike | Compressor = "lossless"
    snapshot_every: int = 1000
    every: int = 1
    names: str | Iterable[str] | None = None
    window: int = 0
    start_step: int | None = None
    rewind: bool = False
    resume: bool = False
    extra: Extra = None
    queue_bytes: int = 1 << 30
    queue_seconds: float = 3.0
    check_bytes: int = 1 << 30
    on_error: Literal["raise", "warn"] = "raise"
    max_bytes: float | None = None
    push_to: Address = None

    def __post_init__(self) -> None:
        self.keeps_only_fingerprints([])  # raises for an unknown codec, or one that does not fit `window`
        for name in ("snapshot_every", "every", "window", "start_step", "queue_bytes", "check_bytes"):
            value, least = getattr(self, name), int(name.endswith("every"))
            if not (name == "start_step" and value is None) and not (hasattr(value, "__index__") and value >= least):
                raise InvalidInputError(f"{name} must be an integer from {least} up, not {value!r}")
        check_seconds("queue_seconds", self.queue_seconds)
        if self.on_error not in ("raise", "warn"):
            raise InvalidInputError(f'on_error must be "raise" or "warn", not {self.on_error!r}')
        if (most := self.max_bytes) is not None and (
            isinstance(most, bool) or not isinstance(most, Real) or not 0 <= most < 2**63
        ):
            raise InvalidInputError(f"max_bytes must be a number of bytes, such as 200 * 10**9, not {brief(most, 40)}")
        if self.push_to is not None:
            absolute(self.push_to)  # raises unless it is a path, a URL or an obstore store
        if self.is_tape and (self.every > 1 or self.window):
            raise InvalidInputError(
                "a tape is rebuilt from all steps since a snapshot, so it rules out every= and window="
            )
        if not self.is_tape and self.fallback != "lossless":
            raise InvalidInputError('fallback= is for the steps that cannot be taped, and needs codec="tape"')

    @property
    def is_tape(self) -> bool:
        return self.codec == "tape"

    @property
    def payload_codec(self) -> CodecLike | Compressor:
        """The codec for the gradients that are not on a tape."""
        return self.fallback if self.is_tape else self.codec

    def keeps_exactly(self, name: str) -> bool:
        """Whether `payload_codec` keeps every bit of the tensor with this name."""
        codec = codec_chooser(self._codec)(name)
        return codec.has_payload and not is_lossy(codec)

    def fingerprint_predicate(self) -> Callable[[str], bool]:
        """A function that tells whether `codec` keeps only a fingerprint of the tensor with a given name."""
        codec_for = codec_chooser(self._codec)
        return lambda name: not codec_for(name).has_payload

    def keeps_only_fingerprints(self, names: Collection[str]) -> bool:
        """Whether `codec` keeps the values of none of these tensors. Combined with `window`, that is an error."""
        is_fingerprint = self.fingerprint_predicate()
        if not isinstance(self._codec, Mapping):
            names = ["any name"]
        if self.is_tape or not names or not all(map(is_fingerprint, names)):
            return False
        if self.window:
            raise InvalidInputError(
                "with window=, the run already keeps fingerprints and codec= applies to the window; "
                "choose a codec that keeps values"
            )
        return True

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)

    def records_step(self, number: int) -> bool:
        return number % self.every == 0 or number % self.snapshot_every == 0

    @property
    def _codec(self) -> CodecLike:
        return codec.codec if isinstance(codec := self.payload_codec, Compressor) else codec


@dataclass(frozen=True, kw_only=True)
class Checks:
    """Options for `audit()`."""

    tolerance: float = 0.0
    allow_edits: bool = False
    sample: int | Collection[int] | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < float("inf"):
            raise InvalidInputError(f"tolerance must be a number from 0 up, not {self.tolerance!r}")
        check_progress(self.progress)


K = TypeVar("K", bound=Options | Checks)


def parse_options(kind: type[K], given: Mapping[str, Any]) -> K:
    known = [field.name for field in fields(kind)]
    if unknown := [name for name in given if name not in known]:
        raise InvalidInputError(f"unknown option {unknown[0]!r}{suggestion(unknown[0], known)}")
    return kind(**given)
