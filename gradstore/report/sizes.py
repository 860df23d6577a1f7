"""Raw and stored bytes by tensor along one line. `Store.stats` tallies far more, and is too slow for a long run."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradstore.blocks.database import Database
from gradstore.errors import parsing
from gradstore.history.content import Content
from gradstore.history.lists import StoredList
from gradstore.history.node import Node
from gradstore.ipld.link import Link


class Size(NamedTuple):
    raw: int
    stored: int


class _Tally:
    """Chunks that several versions share count once. They are told apart by a 64-bit hash, to keep memory small."""

    def __init__(self) -> None:
        self.raw, self.chunks, self.lengths = 0, array("q"), array("q")

    def size(self) -> Size:
        return Size(self.raw, int(np.array(self.lengths)[np.unique(self.chunks, return_index=True)[1]].sum()))


def count_sizes(database: Database, links: Iterable[Link]) -> dict[tuple[str | None, str], Size]:
    """By attachment, which is None for the value itself, and by tensor, which is "" for a whole attachment."""
    tallies: dict[tuple[str | None, str], _Tally] = defaultdict(_Tally)
    layouts: dict[str | None, tuple[object, list[tuple[_Tally, int]]]] = {}
    for link in links:
        fields = Node(database, link).fields
        with parsing("the payload of version", link):
            for attachment, field in (*fields.get("attachments", {}).items(), (None, fields["value"])):
                if not field["payload"]:
                    continue
                if attachment not in layouts or layouts[attachment][0] != field["schema"]:
                    schema = Content(database, field).schema
                    owners = [
                        name if attachment is None else "" for name, t in schema.tensors.items() for _ in t.arrays
                    ]
                    pairs = zip(owners, schema.arrays, strict=True)
                    layouts[attachment] = (
                        field["schema"],
                        [(tallies[attachment, at], spec.nbytes) for at, spec in pairs],
                    )
                entries = StoredList(database, field["payload"]).items()
                for (tally, raw), entry in zip(layouts[attachment][1], entries, strict=True):
                    tally.raw += raw
                    chunks = entry.get("chunks") or []
                    for block, offset, length in (
                        chunks if type(chunks) is list else StoredList(database, chunks).items()
                    ):
                        tally.chunks.append(hash((block, offset, length)))
                        tally.lengths.append(length)
    return {key: tally.size() for key, tally in tallies.items()}
