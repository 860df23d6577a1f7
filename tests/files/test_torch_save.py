"""What real `torch.save` files hold. PyTorch's own loader is the reference."""

import argparse
import collections
import copyreg
import dataclasses
import enum
import os
import pathlib
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from gradstore import CorruptError, GradStoreError, InvalidInputError, files
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta state|does not load or run)")


def tensors_of_every_layout():
    base, channels = torch.randn(6, 8), (torch.rand(6).double() + 0.1, torch.arange(6), 0)
    return {
        "plain": base,
        "tied": base,
        "transposed": torch.randn(5, 7).T,
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "rows": base[2:4],
        "strided": torch.randn(9, 9)[1::2, ::3],
        "expanded": torch.randn(3).expand(4, 3),
        "parameter": torch.nn.Parameter(torch.randn(3).bfloat16()),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "complex128": torch.randn(3, dtype=torch.complex128),
        "small": [torch.tensor(1.5), torch.zeros(0, 3), base > 0, base.half(), torch.arange(3, dtype=torch.int8)],
        "coo": base.relu().to_sparse(),
        "csr": base.relu().to_sparse_csr(),
        "per_tensor": torch.quantize_per_tensor(base, 0.1, 3, torch.quint8),
        "per_channel": torch.quantize_per_channel(base, *channels, torch.qint8),
        "others": {0: None, "text": "é", "bytes": b"\xff\x00", "size": base.shape, "number": 1j, "nan": float("nan")},
    }


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_tensor_is_read_as_pytorch_reads_it(store, tmp_path, assert_comes_back, protocol, is_zip):
    value = tensors_of_every_layout()
    value |= {"float8": torch.randn(4).to(torch.float8_e4m3fn), "uint16": torch.arange(4).to(torch.uint16)}
    torch.save(value, path := tmp_path / "c.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    [cid] = files.put(store, path).versions
    digests = {store.info(each).digest for each in (cid, store.put(value), store.put(files.load(path)))}
    assert len(digests) == 1
    assert_comes_back(cid, path)


def test_four_bit_integers_are_unpacked(store, tmp_path, assert_comes_back):
    torch.save(value := torch.quantize_per_tensor(torch.rand(3, 5), 0.1, 3, torch.quint4x2), path := tmp_path / "c.pt")
    [cid] = files.put(store, path).versions
    assert store.info(cid).digest == store.info(store.put(value)).digest
    assert_comes_back(cid, path)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_common_objects_become_plain_data_and_come_back_as_they_were(store, tmp_path, assert_comes_back, protocol):
    generator, weights = np.random.RandomState(0).get_state(), torch.nn.BatchNorm1d(2).state_dict()
    objects = {
        "path": (pathlib.Path("data/train"), "data/train"),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "device": (torch.device("cuda", 1), "cuda:1"),
        "milestones": (collections.Counter([2, 4, 4]), {2: 1, 4: 2}),
        "defaults": (collections.defaultdict(list, a=[1]), {"a": [1]}),
        "set": ({"b", "a"}, ["a", "b"]),
        "generator": (generator, generator),
        "fortran": (array := np.asfortranarray(np.arange(6.0).reshape(2, 3)), array),
        "best": (np.float32(0.5), np.array(0.5, "f4")),
        "classes": (np.array(["cat", "dog"]), ["cat", "dog"]),
    }
    if protocol > 1:
        objects["args"] = (argparse.Namespace(lr=0.1, data=pathlib.Path("/x")), {"lr": 0.1, "data": "/x"})
    saved = {name: given for name, (given, _) in objects.items()}
    torch.save(saved | {"model": weights}, path := tmp_path / "last.ckpt", pickle_protocol=protocol)
    [cid] = files.put(store, path).versions
    assert_same(
        store.get(cid), store.get(store.put({n: plain for n, (_, plain) in objects.items()} | {"model": weights}))
    )
    assert_comes_back(cid, path)
    loaded = files.load(path)
    assert (loaded["model"]._metadata, type(loaded["milestones"])) == (weights._metadata, collections.Counter)


class Mode(enum.Enum):
    TRAIN = "train"


@dataclasses.dataclass(slots=True)
class Average:
    shadow: torch.Tensor
    mode: Mode
    owner: object = None


@pytest.mark.parametrize("is_zip", [True, False])
def test_the_tensors_inside_objects_of_any_class_are_found(store, tmp_path, assert_comes_back, is_zip):
    model, average = torch.nn.Linear(3, 2), Average(torch.randn(4), Mode.TRAIN)
    average.owner = average
    value = {"model": model, "average": average, "by_pair": {(1, 2): torch.ones(1)}, "by_tensor": {model.bias: 1}}
    torch.save(value, path := tmp_path / "c.pth.tar", _use_new_zipfile_serialization=is_zip)
    with pytest.warns(UserWarning, match="does not load or run"):
        [cid] = files.put(store, path).versions
    stored = store.get(cid)
    assert_same(stored["model"]["_parameters"]["weight"], model.weight.detach().numpy())
    assert_same(stored["average"], {"shadow": average.shadow.numpy(), "mode": ("train",), "owner": None})
    assert (list(stored["by_pair"]), stored["by_tensor"]) == (["[1, 2]"], {"#0": 1})
    assert_comes_back(cid, path)


class Model:
    @dataclasses.dataclass
    class Config:
        scale: torch.Tensor


@pytest.mark.parametrize("protocol", range(2, 6))
def test_an_object_of_a_nested_class_is_read(store, tmp_path, assert_comes_back, protocol):
    torch.save({"config": Model.Config(torch.ones(2))}, path := tmp_path / "c.pt", pickle_protocol=protocol)
    with pytest.warns(UserWarning, match="holds .*Model.Config,"):
        [cid] = files.put(store, path).versions
    assert_same(store.get(cid), {"config": {"scale": np.ones(2, "f4")}})
    assert_comes_back(cid, path)


class Factory(type):
    """Its classes are pickled as a call, as dill and cloudpickle do with the classes of a script."""


@pytest.mark.parametrize("is_zip", [True, False])
def test_an_object_whose_class_is_pickled_by_value_is_read(store, tmp_path, assert_comes_back, monkeypatch, is_zip):
    monkeypatch.setitem(copyreg.dispatch_table, Factory, lambda kind: (Factory, (kind.__name__, (), {})))
    (config := Factory("Config", (), {})()).scale = torch.ones(2)
    torch.save({"config": config}, path := tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)
    [cid] = files.put(store, path).versions
    assert_same(store.get(cid)["config"]["scale"], np.ones(2, "f4"))
    assert_comes_back(cid, path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_runs_on_the_way_in_or_out(store, tmp_path, assert_comes_back):
    (folder := tmp_path / "folder").mkdir()
    torch.save({"w": torch.ones(2), "trap": Trap(tmp_path / "sprung")}, folder / "c.pt")
    torch.save(Trap(tmp_path / "sprung"), folder / "old.pt", _use_new_zipfile_serialization=False)
    for path in (folder, folder / "c.pt", folder / "old.pt"):
        assert_comes_back(*files.put(store, path).versions, path)
    assert not (tmp_path / "sprung").exists()


def test_a_list_that_is_too_long_for_a_value_still_comes_back(store, tmp_path, assert_comes_back, monkeypatch):
    monkeypatch.setattr("gradstore.files.pickles.MAX_TOKENS", 1000)
    torch.save({"order": list(range(2000)), "w": torch.ones(2)}, path := tmp_path / "c.pt")
    with pytest.warns(UserWarning, match="a list of 2,000 items"):
        [cid] = files.put(store, path).versions
    assert_same(store.get(cid), {"order": None, "w": np.ones(2, "f4")})
    assert_comes_back(cid, path)


def test_a_value_that_repeats_itself_without_end_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setattr("gradstore.values.schema.MAX_TOKENS", 1000)
    value = []
    for _ in range(60):
        value = [value, value]
    torch.save(value, tmp_path / "c.pt")
    with pytest.raises(GradStoreError, match="more than 1000"):
        files.put(store, tmp_path / "c.pt")


@pytest.mark.parametrize("change", ["deflated", "big-endian"])
def test_an_archive_from_another_writer_is_read(store, tmp_path, assert_comes_back, change):
    torch.save({"w": (weights := torch.randn(5, 3))}, tmp_path / "a.pt")
    method = zipfile.ZIP_DEFLATED if change == "deflated" else zipfile.ZIP_STORED
    replaced = {"a/byteorder": b"big", "a/data/0": weights.numpy().byteswap().tobytes()} if not method else {}
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(path := tmp_path / "b.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, replaced.get(name) or old.read(name))
    [cid] = files.put(store, path).versions
    assert_same(store.get(cid), {"w": weights.numpy()})
    assert_comes_back(cid, path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_is_cut_or_flipped_anywhere_gives_a_clear_error_or_loads(tmp_path, is_zip):
    torch.save({"w": torch.ones(2, 3).T, "n": 3}, path := tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)
    data, refused = path.read_bytes(), 0
    for at in range(0, len(data), 3):
        path.write_bytes(data[:at])
        with pytest.raises((CorruptError, InvalidInputError), match=r"c\.pt"):
            files.load(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            files.load(path)
        except GradStoreError:
            refused += 1
    assert refused > 30


def test_a_sound_file_of_another_kind_is_named_for_what_it_is(store, tmp_path):
    torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "TorchScript")
    with torch.package.PackageExporter(tmp_path / "torch.package") as exporter:
        exporter.save_pickle("model", "data.pkl", [1])
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    (tmp_path / "GGUF").write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "Git LFS").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in ("TorchScript", "torch.package", "zip", "GGUF", "Git LFS"):
        with pytest.raises(InvalidInputError, match=f"is a {name} "):
            files.put(store, tmp_path / name)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no FP4")
def test_four_bit_floats_survive_every_conversion(store, tmp_path, assert_comes_back):
    pairs = torch.tensor([[0x21, 0x43], [0xF7, 0x08]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"w": pairs}, path := tmp_path / "m.safetensors")
    [cid] = files.put(store, path).versions
    assert store.info(cid).digest == store.info(store.put({"w": pairs})).digest
    assert_comes_back(cid, path)
    values = files.load(path)
    assert_same(values, {"w": np.array([[0.5, 1, 1.5, 2], [6, -6, -0.0, 0]], ml_dtypes.float4_e2m1fn)})
    files.get(store, cid, tmp_path / "m.pt")
    for value in (values, files.load(tmp_path / "m.pt")):
        files.save(value, tmp_path / "again.safetensors")
        assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["x.ckpt", "x.bin", "x.pth.tar", "X.PTH"])
def test_any_value_can_be_written_under_the_suffixes_that_people_use(store, tmp_path, name):
    files.get(store, store.put({"w": np.ones(2), "epoch": 3}), tmp_path / name)
    assert torch.load(tmp_path / name)["epoch"] == 3


def test_a_large_value_is_converted_to_pt_without_being_held_whole(store, tmp_path, monkeypatch):
    monkeypatch.setattr("gradstore.files.saving._IN_MEMORY_BYTES", 0)
    value = {"a": torch.randn(30, 40).bfloat16(), "b": [torch.zeros(0), torch.tensor(3), 0.5], "c": torch.randn(7) * 1j}
    files.get(store, cid := store.put(value), path := tmp_path / "x.pt")
    assert store.put(torch.load(path)) == cid
    assert zipfile.ZipFile(path).testzip() is None


def test_a_checkpoint_goes_in_and_out_without_pytorch(tmp_path):
    torch.save({"w": torch.ones(3).bfloat16(), "args": argparse.Namespace(a=1)}, tmp_path / "c.pt")
    script = (
        "import sys; sys.modules['torch'] = None; import gradstore; from gradstore import files;"
        "store = gradstore.open('s'); files.put(store, 'c.pt', ref='r'); files.get(store, 'r', 'back.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "back.pt").read_bytes() == (tmp_path / "c.pt").read_bytes()
