"""The parts of an open store that this layer works with."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from gradstore.blocks.database import Database
from gradstore.history.node import Node
from gradstore.runtime.cache import Cache
from gradstore.values.dtypes import Array

Resolver = Callable[[Node, Collection[str], str, bool, str], dict[str, Any]]
"""`resolver(version, names, framework, approximate, where)` rebuilds tensors that a version keeps as a tape."""


@dataclass(frozen=True, slots=True)
class Context:
    database: Database
    cache: Cache[Array]
    """Decoded tiles that are likely to be needed as bases."""
    threads: int
    resolver: Resolver | None = None
    """None unless the store was opened with `trust_tapes`."""
