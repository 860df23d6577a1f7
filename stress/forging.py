"""Put hostile bytes where the decoders will read them: blocks are hashed anew, up to the version that leads to them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import gradstore
from gradstore.blocks.lmdb.local import View
from gradstore.codecs import parse_codec
from gradstore.codecs.lossy.encoder import is_lossy
from gradstore.history import refs
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.runtime.cache import Cache
from gradstore.tensorlogic.context import Context
from stress.common import CODECS
from tests.helpers import TUNED, gradient, showcase, trajectory

REF = "forged"


class _Undo(Exception):  # noqa: N818
    pass


def with_blocks(store: gradstore.Store, blocks: dict[Link, bytes], top: Link, use: Callable[[Any], object]) -> None:
    """Call `use` with a store whose ref "forged" is at `top`. It all happens in a transaction that is then undone."""

    def work(view: View) -> None:
        view.write(list(blocks.items()))
        view.txn_records.put(refs.ref_key(REF), top.binary)
        view.txn_records.save()
        view.parsed.clear()
        inside = object.__new__(gradstore.Store)
        inside.__dict__ = store.__dict__ | {"_database": view, "_context": Context(view, Cache(0), threads=1)}
        use(inside)
        raise _Undo

    with suppress(_Undo):
        store._database.change(work)


class Specimen(NamedTuple):
    """A version of one tensor, and one chunk of its payload."""

    codec: str
    fields: dict[str, Any]
    place: int
    payload: bytes

    def get(self, store: gradstore.Store, payload: bytes) -> str:
        """Get it with other bytes for that chunk. Any error but a `GradStoreError` is raised."""
        fields, block, outcome = copy.deepcopy(self.fields), Link.to_raw(payload), []
        fields["value"]["payload"][0]["chunks"][self.place] = [block, 0, len(payload)]
        top = Link.to_node(node := dagcbor.encode(fields))

        def use(inside: gradstore.Store) -> None:
            try:
                inside.get(REF)
            except gradstore.GradStoreError as error:
                outcome.append(type(error).__name__)

        with_blocks(store, {block: payload, top: node}, top, use)
        return outcome[0] if outcome else "decoded"


def _histories(quick: bool) -> Iterator[tuple[list[np.ndarray], dict[str, Any]]]:
    rng, shape = np.random.default_rng(0), (8, 16) if quick else (16, 24)
    for dtype in TUNED[:1] if quick else TUNED:
        steps = showcase(rng, dtype, (16, 16) if quick else (32, 48))
        for name in steps[0]:
            yield [step[name] for step in steps], {"codec": "lossless"}
    alive = (rng.random((96, 1)) < 0.25) & (rng.random(160) < 0.25)
    moving = trajectory(rng, 2, alive.shape)
    yield [np.where(alive, moving[0], 0)], {"codec": "lossless"}  # pruned, without a base and with one
    yield [moving[0], np.where(alive, moving[1], moving[0])], {"codec": "lossless"}
    low_rank = rng.normal(size=(48, 2)) @ rng.normal(size=(2, 64)) + rng.normal(size=(48, 64)) / 200
    for dtype in TUNED[1:2] if quick else TUNED:
        yield [low_rank.astype(dtype)], {"codec": "lossless:level=max"}
    for codec in (codec for codec in CODECS if parse_codec(codec).has_payload):
        wild = gradient(rng, shape) * 100
        wild[0, :3] = np.nan, np.inf, 1e30
        yield [wild], {"codec": codec}
        for dtype in () if quick else (np.float32, ml_dtypes.bfloat16, np.float64):
            yield trajectory(rng, 2, shape, dtype), {"codec": codec}
        if is_lossy(parse_codec(codec)) and not quick:
            yield trajectory(rng, 2, shape), {"codec": codec, "feedback": "ef21"}


def specimens(folder: Path, quick: bool) -> tuple[gradstore.Store, list[Specimen]]:
    """Of every codec in the registry, and of every mode of `lossless`."""
    store, found = gradstore.open(folder), []
    for number, (steps, options) in enumerate(_histories(quick)):
        node = store.info([store.put(step, ref=str(number), **options) for step in steps][-1])._node
        entry, fields = node.value.entry(0), copy.deepcopy(node.fields)
        fields["value"]["payload"] = [entry.to_node()]
        for place, chunk in enumerate(entry.read_chunks(store._database)):
            payload = bytes(chunk.cut(memoryview(store._database.get(chunk.block))))
            found.append(Specimen(options["codec"], fields, place, payload))
            assert found[-1].get(store, payload) == "decoded", "the forgery itself is at fault"
    assert any(each.place for each in found), "no array has factors, so their decoder goes untested"
    return store, found
