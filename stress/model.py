"""A Hypothesis state machine: a store must agree with a model made of dicts and sets."""

import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import cbor2
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import gradstore
from gradstore.codecs import parse_codec
from gradstore.codecs.lossy.encoder import is_lossy
from stress.common import CODECS, check_sound, is_same

NAMES = st.sampled_from(["a", "b", "c"])
PICKS = st.integers(0, 999)
CODINGS = st.just(("lossless", None)) | st.sampled_from(
    [
        (codec, feedback)
        for codec in CODECS
        for feedback in ((None, "ef21") if is_lossy(parse_codec(codec)) else (None,))
    ]
)
KINDS = st.sampled_from(["plain", "recorded", "snapshot"])
NO_WEIGHT_DIGESTS = gradstore.Attachment({"weights": b"\xa0", "buffers": b"\xa0"}, chained=True)  # as `record` writes


def small_value(number: int) -> dict[str, np.ndarray]:
    frozen, start, direction = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
    return {"frozen": frozen, "weights": start + direction * np.float32(number / 1000)}


@dataclass
class Known:
    parents: list[str]
    step: int
    kind: str
    value: Any
    """What it decodes to; None for a fingerprint."""
    state: Any
    expired: bool = False


class Model:
    def __init__(self) -> None:
        self.versions: dict[str, Known] = {}
        self.roots: dict[str, str] = {}  # by ref name, or by CID for an unnamed head
        self.policies: dict[str, tuple[str, int | None]] = {}

    def line(self, cid: str) -> list[str]:
        return [cid, *(older for parent in self.versions[cid].parents[:1] for older in self.line(parent))]

    def history(self, *cids: str) -> set[str]:
        found, pending = set(), list(cids)
        while pending:
            if (cid := pending.pop()) not in found:
                found.add(cid)
                pending += self.versions[cid].parents
        return found

    def remove(self, *roots: str) -> None:
        for root in roots:
            self.roots.pop(root, None)
            self.policies.pop(root, None)

    def put(self, cid: str, known: Known, ref: str | None) -> None:
        self.versions[cid] = known
        self.remove(*known.parents, *[cid] * bool(ref))
        self.roots[ref or cid] = cid

    def set_ref(self, name: str, cid: str) -> None:
        old = self.roots.get(name)
        self.remove(cid)
        self.roots[name] = cid
        if old and old not in self.line(cid):
            self.policies.pop(name, None)
            if old not in (tip for root, tip in self.roots.items() if root != tip):
                self.roots[old] = old

    def needs(self, root: str) -> set[str]:
        kept = self.history(self.roots[root])
        if root in self.policies:
            edge, every = self.policies[root]
            kept -= {cid for cid in self.history(edge) if not every or self.versions[cid].step % every}
        for cid in list(kept):
            for older in self.line(cid):
                kept.add(older)
                if self.versions[older].kind != "recorded":
                    break
        return kept

    def expire(self, root: str, last: int, every: int | None) -> int:
        if last >= len(line := self.line(self.roots[root])):
            return 0
        self.policies[root] = line[last], every
        unneeded = self.history(line[last]).difference(*map(self.needs, self.roots))
        fresh = [cid for cid in unneeded if not self.versions[cid].expired]
        for cid in fresh:
            self.versions[cid].expired = True
        return len(fresh)

    def gc(self) -> set[str]:
        dead = set(self.versions) - self.history(*self.roots.values())
        self.versions = {cid: known for cid, known in self.versions.items() if cid not in dead}
        return dead


def blocks_of(store: gradstore.Store) -> dict[bytes, bytes]:
    items = store._database.transact(lambda txn: {bytes(key): bytes(value) for key, value in txn.cursor()})
    return {key[:0:-1]: value for key, value in items.items() if key.startswith(b"b")}


def linked(blocks: dict[bytes, bytes], item: Any, with_payload: bool) -> set[bytes]:
    """The blocks that `item` leads to, by any link but those to versions. It knows nothing else of the format."""
    if isinstance(item, cbor2.CBORTag):
        if (cid := item.value[1:])[1] == 0x55:
            return {cid} if with_payload else set()
        return {cid} | linked(blocks, cbor2.loads(blocks[cid]), with_payload)
    if isinstance(item, dict):
        item = [each for key, each in item.items() if key not in ("parents", "skip", *["base"] * (not with_payload))]
    return set().union(*(linked(blocks, each, with_payload) for each in item)) if isinstance(item, list) else set()


class Machine(RuleBasedStateMachine):
    scratch: Path
    seen: ClassVar[Counter[str]] = Counter()

    def __init__(self) -> None:
        super().__init__()
        self.folder = tempfile.mkdtemp(dir=self.scratch)
        self.store, self.model = gradstore.open(self.folder), Model()
        self.calls: dict[str, tuple[int, Any, str]] = {}

    def teardown(self) -> None:
        self.store.close()
        shutil.rmtree(self.folder)

    def version(self, pick: int) -> str:
        """Any that is here, even one that has been dropped."""
        return list(self.model.versions)[pick % len(self.model.versions)]

    def root(self, pick: int) -> str:
        return list(self.model.roots)[pick % len(self.model.roots)]

    def put(
        self, number: int, parents: list[str], ref: str | None, coding: Any, kind: str, against: Any = None
    ) -> None:
        value, state, (codec, feedback) = small_value(number), small_value(number + 1), coding
        attachments = {"snapshot" if kind == "snapshot" else "state": gradstore.Attachment(state, against=against)}
        attachments |= {} if kind == "plain" else {"marks": NO_WEIGHT_DIGESTS}
        options = {"ref": ref, "codec": codec, "feedback": feedback, "attachments": attachments}
        cid = str(self.store.put(value, None if ref else parents, **options))
        if is_lossy(parse_codec(codec)):
            value = self.store.get(cid)
        step = self.model.versions[parents[0]].step + 1 if parents else 0
        self.seen["puts of an expired version"] += cid in self.model.versions and self.model.versions[cid].expired
        self.model.put(cid, Known(parents, step, kind, None if codec == "fingerprint" else value, state), ref)
        self.calls[cid] = number, coding, kind
        self.seen["puts"] += 1

    @initialize(coding=CODINGS, kind=KINDS, last=st.integers(1, 5))
    def start(self, coding: Any, kind: str, last: int) -> None:
        self.append("a", [0, 1], coding, kind)
        self.append("a", [2], coding, "snapshot")
        self.append("a", [3, 3], coding, kind)
        self.expire(0, last, None, then_gc=False)

    @precondition(lambda self: self.model.versions)
    @rule(pick=PICKS)
    def put_again(self, pick: int) -> None:
        number, coding, kind = self.calls[cid := self.version(pick)]
        self.put(number, self.model.versions[cid].parents, None, coding, kind)

    @rule(ref=NAMES, numbers=st.lists(st.integers(0, 3), min_size=1, max_size=3), coding=CODINGS, kind=KINDS)
    def append(self, ref: str, numbers: list[int], coding: Any, kind: str) -> None:
        for number in numbers:
            self.put(number, [self.model.roots[ref]] if ref in self.model.roots else [], ref, coding, kind)

    @precondition(lambda self: self.model.versions)
    @rule(number=st.integers(0, 3), picks=st.lists(PICKS, max_size=2), against=PICKS, coding=CODINGS, kind=KINDS)
    def put_without_a_ref(self, number: int, picks: list[int], against: int, coding: Any, kind: str) -> None:
        self.put(number, list(map(self.version, picks)), None, coding, kind, self.version(against))

    @precondition(lambda self: self.model.versions)
    @rule(name=NAMES, pick=PICKS)
    def branch(self, name: str, pick: int) -> None:
        self.store.set_ref(name, self.version(pick))
        self.model.set_ref(name, self.version(pick))

    @precondition(lambda self: self.model.roots)
    @rule(pick=PICKS, heads=st.booleans(), then_gc=st.booleans())
    def drop(self, pick: int, heads: bool, then_gc: bool) -> None:
        root, model = self.root(pick), self.model
        before = model.history(*model.roots.values())
        promised, garbage = self.store.drop(root, heads=heads, dry_run=True), self.store.gc(dry_run=True)
        assert self.store.drop(root, heads=heads).dropped == promised.dropped
        model.remove(root, *(name for name, cid in model.roots.items() if heads and name == cid))
        assert promised.versions == len(before - model.history(*model.roots.values()))
        assert self.store.gc(dry_run=True).freed_bytes == garbage.freed_bytes + promised.freed_bytes
        if then_gc:
            self.gc()

    @precondition(lambda self: self.model.roots)
    @rule(pick=PICKS, last=st.integers(0, 3), every=st.none() | st.integers(2, 4), then_gc=st.booleans())
    def expire(self, pick: int, last: int, every: int | None, then_gc: bool) -> None:
        root, options = self.root(pick), {"keep_last": last, "keep_every": every}
        promised, garbage = self.store.expire(root, **options, dry_run=True), self.store.gc(dry_run=True)
        report = self.store.expire(root, **options)
        assert promised.expired == report.expired == self.model.expire(root, last, every)
        assert self.store.gc(dry_run=True).freed_bytes == garbage.freed_bytes + promised.freed_bytes
        self.seen.update({"versions expired": report.expired, "versions spared": report.spared})
        if then_gc:
            self.gc()

    @rule()
    def gc(self) -> None:
        before, promised = blocks_of(self.store), self.store.gc(dry_run=True)
        report, dead, after = self.store.gc(), self.model.gc(), blocks_of(self.store)
        freed = [len(data) for cid, data in before.items() if cid not in after]
        assert report == promised == gradstore.GcReport(len(dead), len(freed), sum(freed))
        live: set[bytes] = set()
        for cid, known in self.model.versions.items():
            binary = bytes(self.store.info(cid).cid)
            live |= {binary} | linked(after, cbor2.loads(after[binary]), not known.expired)
        assert set(after) == live
        for cid in dead:
            assert isinstance(self.outcome(cid), gradstore.NotFoundError)
        check_sound(self.store)
        self.seen.update({"gcs": 1, "blocks freed": len(freed)})

    @rule()
    def compact(self) -> None:
        before, promised = blocks_of(self.store), self.store.compact(dry_run=True)
        assert self.store.compact() == promised
        assert (Path(self.folder, "data.mdb").stat().st_size, blocks_of(self.store)) == (promised.after_bytes, before)
        self.seen["compactions"] += 1

    @rule()
    def reopen(self) -> None:
        self.store.close()
        self.store = gradstore.open(self.folder)

    def outcome(self, cid: str, **options: Any) -> Any:
        try:
            return self.store.get(cid, **options)
        except (gradstore.NoPayloadError, gradstore.NotFoundError) as error:
            return error

    @invariant()
    def agrees(self) -> None:
        roots = {**self.store.refs, **{str(head): head for head in self.store.heads}}
        assert {name: str(cid) for name, cid in roots.items()} == self.model.roots
        with gradstore.open(self.folder, "r", cache_bytes=0) as cold:
            for cid, known in self.model.versions.items():
                version = next(cold.log(cid))
                assert (version.step, version.expired) == (known.step, known.expired)
                if known.expired or known.value is None:
                    assert isinstance(self.outcome(cid), gradstore.NoPayloadError)
                else:
                    assert is_same(cold.get(cid), known.value)
                if not known.expired:
                    name = "snapshot" if known.kind == "snapshot" else "state"
                    assert is_same(cold.get(cid, attachment=name), known.state)
        self.seen["steps"] += 1


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    Machine.scratch, examples = scratch, 8 if quick else 400
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    chosen = settings(max_examples=examples, stateful_step_count=20 if quick else 30, **options)
    run_state_machine_as_test(seeded(seed)(Machine), settings=chosen)
    return {"stores": examples, **Machine.seen}
