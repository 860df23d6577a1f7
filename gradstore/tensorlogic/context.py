"""What every operation on tensors works with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from multiformats import CID

from gradstore.blocks.database import Database
from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.history.commit import Parents
from gradstore.runtime.cache import Cache
from gradstore.values.dtypes import Array


@dataclass(frozen=True, slots=True)
class Context:
    database: Database
    cache: Cache[Array]
    """Decoded tiles that are likely to be needed as bases."""
    threads: int


class StoreLike(Protocol):
    """What the analyses need of a `Store`, which lies a layer above them."""

    _context: Context

    def put(
        self,
        value: Any,
        parent: Parents = ...,
        *,
        ref: str | None = ...,
        step: int | None = ...,
        codec: CodecLike | Compressor = ...,
        meta: Mapping[Any, Any] | None = ...,
    ) -> CID: ...


def context_of(store: StoreLike) -> Context:
    if not isinstance(context := getattr(store, "_context", None), Context):
        raise InvalidInputError(f"expected a store, as `gradstore.open` gives it, not {store!r:.80}")
    return context
