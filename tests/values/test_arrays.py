"""NumPy and JAX arrays come back right, whatever their layout."""

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gradstore
from tests.helpers import TUNED, assert_same, cold, gradient, random_bits

ML_DTYPES = [
    kind for name in ml_dtypes.__all__ if hasattr(kind := getattr(ml_dtypes, name), "dtype") and name[1:] != "info"
]
DTYPES = [np.dtype(kind) for kind in [*"?bBhHiIlLqQefdFD", *ML_DTYPES]]

LAYOUTS = {
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[0], (50, *a[0].shape)),
    "permuted": lambda a: a.reshape(10, -1, 8, 5).transpose(2, 0, 3, 1),
    "column": lambda a: a[:, 3],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "big-endian transposed": lambda a: a.astype(a.dtype.newbyteorder(">")).T,
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "subclass": lambda a: a.view(np.recarray),
}


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", "c8", "c16", "i2", "g"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_and_byte_order_change_neither_the_value_nor_the_cid(store, rng, layout, dtype):
    array = LAYOUTS[layout]((100 * gradient(rng, (560, 480))).astype(dtype))
    plain = np.array(array, dtype, order="C")
    cid = store.put(array)
    assert cid == store.put(plain)
    result = store.get(cid)
    assert (type(result), result.dtype) == (np.ndarray, plain.dtype)
    assert np.array_equal(result, plain)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_exact_in_every_shape(store, rng, dtype):
    shapes = [(), (1,), (0,), (0, 3), (3, 0, 2), (1, 1, 1), (7, 5), (70, 130)]
    first = [random_bits(rng, shape, dtype) for shape in shapes]
    second = [*first[:-1], np.concatenate([first[-1][:60], random_bits(rng, (10, 130), dtype)])]
    for value in (first, second, second):
        assert_same(cold(store).get(store.put(value, ref="run")), value)
    assert store.info("run~1").tensors["7"].delta
    assert store.verify(deep=True).ok


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8", "f8", "c16", ml_dtypes.float8_e4m3fn])
def test_noise_costs_under_one_percent_over_raw_on_disk(store, rng, dtype):
    sizes = []
    for _ in range(2):  # the first put also lays out LMDB's own pages
        array = random_bits(rng, (2**25 // np.dtype(dtype).itemsize,), dtype)
        assert store.info(store.put(array)).tensors[""].stored_bytes <= array.nbytes
        sizes.append(store.stats().disk_bytes)
    assert array.nbytes < sizes[1] - sizes[0] < 1.01 * array.nbytes


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_the_padding_of_long_doubles_enters_no_digest(store, dtype):
    clean = np.arange(1, 9, dtype=dtype) / 3
    dirty = clean.copy()
    if np.finfo(dtype).nmant == 63:
        dirty.view(np.uint8).reshape(-1, 16)[:, 10:] = 0xAB
    assert store.put(dirty) == store.put(clean)
    assert np.array_equal(store.get(store.put(dirty)), clean)


@pytest.mark.parametrize("dtype", TUNED[1:], ids=str)
def test_every_16_bit_pattern_survives_alone_and_as_a_delta(store, rng, dtype):
    patterns = np.arange(2**16, dtype=np.uint16)
    for bits in (patterns, patterns + 1, patterns + 3, rng.permutation(patterns), patterns.reshape(256, 256)):
        assert_same(cold(store).get(store.put(bits.view(dtype), ref="run")), bits.view(dtype))
    assert store.info("run@1").tensors[""].delta


@pytest.mark.parametrize("dtype", [*TUNED, np.dtype("f8")], ids=str)
@pytest.mark.parametrize("shape", [(3,), (200, 100)])
def test_negative_zeros_are_not_taken_for_their_positive_parent(store, dtype, shape):
    positive, negative = np.zeros(shape, dtype), np.full(shape, -0.0, dtype)
    for value in (positive, negative, positive):
        assert_same(cold(store).get(store.put(value, ref="run")), value)
    assert store.info("run@0").digest == store.info("run@2").digest != store.info("run@1").digest


@given(st.data())
def test_any_array_round_trips_after_any_parent(store, data):
    dtype = data.draw(hnp.floating_dtypes(endianness="<") | hnp.integer_dtypes(endianness="<") | hnp.boolean_dtypes())
    arrays = hnp.arrays(dtype, data.draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=40)))
    parent, child = data.draw(arrays), data.draw(arrays)
    assert_same(cold(store).get(store.put(child, store.put(parent))), child)


def test_a_tensor_over_2_gib(store, rng):
    array = np.zeros(2**29 + 1000, np.float32)
    places = np.r_[0:5000, 2**28 : 2**28 + 5000, 2**29 - 4000 : len(array)]
    array[places] = rng.normal(size=len(places))
    cid = store.put(array)
    result = cold(store).get(cid)
    assert (result.shape, np.count_nonzero(result)) == (array.shape, len(places))
    assert_same(result[places], array[places])
    assert store.info(cid).tensors[""].zeros == len(array) - len(places)


def test_numpy_scalars_come_back_as_arrays(store):
    assert_same(
        store.get(store.put([np.float64(1.5), np.int8(2), np.str_("a")])), [np.array(1.5), np.array(2, "i1"), "a"]
    )


def test_jax_arrays_go_in_and_come_out(store, rng):
    value = {"w": gradient(rng, dtype=ml_dtypes.bfloat16), "n": np.arange(3, dtype=np.int32)}
    cid = store.put({name: jax.numpy.asarray(array) for name, array in value.items()})
    assert cid == store.put(value)
    result = store.get(cid, framework="jax")
    assert all(isinstance(array, jax.Array) for array in result.values())
    assert_same({name: np.asarray(array) for name, array in result.items()}, value)


def test_jax_never_narrows_silently_and_refuses_what_holds_no_numbers(store):
    with pytest.raises(gradstore.InvalidInputError, match=r"'w'.*narrow float64"):
        store.get(store.put({"w": np.ones(2)}), framework="jax")
    with pytest.raises(gradstore.InvalidInputError, match="key_data"):
        store.put(jax.random.key(0))
    with pytest.raises(gradstore.InvalidInputError, match="tracer"):
        jax.jit(store.put)(1.0)
