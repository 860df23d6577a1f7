import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from gradstore import CorruptError, InvalidInputError, NotFoundError, StorageError, files, report
from gradstore.files.inputs import InputFile
from gradstore.files.kinds import tensor_kind
from tests.helpers import assert_same, random_bits

W = np.arange(12, dtype=np.float32).reshape(3, 4)
WRITERS = {
    "npy": lambda file: np.save(file, np.asfortranarray(W.astype(">f4"))),
    "npz": lambda file: np.savez(file, w=W),
    "compressed npz": lambda file: np.savez_compressed(file, w=W),
    "pt": lambda file: torch.save({"w": torch.from_numpy(W)}, file),
    "old pt": lambda file: torch.save({"w": torch.from_numpy(W)}, file, _use_new_zipfile_serialization=False),
    "safetensors": lambda file: file.write(safetensors.torch.save({"w": torch.from_numpy(W)})),
}


@pytest.fixture(params=WRITERS)
def misnamed(request, tmp_path):
    path = tmp_path / ("step.npy" if request.param == "safetensors" else "step.safetensors")
    with path.open("wb") as file:
        WRITERS[request.param](file)
    return path, request.param.split()[-1]


def test_the_format_is_detected_from_the_content(store, misnamed):
    path, kind = misnamed
    assert tensor_kind(InputFile(path)) == kind
    assert store.put(files.load(path)) == store.put(W if kind == "npy" else {"w": W})


def test_a_truncated_file_is_corrupt(misnamed):
    path, _ = misnamed
    for length in (path.stat().st_size - 9, 40):
        os.truncate(path, length)
        with pytest.raises(CorruptError, match=path.name):
            files.load(path)


def test_the_metadata_of_a_truncated_file_is_corrupt(tmp_path):
    files.save({"w": W}, path := tmp_path / "x.safetensors")
    os.truncate(path, 40)
    with pytest.raises(CorruptError, match=path.name):
        files.metadata(path)


@pytest.mark.parametrize("metadata", [{"epoch": 3}, "text", {"name": "\ud800"}])
def test_metadata_that_is_not_text_is_refused(tmp_path, metadata):
    with pytest.raises(InvalidInputError, match="from text to text"):
        files.save(W, tmp_path / "x.safetensors", metadata=metadata)


def test_a_name_that_ends_in_npy_keeps_its_own_tensor(tmp_path):
    files.save(value := {"w.npy": W, "w": W + 1}, tmp_path / "x.npz")
    assert_same(files.load(tmp_path / "x.npz"), value)


def test_a_path_that_the_system_refuses_is_a_storage_error(store, tmp_path):
    long = tmp_path / ("x" * 300)
    with pytest.raises(StorageError, match="cannot read"):
        files.load(long)
    with pytest.raises(StorageError, match="cannot write"):
        files.save(W, f"{long}.npy")
    with pytest.raises(StorageError, match="cannot write"):
        report.write(store, store.put(W), path=f"{long}.html")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_file_is_run(tmp_path):
    trap = Trap(tmp_path / "sprung")
    torch.save({"w": trap}, tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", np.array([trap]))
    np.savez(tmp_path / "c.npz", w=np.array([trap]))
    (tmp_path / "d.pt").write_bytes(pickle.dumps(trap))
    for name in ("a.pt", "b.npy", "c.npz", "d.pt"):
        with pytest.raises(InvalidInputError, match=name):
            files.load(tmp_path / name)
    assert not trap.path.exists()
    with pytest.raises(NotFoundError):
        files.load(trap.path)


def test_safetensors_of_every_dtype_agree_with_the_library(store, tmp_path, rng):
    dtypes = [*"bBhHiIqQefdF", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    value = {np.dtype(dtype).name: random_bits(rng, (3, 5), dtype).T for dtype in dtypes}
    value |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3)), "mask": W > 3}
    files.save(value, path := tmp_path / "all.safetensors", metadata={"format": "pt"})
    digests = {
        store.info(store.put(each)).digest for each in (value, files.load(path), safetensors.torch.load_file(path))
    }
    assert len(digests) == 1
    assert files.metadata(path) == {"format": "pt"}


def test_flat_files_hold_tensors_by_name_and_pt_the_whole_tree(store, tmp_path):
    value = {"file": W, "state": [W + 1, 0.5]}
    for suffix in ("npz", "safetensors"):
        assert files.save(value, tmp_path / f"x.{suffix}") == ["state/1"]
        assert_same(files.load(tmp_path / f"x.{suffix}"), {"file": W, "state/0": W + 1})
    assert files.save(value, tmp_path / "x.pt") == []
    assert store.put(files.load(tmp_path / "x.pt")) == store.put(value)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x.npy", [W, W], "one tensor, not 2"),
        ("x.npz", {"w": W.astype(ml_dtypes.bfloat16)}, "'w', which is bfloat16"),
        ("x.safetensors", {"w": W.astype(complex)}, "'w', which is complex128"),
        ("x.safetensors", {"__metadata__": W}, "the name"),
        ("x.txt", W, "end its name in"),
    ],
)
def test_a_value_that_the_format_cannot_hold_leaves_the_old_file_unchanged(tmp_path, name, value, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(InvalidInputError, match=cause):
        files.save(value, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
