import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import gradstore
from gradstore import tensorlogic as tl
from gradstore.analysis import einsum
from gradstore.tensorlogic.reconstruct import Decoder
from tests.helpers import assert_same, cold, trajectory


@pytest.fixture
def steps(store, rng):
    """The history of "w" in "run", which begins with a version that lacks it."""
    arrays = rng.standard_normal((7, 4, 4), np.float32)
    store.put({}, ref="run")
    for array in arrays:
        store.put({"other": np.ones(1), "w": array}, ref="run")
    return arrays


@pytest.fixture
def decodes(monkeypatch):
    calls, run = [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def test_a_history_is_indexed_like_an_array_and_decodes_only_when_it_must(store, steps, decodes):
    history = tl.history(store, "run", "w")
    lazy = np.s_[:, 1:5, ::-2, [5, 0], steps[:, 0, 0] > 0, ..., 4:2]
    lazy += (
        np.s_[:, 1],
        np.s_[1:, :2, -1],
        np.s_[..., 0],
        np.s_[:, [0, 3]],
        np.s_[:, None, ::2],
        np.s_[..., 1:3, 0, 0],
        (),
    )
    cuts = [history[index] for index in lazy]
    assert (history.shape, history.dtype, history.steps.tolist(), decodes) == ((7, 4, 4), "f4", [*range(1, 8)], [])
    for index, cut in zip(lazy, cuts, strict=True):
        assert cut.shape == steps[index].shape
        assert_same(np.asarray(cut), steps[index])
    assert_same(history[-2], steps[-2])
    assert_same(history[2:][:, 1][1, 2:], steps[3, 1, 2:])
    assert history[::-3].steps.tolist() == [7, 4, 1]
    assert tl.history(store, "run", "w", start=3, stop=5).steps.tolist() == [3, 4]
    assert tl.history(store, "run", "w", start=99).shape == (0, 4, 4)
    for wrong in (7, "w", None, np.s_[:, 4], np.s_[:, 0, 0, 0], np.s_[[0, 1], [0, 1]]):
        with pytest.raises(IndexError):
            history[wrong]


@pytest.mark.parametrize("is_tight", [False, True])
@pytest.mark.parametrize(
    ("subscripts", "operands"),
    [
        ("t,tij->ij", "tH"),
        ("sij,tij->st", "HH"),
        ("tij,tij->t", "HH"),
        ("tij,tij->t", "HR"),
        ("tii->t", "H"),
        ("tij->jit", "H"),
        ("tij->", "H"),
        ("t...,t", "Ht"),
        ("t...j,...j->t...", "Hm"),
        ("tij,jk", "Hm"),
        ("tij,ij->ij", "Hr"),
        ("tij,tij->ij", "1H"),
        ("aij,bjk,cki,ab->ac", "HRHT"),
        ("ij,jk->ik", "44"),
        ("tij,ij->t", "Hc"),
        ("tij->ij", "0"),
        ("ij,jk,", "mm."),
    ],
)
def test_einsum_matches_numpy_in_float64_however_it_is_split(
    store, steps, rng, monkeypatch, subscripts, operands, is_tight
):
    for budget, small in (
        {"SINGLE_PASS_BYTES": 200, "REPEATED_BYTES": 300, "PIECE_ELEMENTS": 11}.items() if is_tight else ()
    ):
        monkeypatch.setattr(einsum, budget, small)
    history = tl.history(cold(store, cache_bytes=0), "run", "w")
    cuts = {"H": history, "R": history[::-1], "1": history[2:3], "4": history[:4, 0], "0": history[:0]}
    shapes = {"t": (7,), "T": (7, 7), "m": (4, 4), "r": (1, 4), ".": ()}
    known = cuts | {key: rng.normal(size=shape) for key, shape in shapes.items()} | {"c": 1j * rng.normal(size=(4, 4))}
    given = [known[key] for key in operands]
    expected = np.asarray(np.einsum(subscripts, *(np.asarray(each) * np.float64(1) for each in given)))
    np.testing.assert_allclose(tl.einsum(subscripts, *given), expected, rtol=1e-11, atol=1e-12, strict=True)


def test_one_letter_for_the_steps_decodes_each_version_once(store, steps, decodes):
    history = tl.history(store, "run", "w")
    tl.einsum("tij,tij->t", history, history)
    assert len(decodes) == 7


def test_sums_are_in_float64_and_operands_may_be_lists_or_tensors(store):
    for value in (256, 1, 1, 1):
        store.put(np.array([value], ml_dtypes.bfloat16), ref="run")
    history = tl.history(store, "run")
    for ones in ([1, 1, 1, 1], torch.ones(4, dtype=torch.bfloat16, requires_grad=True)):
        assert tl.einsum("t,ti->i", ones, history).tolist() == [259]


@pytest.mark.parametrize("options", [{}, {"codec": "topk:ratio=0.2", "feedback": "ef21"}], ids=["deltas", "ef21"])
def test_a_chain_is_summed_as_get_gives_it_and_read_about_once(store, rng, reads, options):
    cids = [store.put(each, ref="run", **options) for each in trajectory(rng, 14)]
    history = tl.history(cold(store, cache_bytes=0), "run")
    reads.clear()
    total = tl.einsum("tij->ij", history)
    assert store.info("run").tensors[""].delta
    assert sum(not link.is_node for link in reads) <= 16
    np.testing.assert_allclose(total, sum(store.get(cid).astype(float) for cid in cids))


def test_memory_does_not_grow_with_the_run(store, rng):
    for _ in range(96):
        store.put(rng.standard_normal((256, 256), np.float32), ref="run", codec="raw")
    history, peaks = tl.history(store, "run"), []
    for length in (32, 96):
        tracemalloc.start()
        tl.einsum("t,tij->ij", np.ones(length), history[:length])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("subscripts", "other", "message"),
    [
        ("t,tij->ij", np.ones(8), "'t' has the length 8, and also 7"),
        ("t,ti->i", np.ones(7), r"'ti' does not fit an operand of shape \[7, 4, 4\]"),
        ("tij->ij", np.ones(7), "for 1 operands, not 2"),
        ("t,tij->ik", np.ones(7), "'k' is repeated, or is in no operand"),
        ("t,t...->t", np.ones(7), "needs '...'"),
        ("t;tij", np.ones(7), "is not an einsum equation"),
        ("t,tij->ij", ["a"] * 7, "operand 0 is neither a history nor"),
        ("t,tij->ij", [1.0, None], "operand 0 is neither a history nor"),
    ],
)
def test_a_wrong_equation_is_refused_before_anything_is_decoded(store, steps, decodes, subscripts, other, message):
    with pytest.raises(gradstore.InvalidInputError, match=message):
        tl.einsum(subscripts, other, tl.history(store, "run", "w"))
    assert decodes == []


def test_history_errors_name_the_tensor_or_the_step(store, steps):
    with pytest.raises(gradstore.NotFoundError, match="did you mean 'other'"):
        tl.history(store, "run", "othr")
    store.put({"w": np.ones((4, 4), "f8")}, ref="run", codec="fingerprint", attachments={"extra": {"v": np.ones(2)}})
    assert tl.history(store, "run", "w").dtype == np.float64
    assert tl.history(store, "run", "v", attachment="extra").steps.tolist() == [8]
    with pytest.raises(gradstore.NoPayloadError, match="run@8"):
        tl.einsum("tij->ij", tl.history(store, "run", "w"))
    store.put({"w": np.ones(3)}, ref="run")
    with pytest.raises(gradstore.InvalidInputError, match=r"from \[4, 4\] to \[3\] at step 9"):
        tl.history(store, "run", "w")
