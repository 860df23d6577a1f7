"""Tensors that go into a new version as they are stored, without being decoded."""

from dataclasses import dataclass
from typing import NamedTuple

from gradstore.blocks.lmdb.batch import Batch
from gradstore.history.content import Summary
from gradstore.history.payload import Chunk, Entry
from gradstore.values.forms import Source


class PreparedArray(NamedTuple):
    """Stands in for an encoder."""

    summary: Summary
    entry: Entry
    coded_bytes: int = 0

    def finish(self, batch: Batch, places: dict[int, Chunk]) -> tuple[Summary, Entry]:
        return self.summary, self.entry


@dataclass(frozen=True, slots=True)
class PreparedTensor(Source):
    arrays: tuple[PreparedArray, ...] = ()
