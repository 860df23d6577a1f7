"""Errors, grouped by what the caller does next."""

from typing import TypeVar

T = TypeVar("T")

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError)


class GradStoreError(Exception):
    """The base of every error that gradstore raises."""


class NotFoundError(GradStoreError, KeyError):
    """No such store, revision, tensor or attachment: ask for another."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would quote the message


class InvalidInputError(GradStoreError, ValueError):
    """The call or its data cannot be accepted: change it. Nothing was written."""


class NoPayloadError(GradStoreError):
    """The version has expired, or holds only a fingerprint of the tensor: pick another version."""


class UntrustedTapeError(NoPayloadError):
    """The version is kept as a tape, and the store was opened without `trust_tapes`: open it with that, if you may."""


class ConflictError(GradStoreError):
    """A ref is not where the caller expected, or another process is using the store: check, then try again."""


class CorruptError(GradStoreError):
    """Stored bytes are cut, damaged or missing: verify the store and restore from a copy."""


class ReplayError(CorruptError):
    """The stored bytes are intact, but replaying them gives other bits: restore a snapshot, or an approximation."""


class LimitError(GradStoreError):
    """A documented limit is exceeded: store less at once."""


class FormatVersionError(GradStoreError):
    """A newer release wrote this: upgrade gradstore."""


class StorageError(GradStoreError):
    """The disk, the network or their permissions failed: fix that and try again."""


class parsing:  # noqa: N801
    """A `with` block that reports stored data of the wrong shape or type as corruption of `what`."""

    def __init__(self, *what: object) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, _MALFORMED) and not isinstance(error, GradStoreError):
            what = " ".join(map(str, self._what))
            raise CorruptError(f"{what} is malformed ({type(error).__name__}: {error})") from error


def typed(value: object, kind: type[T]) -> T:
    """Return a stored field if it has exactly that type; for use inside `parsing`."""
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: object) -> int:
    """Return a stored field if it is an integer of zero or more; for use inside `parsing`."""
    if type(value) is not int or value < 0:
        raise ValueError(f"expected a count, found {value!r:.40}")
    return value
