"""Fuzz the decoders of nodes and of payloads with atheris, under caps on memory and time."""

import random
import re
import resource
import subprocess
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

import gradstore
from gradstore.history import lists, payload
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.retention.marking import Marker
from gradstore.values.dtypes import DTYPES
from gradstore.values.forms import Form, Source
from stress.common import CODECS, ROOT
from stress.forging import REF, specimens, with_blocks
from tests.helpers import trajectory

MEMORY_BYTES = 2 << 30
UNGUIDED_INPUTS = 20_000  # changed nodes to try first, since instrumented code is ten times slower
SECONDS_AN_INPUT = 60  # one that meets a kernel for the first time waits for it to be compiled

_DECODING = tuple(f"gradstore.{layer}" for layer in ("codecs", "history", "ipld", "tensorlogic", "values"))
_WORDS = ["dict", "list", "tuple", "scalar", "dense", "coo", "affine", "pages", "base", *DTYPES]
_WORDS += [codec.partition(":")[0] for codec in CODECS]
_ODD = [None, True, -1, 0, 1, 2, 63, 255, 1 << 20, 1 << 27, 1 << 31, 1 << 40, (1 << 63) - 1, (1 << 64) - 1, 0.5]
_ODD += ["", b"", bytes(32), [], {}, [[]], {"pages": []}, {"float": b""}, {"int": b"\x01" * 600}, {"dict": []}]

Target = tuple[list[bytes], Callable[[bytes], None]]
"""Seeds, and the function to fuzz. An input's first byte says which block or payload the rest stands in for."""


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    figures = {}
    for target in ("nodes", "payloads"):
        length = "-runs=300" if quick else "-max_total_time=120"
        options = [length, f"-seed={seed + 1}", f"-timeout={SECONDS_AN_INPUT}", f"-artifact_prefix={scratch.parent}/"]
        command = [sys.executable, "-m", "stress.fuzz", target, scratch / target, "quick" * quick, *options]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
        assert not done.returncode, done.stdout[-6000:] + done.stderr[-6000:]
        inputs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", done.stderr)[0]
        figures[target] = {"inputs": int(inputs), "edges": int(edges)}
    return figures


def payload_target(folder: Path, quick: bool) -> Target:
    store, found = specimens(folder, quick)

    def check(data: bytes) -> None:
        if data:
            found[data[0] % len(found)].get(store, data[1:])

    return [bytes([number]) + each.payload for number, each in enumerate(found)], check


def _rich_history(store: gradstore.Store) -> None:
    """Each kind of node, with pages so small that lists and their indices are paged."""
    lists.PAGE_BYTES, payload.INLINE_CHUNKS_BYTES = 300, 45
    sparse = Source(
        Form("coo", DTYPES["float32"], (5, 2), (1, 3, 0)), lambda: [np.ones((3, 2), "f4"), np.array([[1, 1, 3]])]
    )
    affine = Source(
        Form("affine", DTYPES["qint8"], (2, 3), (0,)), lambda: [np.ones((2, 3), "i1"), np.ones(2), np.ones(2, int)]
    )
    for weights in trajectory(np.random.default_rng(0), 3, (48, 64)):
        value = {
            "w": weights,
            7: [weights[0], (None, 1.5, 2**70, "é\ud800" * 80)],
            "odd": [sparse, affine, np.ones((0, 2))],
        }
        options = {"codec": {"7/0": "topk:k=4"}, "feedback": "ef21", "meta": {"loss": 0.5, 1: [(2,)]}}
        attachments = {
            "marks": gradstore.Attachment(b"x", chained=True),
            "f": gradstore.Attachment(weights, "fingerprint"),
        }
        store.put(value, ref="run", attachments=attachments, **options)


def node_target(folder: Path, quick: bool) -> Target:
    store = gradstore.open(folder)
    _rich_history(store)
    database, top = store._database, Link.of(store.refs["run"])
    nodes = {link: database.get(link) for link, _ in database.sizes(list) if link.is_node}
    order: list[Link] = []  # each after all that it links to
    while len(order) < len(nodes):
        waiting = [link for link in nodes if link not in order]
        order += [link for link in waiting if not any(other.binary in nodes[link] for other in waiting)]

    def check(data: bytes) -> None:
        if not data:
            return
        start = data[0] % len(order)
        renamed, blocks = {order[start]: Link.to_node(data[1:])}, {Link.to_node(data[1:]): data[1:]}
        for link in order[start + 1 :]:
            block = nodes[link]
            for old, new in renamed.items():
                block = block.replace(old.binary, new.binary)
            if block != nodes[link]:
                renamed[link] = Link.to_node(block)
                blocks[renamed[link]] = block
        with_blocks(store, blocks, renamed.get(top, top), partial(_use, zlib.crc32(data)))

    return [bytes([number]) + nodes[link] for number, link in enumerate(order)], check


def _use(choice: int, store: gradstore.Store) -> None:
    """In one of all the ways that read nodes."""

    def describe(revision: str) -> object:
        version = store.info(revision)
        return (
            version.meta,
            version.parents,
            version.digest,
            [store.get(revision, attachment=n) for n in version.attachments],
        )

    def mark() -> None:
        marker = Marker(store._database)
        marker.add([Link.of(store.refs[REF])])
        marker.finish()

    calls = [lambda: store.verify(REF, deep=True), lambda: store.stats(REF), lambda: list(store.replay(REF)), mark]
    calls += [lambda: describe(REF), lambda: describe(f"{REF}@1"), lambda: store.get(f"{REF}~1", names="7/*")]
    calls += [lambda: store.put({"w": np.ones((48, 64), "f4")}, REF), lambda: store.expire(REF, keep_every=2)]
    with suppress(gradstore.GradStoreError):
        calls[choice % len(calls)]()


def mutate_tree(data: bytes, chance: random.Random) -> bytes:
    """Change one item of a node, and leave it DAG-CBOR. Few changes to its bytes would."""
    tree, places = [dagcbor.decode_own(data)], []
    pending: list[Any] = [tree]
    while pending:
        holder = pending.pop()
        places += [(holder, key) for key in (holder if isinstance(holder, dict) else range(len(holder)))]
        pending += [
            each for each in (holder.values() if isinstance(holder, dict) else holder) if type(each) in (dict, list)
        ]
    (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
    if holder is not tree and chance.random() < 0.2:
        del holder[key]
    elif type(holder) is list and holder is not tree and chance.random() < 0.2:
        holder.insert(key, holder[key])
    else:
        other_item = dagcbor.decode_own(dagcbor.encode(other[other_key]))  # a copy, or it might come to hold itself
        holder[key] = chance.choice([chance.choice(_ODD), chance.choice(_ODD), chance.choice(_WORDS), other_item])
    return dagcbor.encode(tree[0])


def _instrument(atheris: Any) -> None:
    """All of the package's plain functions. Numba could not compile an instrumented one, and kernels are not plain."""
    for module in [module for name, module in sys.modules.items() if name.startswith(_DECODING)]:
        classes = [
            each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__
        ]
        for each in (each for holder in (module, *classes) for each in vars(holder).values()):
            function = getattr(each, "__func__", None) or getattr(each, "_compute", each)
            if type(function) is FunctionType and function.__code__.co_filename == module.__file__:
                atheris.instrument_func(function)


def main(target: str, folder: str, quick: str, *options: str) -> None:
    import atheris

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    seeds, check = (node_target if target == "nodes" else payload_target)(Path(folder, "store"), bool(quick))
    assert len(seeds) <= 256
    Path(folder, "corpus").mkdir()
    for number, data in enumerate(seeds):
        Path(folder, "corpus", str(number)).write_bytes(data)
    chance = random.Random(0)
    for _ in range(0 if target != "nodes" else 600 if quick else UNGUIDED_INPUTS):
        data = chance.choice(seeds)
        check(data[:1] + mutate_tree(data[1:], chance))
    _instrument(atheris)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        if seed % 3 == 0:  # the corpus keeps few of the seeds, since all that are sound take the same path
            data = seeds[seed // 3 % len(seeds)]
        if target == "nodes" and seed % 4:
            with suppress(gradstore.GradStoreError):
                return (data[:1] + mutate_tree(data[1:], random.Random(seed)))[:most]
        return data[:1] + atheris.Mutate(data[1:], most - 1) if most > 1 else data

    atheris.Setup(
        [sys.argv[0], *options, "-max_len=65536", "-len_control=0", f"{folder}/corpus"], check, custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
