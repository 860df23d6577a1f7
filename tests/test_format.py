"""docs/format.md is true: another reader, and another DAG-CBOR decoder, agree with the package."""

import libipld
import numpy as np
import pytest
import torch

import gradstore
from tests.codecs.lossy.cases import FLOATS, LOSSY
from tests.helpers import TUNED, assert_same, factored_showcase, gradient, low_rank, showcase, trajectory
from tests.reference import reader

SAME, BYTES, PLANES, SCALED, SPARSE, PREDICTED, HALVES, DICTIONARY = range(8)
ONE_BASE, TWO_BASES, PRUNED, FACTORED, TAPERED = 8, 16, 32, 64, 128


def written(folder, steps, **options):
    with gradstore.open(folder) as store:
        for step in steps:
            store.put(step, ref="run", **options)
    return reader.Reader(folder)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_the_reference_reader_decodes_every_mode(tmp_path, rng, dtype):
    steps = showcase(rng, dtype)
    reference = written(tmp_path, steps)
    assert_same([reference.value(node["value"]) for node in reference.history("run")], steps)
    wanted = {"raw", SAME, BYTES, PLANES, SCALED, SCALED | PRUNED, SPARSE | ONE_BASE}
    wanted |= {PREDICTED | ONE_BASE, PREDICTED | TWO_BASES, PREDICTED | TWO_BASES | PRUNED}
    assert reference.headers >= wanted | ({HALVES, DICTIONARY} if dtype == np.float32 else set())


def test_the_reference_reader_decodes_denormal_float16(tmp_path, rng):
    small = (rng.normal(size=(80, 80)) * 1e-5).astype(np.float16)
    steps = [{"small": small, "rows": np.where(np.arange(80)[:, None] % 2, small, 0)}]
    reference = written(tmp_path, steps)
    assert_same([reference.value(node["value"]) for node in reference.history("run")], steps)
    assert reference.headers == {TAPERED, TAPERED | PRUNED}


@pytest.mark.parametrize("codec", ["raw", "lossless"])
@pytest.mark.parametrize(
    "shape", [(600, 500), (70, 9000), (300_001,), (40_000, 9), (3, 3, 200, 170), (20, 600, 5, 5), (2, 150_000)]
)
def test_the_reference_reader_finds_the_tiles(tmp_path, rng, shape, codec):
    steps = [{"real": real, "complex": real * np.complex64(1j)} for real in trajectory(rng, 2, shape)]
    steps[1]["real"].reshape(-1)[: 2**18] = steps[0]["real"].reshape(-1)[: 2**18]
    reference = written(tmp_path, steps, codec=codec)
    assert_same([reference.value(node["value"]) for node in reference.history("run")], steps)


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_the_reference_reader_multiplies_factors(tmp_path, rng, dtype):
    steps = factored_showcase(rng, dtype)
    steps[0]["tiles across"] = low_rank(rng, (2**20 // dtype.itemsize // 4000, 5000), dtype)
    steps[0]["tiles across"][:, 100:4000:3] = 0
    reference = written(tmp_path, steps, codec="lossless:level=max")
    assert_same([reference.value(node["value"]) for node in reference.history("run")], steps)
    assert reference.headers >= {PREDICTED | FACTORED | bits for bits in (0, PRUNED, ONE_BASE, TWO_BASES)}
    assert (DICTIONARY | FACTORED in reference.headers) == (dtype == np.float32)


@pytest.mark.parametrize("feedback", [None, "ef21"])
@pytest.mark.parametrize("codec", LOSSY)
def test_the_reference_reader_decodes_every_lossy_codec(tmp_path, rng, codec, feedback):
    steps = [{str(dtype): step.astype(dtype) for dtype in FLOATS} for step in trajectory(rng, 3, (24, 50), np.float64)]
    for step in steps:
        step |= {"tiny": step["float32"] * np.float32(1e-40), "spiky": gradient(rng, (24, 50)) ** 3 * 1e4}
    for array in steps[1].values():
        array[2, 3:5] = np.nan, -np.inf
    reference = written(tmp_path, steps, codec=codec, feedback=feedback)
    with gradstore.open(tmp_path) as store:
        expected = [value for _, value in store.replay("run")]
    assert_same([reference.value(node["value"]) for node in reference.history("run")], expected)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    """A store with every kind of node, and what its last version holds."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("rich")
    value = {
        "tree": [np.arange(3), (None, True, 1.0, float("nan"), 2**70, -(2**53), 1j, "é\ud800", b"\xff" * 2**21), {}],
        "a/b#\\": {3: np.zeros((0, 3)), "3": np.array(2.5), 2**60: np.ones(2, bool)},
        "many": [np.float32([n]) for n in range(6000)],
    }
    sparse = torch.sparse_coo_tensor([[1, 1, 3]], torch.rand(3, 2), (5, 2), check_invariants=True)
    with pytest.MonkeyPatch.context() as patch, gradstore.open(folder) as store:
        for weights in trajectory(rng, 40):
            store.put(weights, ref="run")
        patch.setattr("gradstore.history.payload.INLINE_CHUNKS_BYTES", 50)
        attachments = {"sparse": gradstore.Attachment(sparse, chained=True), "wide": gradient(rng, (600, 600))}
        meta = {"loss": float("inf"), 7: [(1.0, None)]}
        store.put(value, ["run", store.put(1.5)], ref="run", step=99, meta=meta, attachments=attachments)
    return reader.Reader(folder), value, meta, sparse


def test_the_reference_reader_follows_trees_pages_attachments_and_digests(rich):
    reference, value, meta, sparse = rich
    *_, last = nodes = reference.history("run")
    assert [node["step"] for node in nodes] == [*range(40), 99]
    assert_same(reference.value(last["value"]), value)
    assert_same(reader.meta(last["meta"]), meta)
    assert_same(reference.value(last["attachments"]["sparse"]), sparse.to_dense().numpy())
    assert reference.value(last["attachments"]["wide"]).shape == (600, 600)
    assert len(last["value"]["payload"]["pages"]) > 1


def test_every_block_is_small_and_every_node_is_strict_dag_cbor_without_floats(rich):
    blocks = {key[:0:-1]: data for key, data in rich[0].items.items() if key.startswith(b"b")}
    assert {cid[:4] for cid in blocks} == {b"\x01\x55\x1e\x20", b"\x01\x71\x12\x20"}
    assert max(map(len, blocks.values())) <= 2**20
    pending = []
    for data in (data for cid, data in blocks.items() if cid[1] == 0x71):
        pending.append(libipld.decode_dag_cbor(data))
        assert libipld.encode_dag_cbor(pending[-1]) == data
    while pending:
        item = pending.pop()
        assert not isinstance(item, float)
        assert not isinstance(item, int) or abs(item) < 2**53
        pending += item.values() if isinstance(item, dict) else item if isinstance(item, list) else []
