import numpy as np
import pytest

import gradstore
from gradstore import tensorlogic as tl
from tests.helpers import words


def value_at(step):
    rng = np.random.default_rng(step)
    return {"a": rng.standard_normal(64, np.float32), "b": rng.standard_normal((4, 8), np.float32)}


def write(store, ref, steps, change=lambda step, value: None, **options):
    for step in steps:
        change(step, value := value_at(step))
        store.put(value, ref=ref, step=step, meta={"run": ref}, **options)


def flip_at(*steps):
    def flip(step, value):
        words(value["b"])[2, 3] ^= step in steps

    return flip


def test_a_flipped_bit_is_found_at_any_step_in_a_few_node_reads(store, reads):
    write(store, "good", range(260), codec="raw")
    for step in (0, 1, 126, 127, 200, 254, 255):
        if step:
            store.set_ref(f"bad{step}", f"good@{step - 1}")
        write(store, f"bad{step}", range(step, min(step + 40, 256)), flip_at(step), codec="raw")
        reads.clear()
        found = tl.diverge(store, "good", f"bad{step}")
        assert (found.step, found.tensors, found.cause, found.agreed) == (step, ["b"], None, step - 1 if step else None)
        assert len(reads) <= 130  # twice the square of log2(260), and half the versions of one run
        assert all(link.is_node for link in reads)


@pytest.mark.parametrize("codec", ["raw", "fingerprint", "topk:ratio=0.1"])
def test_codecs_meta_and_stores_do_not_matter(store, tmp_path, codec):
    write(store, "good", range(12))
    with gradstore.open(tmp_path / "other") as other:
        write(other, "same", range(9), codec=codec)
        write(other, "bad", range(12), flip_at(7, 9), codec=codec)
        assert tl.diverge(store, "good", "same", other=other) is None
        assert str(tl.diverge(store, "good", "bad", other=other)) == "step 7: 'b' differs"


def test_runs_of_different_steps_and_tensors_are_compared_on_what_they_share(store):
    def fewer(step, value):
        flip_at(9, 12)(step, value)
        value["c"] = value.pop("a")

    write(store, "twos", range(0, 20, 2))
    write(store, "threes", range(3, 20, 3), fewer)
    write(store, "odd", range(1, 9, 2))
    found = tl.diverge(store, "twos", "threes")
    assert (found.step, found.tensors, found.agreed) == (12, ["b"], 6)
    assert found == tl.diverge(store, "threes", "twos")
    assert tl.diverge(store, "twos", "threes@9") is None
    for stranger in ("odd", store.put({"z": np.ones(2)}), store.put(value_at(99), step=99)):
        with pytest.raises(gradstore.InvalidInputError, match="no tensor in common"):
            tl.diverge(store, "twos", stranger)


def test_scalars_shapes_and_chained_attachments_count_and_other_attachments_do_not(store):
    def differing(a, b, **options):
        found = tl.diverge(store, store.put(*a[:1], attachments=a[1]), store.put(*b[:1], attachments=b[1]), **options)
        return found and found.tensors

    x = np.ones(4)
    assert differing(({"x": x, "n": 1}, None), ({"x": x.reshape(2, 2), "n": 2}, None), rtol=1) == ["x", "n"]
    assert differing(({"lr": 0.1}, None), ({"lr": 0.1 + 1e-12}, None), rtol=1e-6) is None
    assert differing((x, {"w": x}), (x, {"w": 2 * x})) is None
    assert differing((x, {"marks": x}), (2 * x, {"marks": 2 * x})) == [""]
    chained = [{"w": gradstore.Attachment({"k": each}, chained=True)} for each in (x, 2 * x)]
    assert differing((x, chained[0]), (x, chained[1])) == ["w:k"]


def rounded_then_wrong(step, value):
    value["a"] *= np.float32(1 + 1e-6 * (step >= 2))
    value["b"][0, :2] = value["b"][0, 1::-1] if step == 5 else value["b"][0, :2]  # which no statistic shows
    value["a"][7] += step == 8


def test_a_tolerance_accepts_rounding(store):
    write(store, "good", range(10))
    write(store, "bad", range(10), rounded_then_wrong)
    assert tl.diverge(store, "good", "bad").step == 2
    assert tl.diverge(store, "good", "bad", rtol=1e-7).step == 2
    for tolerance in ({"rtol": 1e-5}, {"atol": 1e-4}):
        found = tl.diverge(store, "good", "bad", **tolerance)
        assert (found.step, found.tensors) == (5, ["b"])
    assert tl.diverge(store, "good", "bad", atol=100) is None


@pytest.mark.parametrize(("codec", "step"), [("fingerprint", 8), ("topk:k=1", 8), ("cast:dtype=bfloat16", 5)])
def test_without_exact_payloads_a_tolerance_reports_what_is_proven_and_warns_of_the_rest(store, codec, step):
    write(store, "good", range(10))
    write(store, "bad", range(10), rounded_then_wrong, codec=codec)
    with pytest.warns(UserWarning, match="'a', have no exact payload"):
        assert tl.diverge(store, "good", "bad", rtol=1e-5).step == step


def test_non_finite_values_agree_only_with_equal_ones_whatever_the_tolerance(store):
    def agree(x, y):
        a, b = np.array([*x, 1.0]), np.array([*y, 1 + 1e-9])
        return tl.diverge(store, store.put(a), store.put(b), rtol=0.5, atol=1e30) is None

    assert agree([np.nan, np.inf], [np.nan, np.inf])
    assert not agree([np.inf], [-np.inf])
    assert not agree([np.inf, 1], [1, np.inf])
    assert not agree([np.nan], [np.inf])


@pytest.mark.parametrize(
    "wrong", [{"rtol": -1}, {"atol": float("nan")}, {"rtol": "0.1"}, {"other": "other.gs"}], ids=str
)
def test_a_wrong_option_is_named(store, wrong):
    cid = store.put(1)
    with pytest.raises(gradstore.InvalidInputError, match=r"tol must be|expected a store"):
        tl.diverge(store, cid, cid, **wrong)
