"""Flip one bit of the data file; then get every version by its CID, verify, and try a gc."""

import random
import shutil
import signal
import struct
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import gradstore
from stress.common import Child, block_keys, is_same, put, value_of, warm_up

PAGE_HEADER_BYTES, META_BYTES = 16, 152


def build(folder: Path) -> dict[str, Any]:
    """A store with each kind of record, and garbage; it returns each kept version's value, or None if that expired."""
    with gradstore.open(folder) as store:
        for step in range(6):
            put(store, 0, step, 10, ref="run")
        for number in range(70):  # enough refs and heads for pages of their own
            store.put({}, ref=f"small/{number}" if number % 2 else None, meta={"id": None}, step=number)
        put(store, 1, 0, 10, ref="junk")
        store.expire("run", keep_last=2, keep_every=2)
        store.drop("junk")
        kept = [version for root in (*store.refs, *store.heads) for version in store.log(root)]
        return {
            str(each): None if each.expired else value_of(*each.meta["id"]) if each.meta["id"] else {} for each in kept
        }


def structure(data: bytes) -> list[int]:
    """The places of the bytes that are LMDB's own, or keys, records and small nodes: all but the large values."""
    page_bytes, places, at = struct.unpack_from("<I", data, 40)[0], [], 0
    while at < len(data):
        flags, lower, upper = struct.unpack_from("<3H", data, at + 10)
        is_whole = struct.unpack_from("<Q", data, at)[0] == at // page_bytes
        if is_whole and flags in (1, 2):
            places += [*range(at, at + lower), *range(at + upper, at + page_bytes)]
        elif is_whole:
            places += range(at, at + (META_BYTES if flags == 8 else PAGE_HEADER_BYTES))
        at += page_bytes
    return places


def examine(folder: Path, values: dict[str, Any]) -> tuple[str, bool]:
    """What became of the flip, and whether gc swept."""
    try:
        store = gradstore.open(folder)
    except (gradstore.CorruptError, gradstore.StorageError):
        return "refused to open", False
    refused = 0
    for cid, value in values.items():
        try:
            got = store.get(cid)
        except gradstore.GradStoreError as error:
            refused += not (value is None and isinstance(error, gradstore.NoPayloadError))
        else:
            assert value is None or is_same(got, value), "wrong data"
    is_sound = store.verify(deep=True).ok
    assert not (refused and is_sound), "verify missed it"
    try:
        store.gc()
    except gradstore.CorruptError:
        assert not is_sound, "gc saw damage that verify did not"
        return "a get refused" if refused else "only verify saw it", False
    return "a get refused" if refused else "harmless" if is_sound else "only verify saw it", True


def names_page_damage(folder: Path) -> bool:
    """A dry run of gc checks LMDB's pages before it reads any block."""
    try:
        gradstore.open(folder, "r").gc(dry_run=True)
    except gradstore.CorruptError as error:
        return "data.mdb is damaged" in str(error)
    return False


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    warm_up(scratch)
    model, folder, chance = scratch / "model", scratch / "trial", random.Random(seed)
    values, data = build(model), (model / "data.mdb").read_bytes()
    with gradstore.open(shutil.copytree(model, folder)) as store:
        assert store.gc().blocks
    live, figures = block_keys(folder), {}
    for where, places in (("anywhere", range(len(data))), ("in pages of keys", structure(data))):
        outcomes = Counter[str]()
        for _ in range(10 if quick else 1000):
            place, damaged = chance.choice(places), bytearray(data)
            damaged[place] ^= 1 << (bit := chance.randrange(8))
            (folder / "data.mdb").write_bytes(damaged)
            code, result = Child(partial(examine, folder, values)).wait()
            if code == -signal.SIGBUS:  # LMDB followed a damaged offset or size past the end of the file
                assert (folder / "data.mdb").read_bytes() == damaged, "the crash changed the file"
                assert Child(partial(names_page_damage, folder)).wait() == (0, True), f"bit {bit} of byte {place}"
                code, result = 0, ("LMDB crashed, and a dry run of gc named the damage", False)
            assert not code, f"flipping bit {bit} of byte {place} ended the process with {code}"
            if result[1]:
                after = block_keys(folder)
                (folder / "data.mdb").write_bytes(damaged)
                before = block_keys(folder)
                assert live & before <= after, f"gc swept a live block after flipping bit {bit} of byte {place}"
            outcomes[result[0]] += 1
            outcomes["gc refused"] += not result[1]
        figures[where] = outcomes
    return figures
