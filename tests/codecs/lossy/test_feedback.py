"""EF21, classic error feedback, and the Compressor."""

import pickle

import numpy as np
import pytest
import torch

import gradstore
from gradstore import Compressed, Compressor
from gradstore.codecs.base import MAX_CHAIN_COST
from tests.codecs.lossy.cases import LOSSY, relative_error, squared, through, wide
from tests.helpers import assert_same, cold, entry_of, gradient, trajectory

WORKERS = np.array([[-3.0, 2, 2], [2, -3, 2], [2, 2, -3]])


def descend(estimate, steps):
    """Three workers minimise the mean of <a, x>^2 + |x|^2 / 4 (Beznosikov et al., 2020)."""
    x = np.ones(3)
    for _ in range(steps):
        x = x - 0.01 * np.mean([estimate(at, 2 * (a @ x) * a + x / 2) for at, a in enumerate(WORKERS)], axis=0)
    return x


def test_top1_diverges_as_published_and_ef21_converges(store):
    assert descend(lambda _, g: through("topk:k=1", g), 100) == pytest.approx([6.151712] * 3, abs=1e-6)

    def stored(worker, g):
        return store.get(store.put(g, ref=f"worker{worker}", codec="topk:k=1", feedback="ef21"))

    alone = [Compressor("topk:k=1", "ef21") for _ in WORKERS]

    def in_memory(worker, g):
        return alone[worker].decompress(alone[worker].compress(g))

    assert abs(descend(in_memory, 1500)).max() < 1e-6
    for each in alone:
        each.reset()
    assert_same(descend(stored, 40), descend(in_memory, 40))


@pytest.mark.parametrize(("codec", "steps"), [("topk:ratio=0.01", 150), ("sign", 40)])
def test_keyframes_bound_the_chain_and_keep_the_ef21_sequence_across_restarts(store, rng, codec, steps):
    state, expected = np.zeros((96, 160), "f4"), []
    for _ in range(steps):
        x = gradient(rng)
        expected.append(state := state + through(codec, x - state))
        with gradstore.open(store.path) as reopened:
            reopened.put(x, ref="run", codec=codec, feedback="ef21")
    assert np.array_equal([value for _, value in store.replay("run")], expected)
    tensors = [version.tensors[""] for version in store.log("run")][::-1]
    keyframes = [step for step, tensor in enumerate(tensors) if tensor.stored_as == "lossless"]
    assert keyframes == ([16, 32] if codec == "sign" else [41, 82, 123])
    assert {(tensor.codec, tensor.feedback) for tensor in tensors} == {(codec, "ef21")}
    assert max(entry_of(store, f"run@{step}").cost for step in range(steps)) <= MAX_CHAIN_COST
    with cold(store) as other:
        assert np.array_equal(other.get(f"run@{keyframes[0] - 1}"), expected[keyframes[0] - 1])
    assert store.verify(deep=True).ok


def test_an_exact_put_on_a_keyframe_is_exact(store, rng):
    x = gradient(rng)
    for _ in range(17):
        store.put(x, ref="run", codec="sign", feedback="ef21")
    assert store.info("run").tensors[""].stored_as == "lossless"
    assert_same(store.get(store.put(x, ref="run")), x)


def test_ef21_builds_on_a_parent_of_any_codec_and_starts_afresh_without_one(store, rng):
    first, second, third = trajectory(rng, 3, (600, 500))
    store.put(first, ref="exact")
    store.put(second, ref="exact")
    with gradstore.open(store.path) as other:
        cid = other.put(third, ref="exact", codec="sign", feedback="ef21")
    assert_same(store.get(cid), second + through("sign", third - second))
    for parent in (store.put(second, codec="fingerprint"), store.put(second[1:]), store.put({"other": second})):
        assert_same(store.get(store.put(third, parent, codec="sign", feedback="ef21")), through("sign", third))


def test_replay_reads_each_block_of_an_ef21_chain_once(store, rng, reads):
    for _ in range(12):
        store.put(gradient(rng), ref="run", codec="sign", feedback="ef21")
    with cold(store) as other:
        reads.clear()
        assert len(list(other.replay("run"))) == 12
    assert len([link for link in reads if not link.is_node]) == 12


@pytest.mark.parametrize("codec", [*LOSSY, "quantize:bits=1", "qsgd:levels=1", "randomk:ratio=0.1,seed=1"])
def test_under_feedback_every_codec_is_contractive(rng, codec):
    x = gradient(rng, (20, 25))
    ef21, residual = Compressor(codec, "ef21"), Compressor(codec, "residual")
    steps = 5 if codec.startswith("adaptive") else 120
    errors = [squared(wide(ef21.decompress(ef21.compress(x))) - x) for _ in range(steps)]
    assert errors[-1] <= min(errors[0], 0.25 * squared(x))
    assert (np.diff(errors) <= 1e-9 * squared(x)).all() or codec == "natural"
    total = sum(wide(residual.decompress(residual.compress(x))) for _ in range(steps))
    assert relative_error(total / steps, x) < 0.4


@pytest.mark.parametrize("codec", ["topk:ratio=0.02", "sign", "powersgd:rank=1", "ternary", "bounded:abs=0.01"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_stored_versions_and_the_residual_add_up_to_the_true_sum(store, rng, codec, dtype):
    compressor = Compressor(codec, "residual", warmup=2)
    steps = [{"w": gradient(rng, dtype=dtype), "b": gradient(rng, (1, 9), dtype)[0]} for _ in range(12)]
    for step in steps:
        store.put(step, ref="run", codec=compressor)
    stored = [value for _, value in store.replay("run")]
    assert_same(stored[:2], steps[:2])
    assert abs(compressor.residuals["w"]).max() > 0
    for name in ("w", "b"):
        sent = sum(wide(value[name]) for value in stored) + compressor.residuals[name]
        assert relative_error(sent, sum(wide(step[name]) for step in steps)) < 1e-6
    tensors = [tensor for version in store.log("run") for tensor in version.tensors.values()]
    assert compressor.stats.steps == 12
    assert compressor.stats.raw_bytes == sum(tensor.raw_bytes for tensor in tensors)
    assert compressor.stats.compressed_bytes == sum(tensor.stored_bytes for tensor in tensors)


def test_a_fixed_seed_changes_each_step_under_residual_feedback_even_where_versions_have_no_parent(store, rng):
    compressor, x = Compressor("randomk:ratio=0.3,seed=1", "residual"), gradient(rng, (8, 8))
    assert np.all(sum(store.get(store.put(x, codec=compressor)) != 0 for _ in range(40)))


@pytest.mark.parametrize("feedback", ["ef21", "residual"])
def test_zeros_come_back_as_zeros_whatever_came_before(store, rng, feedback):
    compressor, x = Compressor("topk:ratio=0.1", feedback), gradient(rng)
    got = [store.get(store.put(step, ref="run", codec=compressor)) for step in (x, x, 0 * x, x)]
    assert_same(got[2], 0 * x)
    assert 0 < compressor.stats.mean_error < 1
    if feedback == "residual":
        assert relative_error(sum(got) + compressor.residuals[""], 3 * x) < 1e-6


def test_statistics_count_the_error_of_a_tensor_that_did_not_change(store, rng):
    compressor, x = Compressor("topk:ratio=0.1"), gradient(rng)
    for _ in range(3):
        store.put(x, ref="run", codec=compressor)
    assert compressor.stats.mean_error == pytest.approx(store.info("run").tensors[""].error)


def test_a_put_that_fails_leaves_the_residual_as_it_was(store, rng, monkeypatch):
    compressor = Compressor("sign", "residual")
    store.put(gradient(rng), ref="run", codec=compressor)
    before = compressor.state_dict()

    def fail(*_):
        raise gradstore.StorageError("the disk is full")

    monkeypatch.setattr("gradstore.blocks.lmdb.local.LocalDatabase.write", fail)
    with pytest.raises(gradstore.StorageError):
        store.put(gradient(rng), ref="run", codec=compressor)
    assert_same(compressor.state_dict(), before)


@pytest.mark.parametrize("feedback", [None, "ef21", "residual"])
@pytest.mark.parametrize("codec", ["randomk:ratio=0.1", "powersgd:rank=2"])
def test_a_compressor_resumes_exactly_from_its_stored_state_or_its_pickle(store, rng, codec, feedback):
    steps, compressor = [{"w": gradient(rng)} for _ in range(5)], Compressor(codec, feedback, warmup=1)
    first = [compressor.compress(step).to_bytes() for step in steps[:3]]
    resumed = Compressor(codec, feedback, warmup=1)
    resumed.load_state_dict(store.get(store.put(compressor.state_dict()), framework="torch"))
    copies = [resumed, pickle.loads(pickle.dumps(compressor))]
    for step in steps[3:]:
        assert len({each.compress(step).to_bytes() for each in (compressor, *copies)}) == 1
    assert compressor.stats == resumed.stats
    compressor.reset()
    assert [compressor.compress(step).to_bytes() for step in steps[:3]] == first


def test_ef21_travels_as_bytes_and_a_missed_step_is_an_error(rng):
    sender, receiver = (Compressor("topk:ratio=0.1", "ef21", warmup=1) for _ in range(2))
    steps = [{"w": torch.from_numpy(gradient(rng)).bfloat16(), "n": 3} for _ in range(4)]
    sent = [(each := sender.compress(step), sender.decompress(each)) for step in steps]
    assert [each.nbytes for each, _ in sent] == [len(each.to_bytes()) for each, _ in sent]
    for at in (0, 1, 1):
        assert_same(receiver.decompress(sent[at][0].to_bytes()), sent[at][1])
    with pytest.raises(gradstore.InvalidInputError, match="every step in order"):
        receiver.decompress(sent[3][0])
    with pytest.raises(gradstore.InvalidInputError, match="feedback='ef21'"):
        Compressor().decompress(sent[1][0])
    assert receiver.decompress(sent[2][0], framework="torch")["w"].dtype == torch.bfloat16


def test_statistics_are_measured(rng):
    compressor, steps = Compressor("quantize:bits=4"), [[gradient(rng), 9 * gradient(rng)] for _ in range(3)]
    compressed = list(map(compressor.compress, steps))
    errors = [relative_error(compressor.decompress(each), x) for each, x in zip(compressed, steps, strict=True)]
    stats = compressor.stats
    assert (stats.last_error, stats.mean_error) == pytest.approx((errors[-1], np.mean(errors)))
    assert stats.ratio == np.array(steps).nbytes / sum(each.nbytes for each in compressed)
    assert compressed[0]["1"].error == pytest.approx(
        relative_error(through("quantize:bits=4", steps[0][1]), steps[0][1])
    )


def test_a_receiver_can_list_the_tensors_with_their_dtypes_and_shapes(rng):
    value = {"w": gradient(rng, (4, 9)), "step": 3, "n": np.arange(2)}
    compressed = Compressed.from_bytes(Compressor("sign").compress(value).to_bytes())
    assert ("w" in compressed, "step" in compressed) == (True, False)
    described = [(name, compressed[name].dtype, compressed[name].shape) for name in compressed]
    assert described == [("w", "float32", (4, 9)), ("n", "int64", (2,))]


@pytest.mark.parametrize("option", ["codec", "feedback", "warmup"])
def test_a_compressors_options_are_read_only(option):
    with pytest.raises(AttributeError):
        setattr(Compressor("sign", feedback="residual"), option, None)


def test_damaged_bytes_are_refused(rng):
    data = Compressor("sign").compress(gradient(rng, (4, 9))).to_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(gradstore.CorruptError):
                Compressed.from_bytes(damaged)


def test_misuse_raises_an_error_that_names_the_mistake(store):
    x, compressor = np.ones((4, 4)), Compressor("sign", "residual")
    compressor.compress(x)
    calls = {
        "gradstore.Compressor": lambda: store.put(x, codec="sign", feedback="residual"),
        "feedback must be 'ef21' or None": lambda: store.put(x, feedback=True),
        "feedback must be 'ef21', 'residual'": lambda: Compressor("sign", "ef22"),
        "contradicts": lambda: store.put(x, codec=compressor, feedback="ef21"),
        "warmup must be": lambda: Compressor("sign", warmup=-1),
        "its residual has": lambda: compressor.compress(x[1:]),
        "cannot be decompressed": lambda: Compressor("fingerprint").compress(x),
        "not a Compressor's state_dict": lambda: compressor.load_state_dict({}),
        "str": lambda: compressor.load_state_dict(compressor.state_dict() | {"stats": {"steps": "x"}}),
        "the state has feedback=None": lambda: compressor.load_state_dict(Compressor().state_dict()),
        "must be bytes, not str": lambda: compressor.decompress("text"),
        "one stream": lambda: store.put(x, codec=compressor, attachments={"a": gradstore.Attachment(x, compressor)}),
    }
    for message, call in calls.items():
        with pytest.raises(gradstore.InvalidInputError, match=message):
            call()
    assert compressor.stats.steps == 1
    assert not store.heads
