"""Guarantees that hold for every lossy codec."""

import os
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gradstore
from gradstore import Compressor, codecs
from gradstore.codecs import registry
from gradstore.codecs.lossy import pieces
from gradstore.codecs.lossy.payload import Payload, read_parts, write_parts
from gradstore.codecs.streams import Reader, Writer
from tests.codecs.lossy.cases import FLOATS, LOSSY, relative_error, through, wide
from tests.helpers import assert_same, cold, gradient, python, snapshot, trajectory, words

each_codec = pytest.mark.parametrize("codec", LOSSY)


def test_the_cases_cover_every_codec_and_print_as_they_parse():
    assert {codec.partition(":")[0] for codec in LOSSY} == {kind.id for kind in codecs.lossy.CODECS}
    assert [str(codecs.parse_codec(codec)) for codec in LOSSY] == LOSSY
    assert codecs.parse_codec(" topk : k = 3 ") == codecs.TopK(k=np.int64(3))
    assert codecs.Cast(dtype=torch.float16) == codecs.Cast(dtype=np.float16) == codecs.Cast(dtype=np.dtype("f2"))


@each_codec
def test_a_store_returns_dtype_and_shape_and_reports_the_measured_error(store, rng, codec):
    value = {str(dtype): gradient(rng, (24, 60), dtype).reshape(24, 3, 20) for dtype in FLOATS}
    value["strided"] = gradient(rng, (60, 48)).T[::2].astype(">f4")
    cid = store.put(value, codec=codec)
    with cold(store) as other:
        got, exact = other.get(cid), store.info(store.put(value))
    assert store.info(cid).digest == exact.digest
    for name, x in value.items():
        y, info = got[name], store.info(cid).tensors[name]
        assert (y.dtype, y.shape, y.flags.writeable) == (x.dtype.newbyteorder("="), x.shape, True)
        assert (info.codec, info.norm) == (codec, exact.tensors[name].norm)
        assert info.error == pytest.approx(relative_error(y, x), rel=1e-9)
        assert info.max_error == pytest.approx(abs(wide(y) - wide(x)).max())
        assert info.decoded_digest == store.info(store.put(y)).tensors[""].digest
    assert 0 < store.info(cid).tensors["float32"].error < np.inf
    assert store.verify(cid, deep=True).ok


@each_codec
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_odd_tensors_work_and_zeros_stay_zeros(store, rng, codec, dtype):
    info = ml_dtypes.finfo(dtype)
    value = {
        "zeros": np.zeros((20, 30), dtype),
        "zero": np.zeros((), dtype),
        "empty": np.zeros((0, 4), dtype),
        "scalar": np.array(-2.5, dtype),
        "one": np.full(1, 3, dtype),
        "constant": np.full((20, 30), 0.75, dtype),
        "vector": gradient(rng, (1, 300), dtype)[0],
        "huge": (rng.uniform(-1, 1, (20, 30)) * float(info.max)).astype(dtype),
        "tiny": (rng.integers(-9, 9, (20, 30)) * float(info.smallest_subnormal)).astype(dtype),
    }
    for feedback in (None, "ef21", "ef21"):
        got = store.get(store.put(value, ref="run", codec=codec, feedback=feedback))
        assert [(y.dtype, y.shape) for y in got.values()] == [(x.dtype, x.shape) for x in value.values()]
        assert all(np.isfinite(y).all() for y in got.values())
        assert not got["zeros"].any()
        assert not got["zero"]
        assert not any(np.isnan(tensor.error) for tensor in store.info("run").tensors.values())


@each_codec
def test_tensors_that_are_not_dense_real_floats_stay_exact(store, rng, codec):
    value = {
        "counts": rng.integers(-9, 9, (30, 30)),
        "mask": rng.random(500) < 0.5,
        "complex": gradient(rng) * np.complex64(1j),
        "float8": gradient(rng).astype(ml_dtypes.float8_e5m2),
        "rate": 0.1,
    }
    assert_same(store.get(store.put(value, codec=codec)), value)
    assert_same(through(codec, value), value)
    sparse = torch.rand(9, 9).round().mul(torch.rand(9, 9)).to_sparse()
    assert_same(store.get(store.put(sparse, codec=codec)), sparse.to_dense().numpy())


@each_codec
@pytest.mark.parametrize("feedback", [None, "ef21", "residual"])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_nans_and_infinities_come_back_at_their_indices_and_reach_no_other_step(store, rng, codec, feedback, dtype):
    steps = trajectory(rng, 4, (30, 40), dtype)
    steps[1].ravel()[[0, 7, 500, 1199]] = [np.nan, np.inf, -np.inf, np.nan]
    words(steps[1])[0, 0] |= 5  # a NaN's payload
    steps[2][...] = np.nan
    compressor = Compressor(codec, feedback)
    for x in steps:
        y = store.get(store.put(x, ref="run", codec=compressor))
        assert np.array_equal(np.isfinite(y), np.isfinite(x))
        assert_same(y[~np.isfinite(x)], x[~np.isfinite(x)])
    assert store.info("run@1").tensors[""].nonfinite == 4
    assert np.isfinite(store.info("run@1").tensors[""].error)


@pytest.mark.parametrize(
    "codec", [codec for codec in LOSSY if not codec.startswith(("ran", "sketch", "tern", "adapt"))]
)
def test_a_nan_does_not_spoil_the_other_values(rng, codec):
    x = (100 + np.outer(rng.random(40), rng.random(64))).astype("f4")
    clean, is_finite = relative_error(through(codec, x), x), np.arange(x.size).reshape(x.shape) != 77
    y = through(codec, np.where(is_finite, x, np.float32(np.nan)))
    slack = 0.003 if codec.startswith("powersgd") else 0  # the hole counts as a zero in the matrix
    assert relative_error(y[is_finite], x[is_finite]) < 1.2 * clean + slack + 1e-9


@each_codec
def test_the_cid_repeats_whatever_the_threads_the_cache_or_denormal_flushing(tmp_path, rng, codec):
    steps = [{"w": w, "tiny": w * np.float32(1e-40), "f8": wide(w) * 1e-310} for w in trajectory(rng, 3, (64, 160))]
    outcomes = []
    for name, options, flush in (("a", {}, False), ("b", {"threads": 1, "cache_bytes": 0}, True)):
        try:
            torch.set_flush_denormal(flush)
            with gradstore.open(tmp_path / name, **options) as store:
                cids = [store.put(step, ref="run", codec=codec, feedback="ef21") for step in steps]
                outcomes.append((cids, store.get("run")))
            assert (np.float32(1e-40) * np.float32(2) == 0) == flush
        finally:
            torch.set_flush_denormal(False)
    assert outcomes[0][0] == outcomes[1][0]
    assert_same(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("codec", ["quantize:bits=4,block=100", "sign", "topk:ratio=0.01"])
def test_threads_that_share_a_tensor_give_what_one_pass_gives(tmp_path, rng, codec, monkeypatch):
    value = {str(dtype): gradient(rng, (301, 399), dtype) for dtype in FLOATS[:-1]}
    value["denormal"] = gradient(rng, (301, 399)) * np.float32(1e-40)
    for each in value.values():
        each[300, 7] = np.inf
    outcomes = []
    for threads, piece in ((1, pieces.PIECE_VALUES), (1, 40_001), (3, 40_001)):
        monkeypatch.setattr(pieces, "PIECE_VALUES", piece)
        with gradstore.open(tmp_path / str(len(outcomes)), threads=threads) as store:
            cid = store.put(value, codec=codec, feedback="ef21")
            outcomes.append((cid, store.get(cid), [each.error for each in store.info(cid).tensors.values()]))
    assert outcomes[1][0] == outcomes[2][0]
    assert_same(outcomes[2][1], outcomes[0][1])
    assert outcomes[2][2] == pytest.approx(outcomes[0][2])


@pytest.mark.parametrize("codec", ["qsgd:levels=4", "ternary", "natural", "randomk:ratio=0.5", "sketch:ratio=0.5"])
def test_the_default_seed_differs_by_step_and_tensor_and_a_given_one_does_not(store, rng, codec):
    value = dict.fromkeys("ab", gradient(rng))
    for seed, distinct in (("", 4), (f"{',' if ':' in codec else ':'}seed=3", 1)):
        got = [store.get(store.put(value, ref=f"run{distinct}", codec=codec + seed)) for _ in range(2)]
        assert len({each.tobytes() for step in got for each in step.values()}) == distinct


def test_a_tensor_that_did_not_change_costs_no_payload_unless_its_codec_changed(store, rng):
    x = gradient(rng)
    store.put({"x": x, "other": gradient(rng)}, ref="run", codec="quantize")
    before = store.stats().tensors["x"].stored_bytes
    store.put({"x": x, "other": gradient(rng)}, ref="run", codec="quantize")
    assert store.stats().tensors["x"].stored_bytes == before
    assert_same(store.get(store.put({"x": x}, ref="run", codec="sign"))["x"], through("sign", x))
    assert_same(store.get(store.put({"x": x}, ref="run"))["x"], x)


def test_a_payload_larger_than_a_block_is_cut_into_several(store, rng):
    x = gradient(rng, (1200, 1200))
    assert_same(store.get(store.put(x, codec="cast")), x.astype(ml_dtypes.bfloat16).astype("f4"))
    assert max(map(len, snapshot(store).values())) == 2**20


BAD = {
    "quantize:bits=3": "bits must be 8, 4, 2 or 1, not 3",
    "quantize:bits=8.0": "bits must be 8, 4, 2 or 1, not 8.0",
    "quantize:bit=8": "quantize takes bits=, block=",
    "quantize:bits=8,bits=4": "each once",
    "quantize:8": "quantize takes bits=",
    "qsgd:levels=0": "levels must be an integer from 1",
    "cast:dtype=int8": "dtype must be float16",
    "codebook:bins=1": "bins must be an integer from 2",
    "topk": "either ratio= or k=",
    "topk:k=1,ratio=0.1": "either ratio= or k=",
    "topk:ratio=0": "above 0, and at most 1",
    "topk:ratio=1.5": "at most 1",
    "topk:ratio=nan": "finite number",
    "topk:ratio=1%": "not '1%'",
    "topk:k=2.5": "k must be an integer",
    "threshold": "needs the option value=",
    "threshold:value=-1": "from 0 up",
    "randomk:seed=-1": "seed must be",
    "powersgd:rank=0": "rank must be",
    "sketch:ratio=2": "at most 1",
    "bounded": "either abs= or rel=",
    "bounded:abs=inf": "finite number",
    "bounded:abs=0": "above 0",
    "adaptive:error=-0.1": "from 0 up",
    "sign:seed=1": "takes no options",
    "quantise": "did you mean 'quantize'",
}


@pytest.mark.parametrize(("codec", "message"), BAD.items())
def test_a_parameter_out_of_range_is_named(store, codec, message):
    with pytest.raises(gradstore.InvalidInputError, match=message):
        store.put(np.ones(3), codec=codec)
    assert not store.heads


INTEGER_KINDS = st.sampled_from(["bool", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4", "f4", "f8"])


@given(
    arrays.arrays(INTEGER_KINDS, arrays.array_shapes(min_dims=0, min_side=0, max_side=30)),
    st.sampled_from([None, 2, 3, 16, 300]),
    st.booleans(),
)
def test_any_part_comes_back_bit_for_bit(array, modulus, rising):
    if modulus and array.dtype.kind in "iu" and modulus <= np.iinfo(array.dtype).max:
        array = np.asarray(array % modulus)
    if rising and array.dtype == np.int64:
        array = np.unique(array)
    write_parts(body := Writer(), {"part": array}, 10**6)
    got = read_parts(Reader(memoryview(body.finish())), 10**6)
    assert_same(got, {"part": array.astype(array.dtype.newbyteorder("="))})


@pytest.mark.parametrize("codec", LOSSY[:-1])
def test_a_payload_cut_or_flipped_at_any_byte_decodes_or_is_corrupt(rng, codec):
    compressor, steps = Compressor(codec, "ef21"), trajectory(rng, 2, (12, 20))
    steps[1][3, 3] = np.nan
    base = words(compressor.decompress(compressor.compress(steps[0]))).ravel()
    tensor = compressor.compress(steps[1])[""]
    [data], refused = tensor._chunks, 0
    flips = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at in range(len(data)) for bit in (1, 0x80))
    for damaged in (*(data[:at] for at in range(len(data))), *flips):
        try:
            payload = Payload.from_bytes(registry.stored_codec(tensor.codec), tensor._spec, damaged)
            assert payload.decode(base).shape == base.shape
        except gradstore.CorruptError:
            refused += 1
    assert refused > len(data)


@pytest.fixture
def own_codec(monkeypatch):
    monkeypatch.setattr(registry, "_KINDS", dict(registry._KINDS))

    @codecs.register
    @dataclass(frozen=True)
    class Thinned(codecs.LossyCodec):
        every: int = 2
        id = "example.thinned"

        def compress(self, values, hints):
            return {"kept": values.ravel()[:: self.every], "every": self.every}

        @staticmethod
        def decompress(parts, shape):
            return np.repeat(parts["kept"], parts["every"])[: np.prod(shape)]

    return Thinned


def test_a_registered_codec_gets_options_feedback_and_nans_and_is_named_where_it_is_missing(store, own_codec):
    x = np.float32([1, 2, 3, 4, np.nan, 6])
    assert_same(store.get(store.put(x, ref="run", codec="example.thinned:every=3")), x[[0, 0, 0, 3, 4, 3]])
    assert store.info(store.put(x, ref="run", codec=own_codec(), feedback="ef21")).tensors[""].delta
    elsewhere = """
import sys, gradstore
with gradstore.open(sys.argv[1], "r") as store:
    print(store.info("run").tensors[""].codec, store.verify().ok)
    try:
        store.get("run")
    except gradstore.FormatVersionError as error:
        print(error)
"""
    assert python(elsewhere, store.path).startswith("example.thinned:every=2 True\nthe codec 'example.thinned' is not")


def test_a_users_flag_is_parsed_as_a_flag_and_its_documented_hooks_are_called(store, own_codec):
    seen = []

    @codecs.register
    @dataclass(frozen=True)
    class Moves(codecs.LossyCodec):
        exact: bool = False
        id = "example.moves"
        contractive = predicts = True
        warm_parts = ("moves",)

        def compress(self, values, hints):
            seen.append((list(hints.earlier), hints.base is not None, hints.feedback))
            return {"moves": values} if hints.base is None else {"moves": values - hints.base, "base": hints.base}

        @staticmethod
        def decompress(parts, shape):
            return parts["moves"] + parts.get("base", 0)

        @staticmethod
        def derived(parts, shape):
            return {"check": parts["moves"].max()}

    assert [codecs.parse_codec(str(Moves(flag))) for flag in (False, True)] == [Moves(False), Moves(True)]
    x = np.arange(4096, 8192, dtype="f4")
    for step in (x, x + 1):
        assert_same(store.get(store.put(step, ref="run", codec=Moves(), feedback="ef21")), step)
    assert seen == [([], False, True), (["moves"], True, True)]
    assert Compressor(Moves()).compress(x).check == 8191


def test_a_codec_that_has_changed_since_it_wrote_gives_an_error_and_no_wrong_data(store, own_codec):
    cid = store.put(np.arange(6.0), codec=own_codec())
    own_codec.decompress = staticmethod(lambda parts, shape: np.zeros(shape))
    with pytest.raises(gradstore.CorruptError, match="decodes it to different values"):
        store.get(cid)


def test_an_array_that_a_users_codec_keeps_is_left_as_it_is(store, own_codec):
    kept = np.full(4, 0.5)
    own_codec.decompress = staticmethod(lambda parts, shape: kept)
    got = [store.get(store.put(np.ones(4), ref="run", codec=own_codec(), feedback="ef21")) for _ in range(2)]
    assert (kept[0], got[0][0], got[1][0]) == (0.5, 0.5, 1)


def test_powersgds_cid_does_not_depend_on_blas_threads():
    code = """
import hashlib, numpy, gradstore
x = numpy.random.default_rng(0).normal(size=(700, 1500))
print(hashlib.sha256(gradstore.Compressor("powersgd:rank=16").compress(x).to_bytes()).hexdigest())
"""
    assert len({python(code, env=os.environ | {"OPENBLAS_NUM_THREADS": count}) for count in "12"}) == 1


def test_a_faulty_codec_is_refused_by_name(store, own_codec):
    class Other(own_codec):
        pass

    with pytest.raises(gradstore.InvalidInputError, match="Other is not registered"):
        store.put(np.ones(4), codec=Other())
    for name, message in ((None, "an id of its own"), ("topk", "taken by TopK"), (own_codec.id, "taken by Thinned")):
        Other.id = name
        with pytest.raises(gradstore.InvalidInputError, match=message):
            codecs.register(Other)
    own_codec.decompress = staticmethod(lambda parts, shape: np.zeros(3))
    with pytest.raises(gradstore.InvalidInputError, match=r"example\.thinned failed on 'w'"):
        store.put({"w": np.ones(4)}, codec=own_codec())
    assert not store.heads
