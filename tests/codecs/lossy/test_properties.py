"""Each codec has the property that its paper proves."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from gradstore import Compressor
from tests.codecs.lossy.cases import FLOATS, relative_error, squared, through, wide
from tests.helpers import assert_same, gradient, trajectory


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_cast_rounds_as_pytorch_does(rng, name):
    x = gradient(rng) * np.float32(10) ** rng.integers(-8, 3, (96, 1)).astype("f4")
    x[0, :4] = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -0.0]  # ties
    assert_same(through(f"cast:dtype={name}", x), torch.from_numpy(x).to(getattr(torch, name)).float().numpy())


@pytest.mark.parametrize(("name", "most"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_cast_to_float8_scales_the_largest_magnitude_to_the_types(rng, name, most):
    x = gradient(rng) * np.float32(1e-9)
    scale = float(abs(x).max()) / most
    expected = ((wide(x) / scale).astype(getattr(ml_dtypes, name)).astype("f8") * scale).astype("f4")
    assert_same(through(f"cast:dtype={name}", x), expected)


def test_cast_keeps_what_float16_would_turn_into_infinity():
    x = np.float32([65519, 65520, -1e30, 1 / 3])
    assert_same(through("cast:dtype=float16", x), np.float32([65504, 65520, -1e30, np.float16(1 / 3)]))


@pytest.mark.parametrize("bits", [8, 4, 2, 1])
@pytest.mark.parametrize("kind", ["centred", "positive", "far from zero", "denormal"])
def test_quantize_is_off_by_at_most_half_a_step(rng, bits, kind):
    x = gradient(rng, (50, 101)).ravel()
    x = {"centred": x, "positive": abs(x), "far from zero": -7 - abs(x), "denormal": x * np.float32(1e-41)}[kind]
    compressed = Compressor(f"quantize:bits={bits}").compress(x)
    blocks = np.split(wide(x), range(256, len(x), 256))
    steps = np.repeat([np.ptp(block) / (2**bits - 1) for block in blocks], 256)[: len(x)]
    y = Compressor().decompress(compressed)
    assert (abs(wide(y) - x) <= steps / 2 * (1 + 1e-6) + abs(np.spacing(y))).all()
    assert compressed.codes.max() < 2**bits
    scale, zero = (np.repeat(wide(each), 256)[: len(x)] for each in (compressed.scale, compressed.zero_point))
    assert_same(y, (zero + scale * compressed.codes).astype("f4"))


def draws(codec, x, count=400):
    """The same input at step after step, as rows. The default seed must differ each time."""
    compressor = Compressor(codec)
    return np.array([wide(compressor.decompress(compressor.compress(x))) for _ in range(count)])


@pytest.mark.parametrize("codec", ["qsgd:levels=4", "ternary", "natural", "randomk:ratio=0.25"])
def test_a_random_codec_is_unbiased(rng, codec):
    x = (rng.uniform(0.3, 2, 200) * rng.choice([-1, 1], 200)).astype("f4")
    samples = draws(codec, x)
    scores = (samples.mean(axis=0) - x) / np.maximum(samples.std(axis=0), 0.1) * len(samples) ** 0.5
    assert abs(scores).max() < 4.5
    assert abs((scores * np.sign(x)).mean()) < 4 / len(x) ** 0.5  # nor does it lean towards zero or away
    assert samples.std(axis=0).mean() > 0.1


@pytest.mark.parametrize("levels", [1, 4, 64, 1000])
def test_qsgd_keeps_its_variance_bound_and_its_levels(rng, levels):
    x = rng.normal(size=400).astype("f4")
    samples = draws(f"qsgd:levels={levels}", x, 100)
    assert np.square(samples - x).sum(axis=1).mean() <= min(400 / levels**2, 20 / levels) * squared(x)
    multiples = samples * levels / squared(x) ** 0.5
    assert np.allclose(multiples, multiples.round(), atol=1e-4)


def test_ternary_gives_zero_or_the_largest_magnitude(rng):
    y = through("ternary", x := gradient(rng))
    assert set(np.unique(y)) == {-abs(x).max(), 0, abs(x).max()}
    assert (y * x >= 0).all()


def test_natural_gives_neighbouring_powers_of_two_and_a_second_moment_within_nine_eighths(rng):
    worst = np.float32(4 / 3) * np.float32(2) ** rng.integers(-140, 100, 1000).astype("f4")
    ratios = draws("natural", worst, 50) / worst
    assert 1.11 < np.square(ratios).mean() < 9 / 8 + 0.01
    x = rng.normal(size=5000).astype("f4")
    y = through("natural", x)
    assert (abs(np.frexp(y)[0]) == 0.5).all()
    assert ((y / x > 0.5) & (y / x < 2)).all()
    assert squared(draws("natural", x, 20)) / 20 <= 9 / 8 * squared(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sign_has_the_error_of_scaled_signs(rng, dtype):
    x = gradient(rng, dtype=dtype) * (rng.random((96, 160)) < 0.8)
    assert squared(through("sign", x) - x) == pytest.approx(squared(x) - abs(wide(x)).sum() ** 2 / x.size, rel=1e-6)


@pytest.mark.parametrize("bins", [2, 3, 16, 300])
@pytest.mark.parametrize("kind", ["gradient", "uniform", "bimodal", "outlier"])
def test_a_codebook_is_no_worse_than_equal_width_bins(rng, bins, kind):
    noise = rng.normal(size=5000)
    x = {
        "gradient": gradient(rng).ravel(),
        "uniform": rng.random(5000) + 100,
        "bimodal": noise + 6 * rng.integers(2, size=5000),
        "outlier": np.append(noise, 1e4),
    }[kind].astype("f4")
    compressed = Compressor(f"codebook:bins={bins}").compress(x)
    low, width = wide(x).min(), np.ptp(wide(x)) / bins
    equal = low + width * (np.minimum((x - low) // width, bins - 1) + 0.5)
    y = Compressor().decompress(compressed)
    assert squared(wide(y) - x) <= squared(equal - x)
    assert len(compressed.centres) <= bins
    assert_same(y, compressed.centres[compressed.codes])


def test_a_codebook_finds_two_modes_and_codes_them_by_frequency(rng):
    x = (0.01 * rng.normal(size=100_000) + np.where(rng.random(100_000) < 0.02, 5, -1)).astype("f4")
    compressed = Compressor("codebook:bins=2").compress(x)
    assert compressed.centres == pytest.approx([-1, 5], abs=1e-3)
    assert compressed.nbytes * 8 < 0.17 * x.size  # the entropy is 0.14


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("option", "k"), [("k=1", 1), ("k=77", 77), ("ratio=0.07", 1400), ("ratio=1", 20_000)])
def test_topk_keeps_exactly_k_and_breaks_ties_by_index(rng, dtype, option, k):
    x = (rng.integers(1, 40, (100, 200)) * rng.choice([-1, 1], (100, 200))).astype(dtype)
    x.ravel()[:: 61 * 3] *= 2  # misleads a sample with a stride
    chosen = np.sort(np.argsort(-abs(wide(x)).ravel(), kind="stable")[:k])
    compressed, expected = Compressor(f"topk:{option}").compress(x), np.zeros_like(x)
    expected.ravel()[chosen] = x.ravel()[chosen]
    assert np.array_equal(compressed.indices, chosen)
    assert np.array_equal(compressed.values, wide(x).ravel()[chosen])
    assert_same(y := Compressor().decompress(compressed), expected)
    assert squared(wide(y) - wide(x)) <= (1 - k / x.size) * squared(x)


def test_threshold_keeps_what_is_at_or_above_its_value():
    x = np.float32([0.7, -0.7, 0.69999, -3, 0, 0.1])
    assert_same(through("threshold:value=0.7", x), np.float32([0.7, -0.7, 0, -3, 0, 0]))
    assert not through("threshold:value=1e300", x).any()


def test_randomk_rescales_a_share_and_stores_no_indices(rng):
    x = rng.normal(size=100_000).astype("f4")
    compressed = Compressor("randomk:ratio=0.125").compress(x)
    y = Compressor().decompress(compressed)
    assert np.array_equal(np.flatnonzero(y), compressed.indices)
    assert_same(y[compressed.indices], 8 * x[compressed.indices])
    assert len(compressed.indices) == 12_500
    assert compressed.nbytes < 12_500 * 3.5


@pytest.mark.parametrize(("dtype", "rounding"), [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("rank", [1, 3, 4])
def test_powersgd_is_exact_up_to_its_rank_whatever_came_before(store, rng, dtype, rounding, rank):
    store.put(np.zeros((60, 5, 16), dtype), ref="run", codec="powersgd:rank=4")
    for _ in range(3):
        x = (rng.normal(size=(60, rank)) @ rng.normal(size=(rank, 80))).reshape(60, 5, 16).astype(dtype)
        assert relative_error(store.get(store.put(x, ref="run", codec="powersgd:rank=4")), x) < rounding


def truncated_error(x, rank):
    return (np.square(np.linalg.svd(wide(x), compute_uv=False)[rank:]).sum() / squared(x)) ** 0.5


def with_spectrum(rng, values):
    u, v = (np.linalg.qr(rng.normal(size=(size, len(values)))).Q for size in (150, 200))
    return (u * values @ v.T).astype("f4")


@pytest.mark.parametrize("rank", [1, 4, 16])
@pytest.mark.parametrize("decay", [0, 0.5, 1, 3])
def test_powersgd_without_a_parent_is_within_a_tenth_of_the_svd(rng, rank, decay):
    x = with_spectrum(rng, np.arange(1.0, 151) ** -decay)
    assert relative_error(through(f"powersgd:rank={rank}", x), x) < 1.1 * truncated_error(x, rank)


def test_powersgd_starts_from_its_parents_factors_also_after_a_restart(store, rng):
    x = with_spectrum(rng, np.append([1.0] * 2, [0.8] * 148))
    for _ in range(25):
        with type(store)(store.path) as reopened:
            reopened.put(x, ref="run", codec="powersgd:rank=2")
    excess = [version.tensors[""].error / truncated_error(x, 2) - 1 for version in store.log("run")]
    assert excess[0] < 1e-6 < 1e-4 < excess[-1]


def resnet18():
    """The shapes of the parameters of ResNet-18 for CIFAR-10."""
    shapes, width = [(64, 3, 3, 3), (64,), (64,)], 64
    for planes, _ in itertools.product([64, 128, 256, 512], range(2)):
        kernels = [(planes, width, 3, 3), (planes, planes, 3, 3)] + [(planes, width, 1, 1)] * (planes != width)
        shapes, width = shapes + [shape for kernel in kernels for shape in (kernel, (planes,), (planes,))], planes
    return [*shapes, (10, 512), (10,)]


@pytest.mark.parametrize(("rank", "ratio"), [(1, 243), (2, 136), (4, 72)])
def test_powersgd_sends_as_few_numbers_for_resnet18_as_its_paper_says(rng, rank, ratio):
    gradients = [rng.random(shape, np.float32) for shape in resnet18()]
    assert sum(each.size for each in gradients) == 11_173_962
    tensors = Compressor(f"powersgd:rank={rank}").compress(gradients).tensors.values()
    assert round(11_173_962 / sum(part.size for tensor in tensors for part in tensor.parts.values())) == ratio


def test_a_sketch_is_linear_and_has_its_share_of_cells(rng):
    x, y = rng.integers(-999, 999, (2, 10_000)).astype("f4")
    compressor = Compressor("sketch:ratio=0.1,seed=7")
    a, b, both = (compressor.compress(each).table for each in (x, y, 2 * x - y))
    assert np.array_equal(both, 2 * a - b)
    assert a.shape == (5, 200)
    assert np.count_nonzero(a) > 990


@pytest.mark.parametrize("rows", [4, 5, 7])
def test_a_sketch_recovers_heavy_hitters(rng, rows):
    x, heavy = rng.normal(size=50_000).astype("f4"), rng.choice(50_000, 10, replace=False)
    x[heavy] = rng.uniform(500, 900, 10) * rng.choice([-1, 1], 10)
    y = through(f"sketch:ratio=0.2,rows={rows}", x)
    assert set(np.argsort(-abs(y))[:10]) == set(heavy)
    assert y[heavy] == pytest.approx(x[heavy], rel=0.03)


@pytest.mark.parametrize("feedback", [None, "ef21"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("kind", "bound"), [("abs", 1e-4), ("abs", 3e-3), ("rel", 1e-3), ("rel", 0.02)])
def test_bounded_holds_for_every_value_at_every_step(store, rng, feedback, dtype, kind, bound):
    steps = trajectory(rng, 20, (48, 100), dtype, rate=1e-3)
    info = ml_dtypes.finfo(dtype)
    for step in steps[::3]:
        step[0, :6] = [info.max, -info.max, info.smallest_subnormal, info.tiny, 0, -0.0]
    for step in steps:
        store.put(step, ref="run", codec=f"bounded:{kind}={bound}", feedback=feedback)
    for (_, y), x in zip(store.replay("run"), steps, strict=True):
        assert (abs(wide(y) - wide(x)) <= (bound if kind == "abs" else bound * abs(wide(x)))).all()


@pytest.mark.parametrize("codec", ["bounded:abs=1e-4", "bounded:rel=1e-3"])
def test_bounded_predicts_from_the_parent_where_that_pays(store, rng, codec):
    for weights in trajectory(rng, 2):
        store.put({"weights": weights, "gradient": gradient(rng)}, ref="run", codec=codec)
    first, second = store.info("run~1").tensors, store.info("run").tensors
    assert (second["weights"].delta, second["gradient"].delta) == (True, False)
    assert second["weights"].stored_bytes < 0.45 * first["weights"].stored_bytes


@pytest.mark.parametrize("target", [0.5, 0.05, 1e-4])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1e-40), ("f4", 1e-20), ("f4", 1), ("f4", 1e36), ("f8", 1e-315), ("f8", 1e300), ("f2", 1e-4), ("f2", 100)],
)
def test_adaptive_meets_its_target_at_any_scale(store, rng, target, dtype, scale):
    x = (gradient(rng, (40, 60), np.float64) * scale).astype(dtype)
    cid = store.put(x, codec=f"adaptive:error={target}")
    assert relative_error(store.get(cid), x) <= target
    assert store.info(cid).tensors[""].stored_bytes <= store.info(store.put(x)).tensors[""].stored_bytes


def test_adaptive_picks_what_suits_each_tensor_or_else_lossless(store, rng):
    value = {
        "powersgd": np.outer(rng.normal(size=100), rng.normal(size=120)).astype("f4"),
        "topk": (rng.normal(size=(100, 120)) * np.where(rng.random((100, 120)) < 0.001, 1e5, 1)).astype("f4"),
        "sign": rng.choice(np.float32([-3, 3]), (100, 120)),
        "bounded": rng.normal(size=(100, 120)).astype("f4"),
    }
    tensors = store.info(store.put(value, codec="adaptive:error=0.01")).tensors
    assert [tensor.stored_as for tensor in tensors.values()][::3] == ["powersgd", "bounded"]
    for name in value:
        rival = {"powersgd": "powersgd:rank=1,seed=0", "topk": "topk:k=30", "sign": "sign", "bounded": "quantize"}[name]
        assert tensors[name].stored_bytes <= store.info(store.put(value[name], codec=rival)).tensors[""].stored_bytes
    cid = store.put(value["bounded"], codec="adaptive:error=1e-12")
    assert store.info(cid).tensors[""].stored_as == "lossless"
    assert_same(store.get(cid), value["bounded"])
