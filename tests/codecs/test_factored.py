"""`lossless:level=max`."""

import ml_dtypes
import numpy as np
import pytest
import torch

import gradstore
from gradstore.codecs import Lossless
from gradstore.codecs.lossless.factors import Factor, Factors, levels_of
from gradstore.values.dtypes import Spec, from_numpy
from tests.helpers import (
    TUNED,
    assert_same,
    block_key,
    cold,
    entry_of,
    factored_showcase,
    flip,
    gradient,
    low_rank,
    random_bits,
    showcase,
    words,
)

MAX = "lossless:level=max"


def sizes(store, steps):
    """For each tensor, the last step's size at level=max and at the default level. Also checks the round trip."""
    found = []
    for codec in (MAX, "lossless"):
        for step in steps:
            store.put(step, ref=codec.replace(":", "-"), codec=codec)
        with cold(store) as other:
            assert_same(other.get(codec.replace(":", "-")), steps[-1])
        found.append(store.info(codec.replace(":", "-")).tensors)
    return {name: (found[0][name].stored_bytes, found[1][name].stored_bytes) for name in found[0]}


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_any_tensor_is_exact_and_no_larger_than_at_the_default_level(store, rng, dtype):
    limits = ml_dtypes.finfo(dtype)
    steps = [
        plain | factored for plain, factored in zip(showcase(rng, dtype), factored_showcase(rng, dtype), strict=True)
    ]
    lonely, outlier = np.zeros((64, 80), dtype), low_rank(rng, dtype=dtype)
    lonely[3, 4], outlier[5, 6] = 1, limits.max
    steps[-1] |= {
        "lonely": lonely,
        "outlier": outlier,
        "all NaN": np.full((64, 80), np.nan, dtype),
        "negative zeros": -np.zeros((64, 80), dtype),
        "constant": np.full((64, 80), 0.3, dtype),
        "diagonal": np.eye(70, dtype=dtype),
        "copies": np.tile(gradient(rng, (1, 80), dtype), (64, 1)),
        "integers": (rng.integers(9, size=(64, 3)) @ rng.integers(9, size=(3, 80))).astype(dtype),
        "huge": (np.outer(rng.random(64), rng.random(80)) * float(limits.max)).astype(dtype),
        "denormal": (np.outer(rng.random(64), rng.random(80)) * float(limits.tiny)).astype(dtype),
        "any exponent": np.outer(*[2.0 ** rng.uniform(limits.minexp / 2, limits.maxexp / 2 - 1, 70)] * 2).astype(dtype),
        "thin": low_rank(rng, (8, 600), dtype),
        "random": random_bits(rng, (64, 80), dtype),
    }
    assert [name for name, (ours, default) in sizes(store, steps).items() if ours > default] == []
    assert store.verify(deep=True).ok


def test_nearly_low_rank_tensors_shrink_and_noise_gets_no_factors(store, rng):
    embedding = np.zeros((9000, 96), "f4")
    embedding[rng.choice(9000, 300, replace=False)] = low_rank(rng, (300, 96))
    value = {
        "linear": low_rank(rng, (300, 200), ml_dtypes.bfloat16),
        "wide": low_rank(rng, (40, 9000), ml_dtypes.bfloat16),
        "tall": low_rank(rng, (9000, 80), ml_dtypes.bfloat16),
        "convolution": low_rank(rng, (64, 288), np.float16).reshape(64, 32, 3, 3),
        "autocast": low_rank(rng, (200, 200), ml_dtypes.bfloat16).astype("f4"),
        "clipped": low_rank(rng, (200, 200), ml_dtypes.bfloat16).astype("f4") * np.float32(0.37),
        "few outputs": low_rank(rng, (32, 3136), ml_dtypes.bfloat16, rank=2).reshape(32, 64, 7, 7),
        "batch of 192": (rng.normal(size=(1024, 192)) @ rng.normal(size=(192, 1024))).astype(ml_dtypes.bfloat16),
        "embedding": embedding,
        "noise": gradient(rng, (200, 300)),
    }
    shares = {name: ours / default for name, (ours, default) in sizes(store, [value]).items()}
    assert shares.pop("noise") == 1
    assert shares.pop("embedding") < 0.85
    assert shares.pop("convolution") < 0.72
    assert max(shares.values()) < 0.62
    assert [tensor.codec for tensor in store.info("lossless-level=max").tensors.values()] == [MAX] * 9 + ["lossless"]
    strided = store.put(value["linear"].T, codec=MAX)
    assert_same(store.get(strided), value["linear"].T.copy())
    assert gradstore.Compressor(MAX).compress(value["linear"]).nbytes < 0.45 * value["linear"].nbytes


@pytest.mark.parametrize(("batch", "share"), [(1, 0.12), (32, 0.3), (160, 0.7)])
def test_a_batch_smaller_than_its_layer_leaves_little_but_rounding(store, batch, share):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 800), torch.nn.Tanh(), torch.nn.Linear(800, 300))
    model(torch.randn(batch, 600)).square().mean().backward()
    [(ours, default)] = sizes(store, [model[0].weight.grad.numpy()]).values()
    assert ours < share * default


def test_factors_add_to_the_prediction_from_ancestors(store, rng):
    steps = [step["moving"] for step in factored_showcase(rng, np.dtype("f4"), (300, 1000))]
    [(ours, default)] = sizes(store, steps).values()
    assert ours < 0.9 * default
    assert store.info("lossless-level=max").tensors[""].delta
    assert_same([value for _, value in store.replay("lossless-level=max")], steps)


def test_factors_are_stored_once_for_all_chunks_and_their_damage_is_found(store, rng):
    cid = store.put({"w": low_rank(rng, (1024, 1024), rank=60, noise=1e-3)}, codec=MAX)
    *own, shared = entry_of(store, cid, "w").read_chunks(store._database)
    assert len(own) == 4
    flip(store, block_key(shared.block))
    with pytest.raises(gradstore.CorruptError, match="cannot read 'w'"):
        store.get(cid)
    assert [problem.tensor for problem in store.verify().problems] == ["w"]


def test_the_cid_depends_on_neither_threads_nor_cache(tmp_path, rng):
    steps, cids = factored_showcase(rng, np.dtype("f4"), (128, 200)), []
    for options in ({}, {"threads": 1, "cache_bytes": 0}, {"threads": 5}):
        with gradstore.open(tmp_path / str(len(cids)), **options) as store:
            cids.append([store.put(step, ref="run", codec=MAX) for step in steps])
    assert cids[0] == cids[1] == cids[2]


@pytest.mark.parametrize(
    ("u_most", "v_most", "rank", "kind"),
    [
        (2**15 - 1, 2**11 - 1, 1, np.int32),
        (2**15, 3, 1, np.float32),
        (3, 2**11, 1, np.float32),
        (2**11, 2**10, 63, np.int32),
        (2**11, 2**10, 64, np.float64),
        (2, 2**16, 41, np.float32),
        (2**16, 2**16, 41, np.float64),
    ],
)
def test_the_product_is_exact_on_both_sides_of_each_types_limit(rng, u_most, v_most, rank, kind):
    u, v = (rng.integers(-most, most, (rank, 70), np.int32) for most in (u_most, v_most))
    u[:, 0], v[:, 0], v[:, 1] = u_most, v_most, -v_most
    weights, ones = np.full(rank, 4), levels_of(np.ones(70))
    data = Factors(weights, Factor(ones, u), Factor(ones, v)).to_bytes()
    term = Factors.from_bytes(memoryview(data), (70, 70)).term(np.arange(45), slice(0, 50))
    assert np.array_equal(term.sums[:, :50].astype(np.int64), (u.T[:45].astype(np.int64) << weights) @ v[:, :50])
    assert term.sums.dtype == kind


def test_factors_whose_product_could_round_are_refused():
    side = Factor(levels_of(np.ones(8)), np.full((2, 8), 2**26, np.int32))
    with pytest.raises(gradstore.CorruptError, match="too large to be exact"):
        Factors.from_bytes(memoryview(Factors(np.zeros(2, np.int64), side, side).to_bytes()), (8, 8))


def test_factors_and_their_tile_cut_or_flipped_at_any_byte_decode_or_are_corrupt(rng):
    x = low_rank(rng, (40, 60), ml_dtypes.bfloat16, rank=2)
    x[5], spec, refused = 0, Spec(from_numpy(x.dtype), x.shape), 0
    chunks = Lossless(level="max").encode_array(words(x).ravel(), spec)
    assert len(chunks) == 2
    for which, data in enumerate(chunks):
        flips = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at in range(len(data)) for bit in (1, 0x80))
        for damaged in (*(data[:at] for at in range(0, len(data), 1 if which else 7)), *flips):
            try:
                pair = (chunks[0], damaged) if which else (damaged, chunks[1])
                assert Lossless().decode_array(list(map(memoryview, pair)), spec).shape == x.shape
            except gradstore.CorruptError:
                refused += 1
    assert refused > len(chunks[1])
    with pytest.raises(gradstore.CorruptError, match="factors that its payload entry lacks"):
        Lossless().decode_array([memoryview(chunks[0])], spec)


def test_an_unknown_level_is_named(store):
    with pytest.raises(gradstore.InvalidInputError, match="level must be default or max, not 9"):
        store.put(np.ones(3), codec="lossless:level=9")
