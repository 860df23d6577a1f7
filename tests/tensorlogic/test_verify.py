"""Damage is noticed, named and contained."""

import tracemalloc

import numpy as np
import pytest

import gradstore
from gradstore import CorruptError, FormatVersionError, LimitError
from gradstore.blocks.lmdb.batch import Batch
from gradstore.history import lists, refs
from gradstore.runtime import memory
from gradstore.tensorlogic import get
from gradstore.values import schema
from tests.helpers import (
    assert_same,
    block_key,
    cold,
    entry_of,
    first_block,
    flip,
    gradient,
    overwrite,
    snapshot,
    trajectory,
)


@pytest.fixture
def steps(store, rng):
    values = [{"w": weights, "g": gradient(rng, (200, 200))} for weights in trajectory(rng, 5, (200, 200))]
    for value in values:
        store.put(value, ref="run")
    return values


def test_a_sound_store_verifies_and_reports_progress(store, steps):
    calls = []
    report = store.verify(deep=True, progress=lambda *call: calls.append(call))
    assert (report.ok, report.problems, report.versions, calls[-1]) == (True, [], 5, (5, 5))


@pytest.mark.parametrize("cause", ["damaged", "missing"])
def test_a_bad_chunk_is_reported_for_every_version_that_needs_it_and_the_rest_reads(store, steps, cause):
    block = first_block(store, "run@2", "w")
    if cause == "missing":
        overwrite(store, block_key(block), None)
    else:
        flip(store, block_key(block))
    problems = store.verify("run").problems
    assert [(problem.step, problem.tensor) for problem in problems] == [(2, "w"), (3, "w"), (4, "w")]
    assert all(f"{block} is {cause}" in str(problem) for problem in problems)
    with pytest.raises(CorruptError, match=f"'w' of run: block {block} is {cause}"):
        cold(store).get("run")
    assert_same(cold(store).get("run", names="g"), {"g": steps[4]["g"]})
    assert_same(cold(store).get("run@1"), steps[1])
    assert store.verify("run@1", deep=True).ok


def test_a_flip_in_any_block_is_found_and_never_returned(store, rng):
    values = [{f"t{n}": each + n for n in range(9)} for each in trajectory(rng, 4, (40, 40))]
    cids = [store.put(value, ref="run", attachments={"note": str(value)}) for value in values]
    for key in (key for key in snapshot(store) if key.startswith(b"b")):
        flip(store, key)
        assert not store.verify().ok
        refused = 0
        for cid, value in zip(cids, values, strict=True):
            try:
                cold(store).info(cid)
                assert_same([cold(store).get(cid), cold(store).get(cid, attachment="note")], [value, str(value)])
            except CorruptError:
                refused += 1
        assert refused
        flip(store, key)
    assert store.verify(deep=True).ok


def test_a_new_put_does_not_inherit_damage(store, steps):
    flip(store, block_key(first_block(store, "run@3", "w")))
    with gradstore.open(store.path) as fresh:
        value = {"w": steps[4]["w"] * 1.0001}
        assert_same(cold(store).get(fresh.put(value, parent="run")), value)
        fresh.put(steps[3], parent="run@2")
    assert store.verify(deep=True).ok


def test_the_walk_goes_on_past_a_damaged_version(store):
    cids = [store.put(n, ref="run") for n in range(8)]
    flip(store, block_key(cids[6]))
    report = store.verify("run")
    assert [problem.version for problem in report.problems] == [cids[6]]
    assert report.versions > 1
    assert not store.verify(cids[6]).ok


def forge(store, revision, change):
    """Rewrite a version node, with correct hashes, as the ref "forged"."""
    node = store.info(revision)._node
    fields = node.fields
    fields["value"]["payload"] = node.value.payload.items()
    change(fields)
    with Batch(store._database) as batch:
        link = batch.add_node(fields)
        batch.commit(lambda view: refs.move_ref(view.txn_records, "forged", None, link))


def test_only_a_deep_verify_finds_a_swapped_payload(store, steps):
    forge(store, "run@0", lambda node: node["value"]["payload"].reverse())
    assert store.verify("forged").ok
    assert [problem.tensor for problem in store.verify("forged", deep=True).problems] == ["w", "g"]


FORGERIES = {
    "history digest": lambda node: node.update(step=9),
    "height": lambda node: node.update(height=2),
    "skip link": lambda node: node.update(skip=node["parents"][0]),
    "value's digest": lambda node: node["value"].update(digest=bytes(32)),
    "malformed": lambda node: node.update(parents=7),
    "meta is malformed": lambda node: node.update(meta={"dict": [1]}),
    "schema is malformed": lambda node: node["value"].update(schema=[[None, "dict", 2]]),
    "a key twice": lambda node: node["value"]["schema"][2].__setitem__(0, "w"),
    "do not fit its layout": lambda node: node["value"]["schema"][1].append(3),
    "fingerprint has chunks": lambda node: node["value"]["payload"][1].update(codec="fingerprint"),
    "1 entries for 2": lambda node: node["value"]["payload"].pop(),
    "0 chunks for its 1": lambda node: node["value"]["payload"][1].update(chunks=[]),
    "past the end": lambda node: node["value"]["payload"][1]["chunks"][0].__setitem__(1, 5),
    "cannot be a base": lambda node: node["value"]["payload"][0].update(cost=8),
}


@pytest.mark.parametrize("finding", FORGERIES)
def test_a_well_hashed_but_wrong_node_is_found(store, steps, finding):
    forge(store, "run", FORGERIES[finding])
    assert any(finding in problem.message for problem in store.verify().problems)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda node: node.update(gradstore=3), "format 3"),
        (lambda node: node["value"]["payload"][0].update(codec="future"), "codec 'future'"),
        (lambda node: node["value"]["schema"][1].__setitem__(2, "float3"), "dtype 'float3'"),
    ],
)
def test_what_a_newer_release_wrote_is_not_called_corrupt(store, steps, change, named):
    forge(store, "run", change)
    with pytest.raises(FormatVersionError, match=f"{named}.*upgrade"):
        store.get("forged")


def test_each_bad_block_of_a_tensor_is_named_even_behind_a_bad_list(store, rng):
    store.put({"large": gradient(rng, (800, 800)), "rows": list(gradient(rng)[:20])}, ref="run")
    bad = [chunk.block for chunk in entry_of(store, "run", "large").read_chunks(store._database)[::2]]
    lists_of_it = store.info("run")._node.value.links()[:2]
    for link in bad:
        flip(store, block_key(link))
    assert [(each.tensor, each.block) for each in store.verify().problems] == [("large", link.cid()) for link in bad]
    for link in lists_of_it:
        flip(store, block_key(link))
    assert {each.block for each in store.verify().problems} == {link.cid() for link in bad + lists_of_it}


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (["dense", "float32", [1 << 20, 1 << 17]], "this process can have"),
        (["dense", "float32", [1 << 40, 1 << 40]], "over the limit of 1099511627776 bytes"),
        (["dense", "float32", [0, 1 << 62, 1 << 62]], "over the limit"),
    ],
)
def test_a_tiny_payload_that_declares_a_huge_array_is_refused_before_decoding(store, rng, monkeypatch, token, message):
    store.put(gradient(rng), ref="run", codec="topk:k=1")
    forge(store, "run", lambda node: node["value"].update(schema=[[None, *token]]))
    monkeypatch.setattr(get.Decoder, "run", pytest.fail)
    with pytest.raises(LimitError, match=message):
        store.get("forged")
    assert not store.verify("forged", deep=True).ok


def test_a_sparse_tensor_that_is_too_large_to_make_dense_still_comes_back_sparse(store):
    import torch

    cid = store.put(torch.sparse_coo_tensor([[7], [9]], [1.0], (1 << 25, 1 << 25), check_invariants=True))
    with pytest.raises(LimitError, match="this process can have"):
        store.get(cid)
    assert store.get(cid, framework="torch")._values().tolist() == [1.0]


def test_what_exceeds_a_containers_memory_is_refused_and_a_part_of_it_is_not(store, tmp_path, monkeypatch):
    cid = store.put({"a": np.zeros(40 << 20, "u1"), "b": np.zeros(40 << 20, "u1")})
    (tmp_path / "memory.max").write_text(f"{70 << 20}\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [tmp_path / "memory.max"])
    with pytest.raises(LimitError, match=f"decodes to {80 << 20} bytes, and this process can have {70 << 20}"):
        store.get(cid)
    assert store.get(cid, names="a")["a"].size == 40 << 20


@pytest.mark.parametrize(("key", "count"), [("scalars", 1), ("schema", 1 << 30)])
def test_a_list_that_names_one_page_again_and_again_is_refused(store, key, count):
    store.put([np.ones(2), b"x" * lists.PAGE_BYTES], ref="run")
    page = store.info("run")._node.value.stored_list("scalars").links()[0]
    forge(store, "run", lambda node: node["value"].update({key: {"pages": [[count, page]] * 9000}}))
    with pytest.raises(LimitError, match="over the limit"):
        store.get("forged")


def test_too_many_tensors_and_too_long_names_are_refused_going_in_and_coming_out(store, monkeypatch):
    cid, doubling = store.put({"k" * 90: [np.ones(1)] * 20}), [1]
    for _ in range(60):
        doubling = [doubling, doubling]
    for limit, value in (("MAX_TOKENS", doubling), ("MAX_NAMES_LENGTH", {"k" * 21: 1})):
        with monkeypatch.context() as patch:
            patch.setattr(schema, limit, 21)
            for call in (lambda value=value: store.put(value), lambda: cold(store).get(cid)):
                with pytest.raises(LimitError, match="more than 21"):
                    call()


def test_a_deep_verify_keeps_only_the_recent_bases_in_memory(store, rng):
    weights = rng.standard_normal((512, 512), np.float32)
    for _ in range(40):
        store.put(weights := weights + np.float32(1e-4) * rng.standard_normal((512, 512), np.float32), ref="run")
    assert store.info("run").tensors[""].delta
    assert store.verify(deep=True).ok  # compiles the kernels
    tracemalloc.start()
    try:
        assert store.verify(deep=True).ok
        assert tracemalloc.get_traced_memory()[1] < 16 * weights.nbytes
    finally:
        tracemalloc.stop()
