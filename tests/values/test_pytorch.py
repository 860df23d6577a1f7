import numpy as np
import pytest
import torch

import gradstore
from tests.helpers import assert_same, cold

ALL_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in ALL_DTYPES if str(dtype).startswith("torch.q")]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def round_trip(store, value):
    return cold(store).get(store.put(value), framework="torch")


@pytest.mark.parametrize("dtype", [dtype for dtype in ALL_DTYPES if dtype not in QUANTIZED], ids=str)
def test_every_plain_dtype_keeps_its_bits(store, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, (40, 64), dtype=torch.uint8)
    tensor = bits.view(dtype)
    whole, strided, scalar, empty = round_trip(store, [tensor, tensor[::2], tensor[0, 0], tensor[:0]])
    assert {whole.dtype, strided.dtype, scalar.dtype, empty.dtype} == {dtype}
    assert (scalar.shape, empty.shape) == ((), (0, tensor.shape[1]))
    assert torch.equal(whole.view(torch.uint8), bits)
    assert torch.equal(strided.view(torch.uint8), bits[::2])
    assert torch.equal(scalar.reshape(1).view(torch.uint8), bits[0, : dtype.itemsize])
    assert store.get(store.put(tensor)).tobytes() == bits.numpy().tobytes()


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_quantized_tensors_keep_their_integers_and_scales(store, dtype):
    tensors = [torch.quantize_per_tensor(torch.rand(5, 7), 0.3, 1, dtype)]
    if "x" not in str(dtype):
        tensors.append(torch.quantize_per_channel(torch.randn(5, 3), torch.rand(3) / 9, torch.arange(3), 1, dtype))
    for tensor in tensors:
        result = round_trip(store, tensor)
        assert (result.dtype, result.qscheme()) == (dtype, tensor.qscheme())
        assert torch.equal(result.int_repr(), tensor.int_repr())
        assert torch.equal(result.dequantize(), tensor.dequantize())
        if "x" not in str(dtype):
            assert_same(store.get(store.put(tensor)), tensor.dequantize().numpy())


def test_views_and_autograd_leave_no_mark(store):
    image = torch.randn(4, 8, 16, 16).to(memory_format=torch.channels_last).requires_grad_()
    wave = torch.randn(50, dtype=torch.complex64)
    for tensor in (
        image,
        image * 2,
        torch.nn.Parameter(image),
        image[0, 0, 0].expand(9, 16),
        wave.conj(),
        wave.conj().imag,
    ):
        plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        assert store.put(tensor) == store.put(plain.numpy())
        result = round_trip(store, tensor)
        assert torch.equal(result, plain)
        assert not result.requires_grad


@pytest.mark.parametrize("size", [8, 512])
def test_a_tied_tensor_is_stored_once_and_comes_back_as_two(store, size):
    weight = torch.randn(size, size)
    result = round_trip(store, {"embed": weight, "head": weight})
    assert store.stats().codecs["lossless"].stored_bytes <= weight.nbytes
    result["embed"].zero_()
    assert torch.equal(result["head"], weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_gradient_keeps_its_repeated_indices(store, dtype):
    embedding = torch.nn.Embedding(1000, 16, sparse=True, dtype=dtype)
    (embedding(torch.tensor([7, 3, 7, 999, 7])) * torch.randn(5, 16, dtype=dtype)).sum().backward()
    sparse, cid = embedding.weight.grad, store.put({"e": embedding.weight.grad})
    result, dense = store.get(cid, framework="torch")["e"], sparse.to_dense()
    assert result.is_sparse
    assert not result.is_coalesced()
    assert torch.equal(result._indices(), sparse._indices())
    assert torch.equal(result._values(), sparse._values())
    assert_same(store.get(cid), store.get(store.put({"e": dense})))
    info = store.info(cid).tensors["e"]
    assert (info.layout, info.shape, info.zeros) == ("coo", (1000, 16), 997 * 16)
    assert info.norm == pytest.approx(dense.double().norm().item())


def test_other_sparse_tensors(store):
    matrix = torch.randn(6, 5).relu()
    for sparse in (
        matrix.to_sparse(),
        matrix.to_sparse_csr(),
        torch.zeros(3, 4).to_sparse(),
        torch.tensor(2.0).to_sparse(),
    ):
        result, cid = round_trip(store, sparse), store.put(sparse, ref="run")
        assert result.is_sparse
        assert torch.equal(result.to_dense(), sparse.to_dense())
        assert np.array_equal(store.get(cid), sparse.to_dense().numpy())
    assert store.verify(deep=True).ok


def test_state_dicts_go_in_as_they_are(store):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    result = store.get(store.put(state), framework="torch", like=state)
    assert result["optimizer"].pop("param_groups") == state["optimizer"].pop("param_groups")
    torch.testing.assert_close(result, state, rtol=0, atol=0)
    assert result["model"]._metadata == state["model"]._metadata


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.empty(3, device="meta"), "no data"),
        (torch.nn.UninitializedParameter, "no data"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "nested"),
        (lambda: torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False), "index outside"),
        (lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2, dtype=torch.bool)), "wraps other tensors"),
        (lambda: torch.nn.Linear(2, 2), r"put its \.state_dict"),
    ],
)
def test_what_holds_no_plain_data_is_refused_by_name(store, make, cause):
    with pytest.raises(gradstore.InvalidInputError, match=f"'odd'.*{cause}"):
        store.put({"odd": make()})


def test_a_sparse_entry_keeps_its_bits_when_made_dense(store):
    values = torch.tensor([-0.0, 1e-40, 1, 2])
    sparse = torch.sparse_coo_tensor([[0, 1, 3, 3]], values, (4,), check_invariants=True)
    assert_same(store.get(store.put(sparse)), np.array([-0.0, 1e-40, 0, 3], "f4"))


def test_a_zero_tensor_without_memory_is_stored_as_zeros(store):
    zeros = torch._efficientzerotensor(5)  # autograd returns these, as for the gradient of `sgn`
    assert_same(store.get(store.put([zeros, zeros[1:]])), [np.zeros(5, "f4"), np.zeros(4, "f4")])


def test_traced_and_empty_tensors_are_refused_everywhere(store):
    for transform in (torch.func.grad, torch.func.vmap, torch.func.functionalize):
        with pytest.raises(gradstore.InvalidInputError, match=r"torch\.func"):
            transform(store.put)(torch.ones(2))
    with pytest.raises(gradstore.InvalidInputError, match="'loss' in meta"):
        store.put(1, meta={"loss": torch.empty((), device="meta")})
