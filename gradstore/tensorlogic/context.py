"""The parts of an open store that this layer works with."""

from dataclasses import dataclass

from gradstore.blocks.database import Database
from gradstore.runtime.cache import Cache
from gradstore.values.dtypes import Array


@dataclass(frozen=True, slots=True)
class Context:
    database: Database
    cache: Cache[Array]
    """Decoded tiles that are likely to be needed as bases."""
    threads: int
