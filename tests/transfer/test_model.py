"""Random sequences of all that moves or lets go of histories, between three stores and a remote."""

import io
import os
import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import gradstore
from gradstore import ConflictError
from gradstore.history.node import node_or_outline
from gradstore.ipld.link import Link
from tests.transfer.histories import exported

NAMES = ("a", "b", "c")
FIRST_SEED, SEEDS = map(int, os.environ.get("GRADSTORE_MODEL_SEEDS", "3,3").split(","))
"""For a longer search, set it to the first seed and their number."""


def history(store, revision):
    """Whether each version that a revision leads to, by any parent, has its payload."""
    found, pending = {}, [Link.of(store.info(revision).cid)]
    while pending:  # not by `info`, for which a remote would look through its other refs too
        node = node_or_outline(store._database, pending.pop())
        if not node.is_outline and (cid := node.link.cid()) not in found:
            found[cid] = not node.is_expired()
            pending += node.parents
    return found


def everything(store):
    return {cid: has for root in [*store.refs, *store.heads] for cid, has in history(store, root).items()}


def assert_covers(after, before):
    assert [cid for cid, has_payload in before.items() if cid not in after or has_payload > after[cid]] == []


class World:
    def __init__(self, stores, remote, seed):
        self.stores, self.remote, self.random = stores, remote, random.Random(seed)
        self.values, self.pushed = {}, {}
        self.noise = np.random.default_rng(seed)

    def step(self):
        store = self.random.choice(self.stores)
        actions = [self.pull, self.pull, self.carry] * any(each.refs for each in self.stores)
        if store.refs:
            actions += [self.put, self.branch, self.merge, self.expire, self.drop, self.push, self.push, self.push]
        action = self.random.choice([self.put] * (not self.values) or actions or [self.put])
        with suppress(ConflictError):
            action(store, self.random.choice(list(store.refs) or NAMES))

    def maybe(self, *choices):
        return self.random.choice(choices)

    def revision(self, store, name):
        return f"{name}~{self.maybe(0, self.random.randrange(len(list(store.log(name)))))}"

    def add(self, store, name, parents):
        moving = self.values[parents[0]]["moving"].copy() if parents else self.noise.random(600)
        moving[self.noise.integers(600, size=3)] = self.noise.random(3)
        value = {"moving": moving, "frozen": np.arange(5000, dtype="f4")}
        self.values[store.put(value, parents or None, ref=name)] = value

    def put(self, store, name):
        for _ in range(self.maybe(1, 2, 5)):
            self.add(store, name, [store.refs[name]] if name in store.refs else [])

    def branch(self, store, name):
        store.set_ref(new := self.maybe(*NAMES), self.revision(store, name))
        self.put(store, new)

    def merge(self, store, name):
        if (other := store.refs[self.maybe(*store.refs)]) != store.refs[name]:
            self.add(store, name, self.random.sample([store.refs[name], other], 2))

    def expire(self, store, name):
        store.expire(name, keep_last=self.maybe(0, 1, 3))
        self.collect(store)

    def drop(self, store, name):
        store.drop(*[name] * self.maybe(0, 1), heads=True)
        self.collect(store)

    def collect(self, store):
        before = everything(store)
        if self.maybe(True, True, False):
            store.gc()
            assert everything(store) == before
            assert store.rescue().heads == ()
            assert store.verify().versions == len(before)
        self.check(store)

    def push(self, store, name):
        to, force = self.maybe(name, name, *NAMES), self.maybe(False, False, True)
        store.push(self.remote, revision := self.revision(store, name), to=to, force=force)
        with gradstore.open(self.remote, "r") as there:
            now = history(there, to)
            self.check(there, to)
        assert_covers(now, history(store, revision))
        assert_covers(now, {cid: has for cid, has in self.pushed.get(to, {}).items() if cid in now or not force})
        self.pushed[to] = now

    def pull(self, store, _):
        if self.pushed:
            with gradstore.open(self.remote, "r") as there:
                self.receive(store, there, self.maybe(*self.pushed), self.remote)

    def carry(self, store, _):
        source = self.maybe(*(each for each in self.stores if each.refs))
        self.receive(store, source, self.maybe(*source.refs), self.maybe(source.path, None))

    def receive(self, store, source, name, address):
        revision, depth, before = self.revision(source, name), self.maybe(None, 1, 2, 4), everything(store)
        options = {"to": self.maybe(name, name, *NAMES), "force": self.maybe(False, True)}
        tip = source.info(revision)
        wanted = {tip.cid: not tip.expired} if depth else dict.fromkeys(history(source, revision), False)
        if address:
            store.pull(address, revision, depth=depth, **options)
        else:
            store.import_car(io.BytesIO(exported(source, revision, depth=depth)), **options)
        assert_covers(after := everything(store), before)
        assert_covers(after, wanted)
        self.check(store)

    def check(self, store, revision=None):
        assert store.verify(revision).problems == []
        for cid, has_payload in (history(store, revision) if revision else everything(store)).items():
            if has_payload:
                assert np.array_equal(store.get(cid)["moving"], self.values[cid]["moving"])


def play(tmp_path, remote, seed, steps):
    with ExitStack() as stack:
        world = World([stack.enter_context(gradstore.open(tmp_path / name)) for name in "xyz"], remote, seed)
        for _ in range(steps):
            world.step()


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS))
def test_no_sequence_of_transfers_loses_a_version_or_a_payload(tmp_path, folder, seed):
    play(tmp_path, folder, seed, 80)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS, 4))
def test_no_sequence_of_ipfs_transfers_loses_a_version_or_a_payload(tmp_path, ipfs, seed):
    play(tmp_path, ipfs, seed, 50)
