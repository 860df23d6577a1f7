import numpy as np
import pytest
import torch

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import cold, gradient, showcase, trajectory


def assert_tells_what_a_get_reads(store, reads, cid, names=None):
    plan = tl.explain(store, cid, names)
    with cold(store) as fresh:
        reads.clear()
        fresh.get(cid, names=names)
    blocks = set(reads)
    assert (plan.blocks, plan.bytes_read) == (len(blocks), sum(map(store._database.size, blocks)))
    listed = {block for tensor in plan.tensors for each in tensor.operations for block in each.blocks}
    assert listed == {str(link) for link in blocks if not link.is_node}
    return plan


def test_the_plan_has_just_the_blocks_that_a_cold_get_reads(store, rng, reads):
    cids = [store.put(step, ref="run") for step in showcase(rng, np.dtype("f4"))]
    modes = set()
    for cid in cids:
        plan = assert_tells_what_a_get_reads(store, reads, cid)
        modes |= {mode for tensor in plan.tensors for each in tensor.operations for mode in each.modes}
    assert modes >= {"raw", "same", "scaled", "sparse", "predicted"}
    [moving] = assert_tells_what_a_get_reads(store, reads, cids[2], "moving").tensors
    assert [(each.step, each.base is None) for each in moving.operations] == [(0, False), (1, False), (2, True)]
    assert (moving.spec, moving.lossy, moving.error) == ("float32[96, 160]", False, 0)


def test_a_tile_that_needs_no_base_does_not_count_its_bases_blocks(store, rng, reads):
    for moving in trajectory(rng, 2, (512, 512)):
        cid = store.put(
            np.concatenate([moving, np.zeros_like(moving) if store.refs else gradient(rng, (512, 512))]), ref="run"
        )
    [tensor] = assert_tells_what_a_get_reads(store, reads, cid).tensors
    assert [each.chunks for each in tensor.operations] == [1, 2]


def test_the_factors_that_all_tiles_share_are_counted_once(store, rng, reads):
    low_rank = rng.normal(size=(600, 4)) @ rng.normal(size=(4, 512)) + 0.01 * rng.normal(size=(600, 512))
    cid = store.put(low_rank.astype("f4"), codec="lossless:level=max")
    [operation] = assert_tells_what_a_get_reads(store, reads, cid).tensors[0].operations
    assert (operation.modes, operation.chunk_bytes) == (
        {"factors": 1, "predicted": 2},
        store.info(cid).tensors[""].stored_bytes,
    )


def test_a_lossy_chain_shows_its_keyframe_and_the_measured_error(store, rng, reads):
    steps = trajectory(rng, 3)
    store.put(steps[0], ref="run")
    cids = [store.put(each, ref="run", codec="topk:ratio=0.1", feedback="ef21") for each in steps[1:]]
    [tensor] = assert_tells_what_a_get_reads(store, reads, cids[-1]).tensors
    assert [(each.step, each.codec) for each in tensor.operations] == [(0, "lossless"), (1, "topk"), (2, "topk")]
    assert (tensor.codec, tensor.feedback, tensor.lossy) == ("topk:ratio=0.1", "ef21", True)
    gap = store.get("run").astype(float) - steps[2]
    assert (tensor.error, tensor.max_error) == pytest.approx(
        (np.linalg.norm(gap) / np.linalg.norm(steps[2]), abs(gap).max())
    )


def test_sparse_tensors_fingerprints_and_attachments_are_explained(store):
    value = {"sparse": torch.eye(3).to_sparse(), "print": np.ones(3), "lr": 0.1}
    cid = store.put(value, codec={"print": "fingerprint"}, attachments={"w": np.ones(2)})
    sparse, fingerprint = tl.explain(store, cid).tensors
    assert ([each.part for each in sparse.operations], fingerprint.operations) == (["values", "indices"], [])
    assert tl.explain(store, cid, attachment="w").tensors[0].raw_bytes == 16
    with pytest.raises(gradstore.NotFoundError, match="did you mean 'sparse'"):
        tl.explain(store, cid, "spars")
