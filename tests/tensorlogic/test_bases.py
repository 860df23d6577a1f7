"""When a tensor is coded against its ancestors, and what that may cost a reader."""

import os

import ml_dtypes
import numpy as np
import pytest

import gradstore
from gradstore.codecs import Lossless
from tests.helpers import (
    TUNED,
    assert_same,
    cold,
    entry_of,
    first_block,
    gradient,
    nudged,
    python,
    showcase,
    trajectory,
)


@pytest.fixture
def decodes(monkeypatch):
    calls, decode = [], Lossless.decode
    monkeypatch.setattr(Lossless, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


def test_a_tensor_that_gains_nothing_neither_reads_nor_copies_its_parent(store, rng, reads):
    for _ in range(10):
        store.put(gradient(rng, (300, 300)), ref="run")
    assert all(link.is_node for link in reads)
    assert store._context.cache.size == 0
    assert not any(version.tensors[""].delta for version in store.log("run"))


def test_an_unchanged_tensor_costs_no_payload_and_lengthens_no_chain(store, rng):
    first, second = trajectory(rng, 2)
    store.put({"w": first, "tiny": first[0, :3]}, ref="run")
    store.put({"w": second, "tiny": first[0, :3]}, ref="run")
    before = store.stats().codecs["lossless"].stored_bytes
    store.put({"tiny": first[0, :3], "w": second.copy()}, ref="run")
    assert store.stats().codecs["lossless"].stored_bytes == before
    assert entry_of(store, "run", "w") == entry_of(store, "run~1", "w")


def test_a_change_that_the_probe_misses_is_stored(store, rng):
    array = gradient(rng, (600, 600))
    store.put(array, ref="run")
    array[599, 598] *= -1
    assert_same(cold(store).get(store.put(array, ref="run")), array)
    assert store.info("run").tensors[""].stored_bytes < 50


def test_a_cold_get_decodes_at_most_16_times_and_replay_each_once(store, rng, decodes):
    steps = [step for step in trajectory(rng, 40) for _ in range(2)]
    for step in steps:
        store.put(step, ref="run")
    counts = []
    for number, step in enumerate(steps):
        decodes.clear()
        assert_same(cold(store).get(f"run@{number}"), step)
        counts.append(len(decodes))
    assert max(counts) == 16
    decodes.clear()
    assert_same([value for _, value in cold(store, cache_bytes=0).replay("run")], steps)
    assert len(decodes) == 40


def test_sparse_deltas_make_longer_but_still_bounded_chains(store, rng, decodes):
    array, counts = gradient(rng, (512, 512), ml_dtypes.bfloat16), []
    for _ in range(140):
        array = nudged(rng, array, 0.01)
        cid = store.put(array, ref="run")
        counts.append(1 + counts[-1] if store.info(cid).tensors[""].delta else 1)
    assert 40 < max(counts) <= 121
    decodes.clear()
    assert_same(cold(store).get("run"), array)
    assert len(decodes) == counts[-1]


def test_a_warm_writer_decodes_nothing_but_its_first_base(store, rng, decodes):
    for step in trajectory(rng, 40):
        store.put(step, ref="run")
    assert len(decodes) == 1


def test_names_read_only_the_blocks_of_those_tensors_and_their_bases(store, rng, reads):
    for a, b in zip(trajectory(rng, 3, (300, 300)), trajectory(rng, 3, (300, 300)), strict=True):
        store.put({"a": a, "b": b}, ref="run")
    reads.clear()
    assert_same(cold(store).get("run", names="b"), {"b": b})
    assert {link for link in reads if not link.is_node} == {first_block(store, f"run@{n}", "b") for n in range(3)}


def test_the_cache_stays_within_its_bound(tmp_path, rng):
    with gradstore.open(tmp_path, cache_bytes=3 << 20) as store:
        for step in trajectory(rng, 4, (1000, 1000)):
            assert_same(store.get(store.put(step, ref="run")), step)
            assert store._context.cache.size <= 3 << 20
        assert store._context.cache.size > 1 << 20


def test_a_parent_of_another_shape_dtype_or_codec_is_no_obstacle(store, rng):
    array = gradient(rng)
    for value in (array, array.reshape(160, 96), array.view(np.int32), {"": 1}, [array], array):
        for codec in ("lossless", "raw", "lossless"):
            assert_same(cold(store).get(store.put(value, ref="run", codec=codec)), value)


def steps_of_every_kind():
    rng = np.random.default_rng(0)
    steps = [list(step) for step in zip(*(showcase(rng, dtype) for dtype in TUNED), strict=True)]
    for step, large, exact in zip(steps, trajectory(rng, 3, (900, 900)), trajectory(rng, 3, dtype="f8"), strict=True):
        step += [large, (exact * 1e-39).astype("f4"), (exact * 1e-24).astype("f4"), (exact * 1e-5).astype("f2")]
    return steps


def test_the_cid_depends_on_neither_threads_nor_cache(tmp_path):
    steps, cids = steps_of_every_kind(), set()
    for threads, cache_bytes, reopen in [(1, 1 << 30, False), (5, 0, False), (2, 2 << 20, False), (3, 1 << 30, True)]:
        folder = tmp_path / str(threads)
        store = gradstore.open(folder, threads=threads, cache_bytes=cache_bytes)
        for step in steps:
            store = gradstore.open(folder) if reopen else store
            cid = store.put(step, ref="run")
        cids.add(cid)
    assert len(cids) == 1


FLUSHING = """
import sys, torch, gradstore
from tests.tensorlogic.test_bases import assert_same, steps_of_every_kind
steps = steps_of_every_kind()
assert torch.set_flush_denormal(True)
assert_same([value for _, value in gradstore.open(sys.argv[1], "r").replay("run")], steps)
with gradstore.open(sys.argv[1]) as store:
    print([store.put(step, ref="flushed") for step in steps][-1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("other_cpu", [False, True])
def test_the_bits_are_the_same_with_denormals_flushed_and_on_another_cpu(store, tmp_path, other_cpu):
    steps = steps_of_every_kind()
    cid = [store.put(step, ref="run") for step in steps][-1]
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")} if other_cpu else {}
    theirs = python(FLUSHING, store.path, env=os.environ | generic)
    assert other_cpu or theirs == str(cid)
    assert store.info("flushed").history_digest == store.info("run").history_digest
    assert_same([value for _, value in store.replay("flushed")], steps)
