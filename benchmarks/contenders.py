"""Ways to keep a run on disk. Each write is durable when it returns, and each read starts from a new handle."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import gradstore
from benchmarks.harness import Step
from gradstore.runtime.threads import default_threads


class Contender:
    """`prepare` and `as_numpy` are not timed: they let each take and give arrays of its own kind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()

    def prepare(self, step: Step) -> Any:
        return {name: array.copy() for name, array in step.items()}

    def write(self, number: int, step: Any) -> Any:
        """Returns the key that `read` takes."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends the writing."""

    def read(self, key: Any) -> dict[str, Any]:
        raise NotImplementedError

    def as_numpy(self, array: Any) -> np.ndarray:
        return array


class GradStore(Contender):
    codec = "lossless"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.store = gradstore.open(folder)

    def write(self, number: int, step: Step) -> Any:
        return self.store.put(step, ref="run", codec=self.codec)

    def close(self) -> None:
        self.store.close()

    def read(self, key: Any) -> Step:
        with gradstore.open(self.folder, "r") as store:
            return store.get(key)


class GradStoreMax(GradStore):
    codec = "lossless:level=max"


class PerTensor(Contender):
    """A compressor of flat words, with the tensors spread over all cores; a step is one file."""

    def compress(self, words: np.ndarray) -> bytes:
        raise NotImplementedError

    def decompress(self, data: bytes) -> Any:
        raise NotImplementedError

    def write(self, number: int, step: Step) -> Any:
        flat = (array.reshape(-1).view(f"u{array.itemsize}") for array in step.values())
        with open(self.folder / str(number), "wb") as file, ThreadPoolExecutor(default_threads()) as pool:
            lengths = dict(zip(step, map(file.write, pool.map(self.compress, flat)), strict=True))
            file.flush()
            os.fsync(file.fileno())
        return number, lengths

    def read(self, key: Any) -> dict[str, Any]:
        number, lengths = key
        with open(self.folder / str(number), "rb") as file, ThreadPoolExecutor(default_threads()) as pool:
            return dict(zip(lengths, pool.map(self.decompress, map(file.read, lengths.values())), strict=True))

    def as_numpy(self, array: Any) -> np.ndarray:
        return np.frombuffer(array, np.uint8)


class Zstd(PerTensor):
    def compress(self, words: np.ndarray) -> bytes:
        return zstandard.compress(words, 3)

    def decompress(self, data: bytes) -> Any:
        return zstandard.decompress(data)


class Blosc2(PerTensor):
    def compress(self, words: np.ndarray) -> bytes:
        import blosc2

        options = {"codec": blosc2.Codec.ZSTD, "clevel": 5, "filters": [blosc2.Filter.SHUFFLE]}
        return blosc2.compress2(words, typesize=words.itemsize, nthreads=default_threads(), **options)

    def decompress(self, data: bytes) -> Any:
        import blosc2

        return blosc2.decompress2(data, nthreads=default_threads())


class Pcodec(PerTensor):
    def compress(self, words: np.ndarray) -> bytes:
        from pcodec import ChunkConfig, standalone

        return standalone.simple_compress(words.view(f"f{words.itemsize}"), ChunkConfig())

    def decompress(self, data: bytes) -> Any:
        from pcodec import standalone

        return standalone.simple_decompress(data)


class TorchContender(Contender):
    def prepare(self, step: Step) -> Any:
        import torch

        return {
            name: torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
            for name, array in super().prepare(step).items()
        }

    def as_numpy(self, array: Any) -> np.ndarray:
        import torch

        return array.view(torch.uint8).numpy()


class ZipNN(TorchContender):
    """Each tensor is compressed on all cores; a step is one file."""

    def __init__(self, folder: Path) -> None:
        import zipnn

        super().__init__(folder)
        self.coder = zipnn.ZipNN(input_format="torch", threads=default_threads())

    def write(self, number: int, step: Any) -> Any:
        with open(self.folder / str(number), "wb") as file:
            lengths = {name: file.write(self.coder.compress(tensor)) for name, tensor in step.items()}
            file.flush()
            os.fsync(file.fileno())
        return number, lengths

    def read(self, key: Any) -> dict[str, Any]:
        number, lengths = key
        with open(self.folder / str(number), "rb") as file:
            return {name: self.coder.decompress(file.read(length)) for name, length in lengths.items()}


class Safetensors(TorchContender):
    """Uncompressed and unchecked. Its tensors are views of the file, so reading copies them."""

    def write(self, number: int, step: Any) -> Any:
        from safetensors.torch import save_file

        save_file(step, self.folder / str(number))
        with open(self.folder / str(number), "rb") as file:
            os.fsync(file.fileno())
        return number, list(step)

    def read(self, key: Any) -> dict[str, Any]:
        from safetensors.torch import load_file

        tensors = load_file(self.folder / str(key[0]))
        return {name: tensors[name].clone() for name in key[1]}


class Icechunk(Contender):
    """One Zarr array a tensor, with Zarr's defaults, and one commit a step. It gets bfloat16 as uint16."""

    def __init__(self, folder: Path) -> None:
        import icechunk

        super().__init__(folder)
        icechunk.set_logs_filter("error")
        self.repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(folder)))

    def prepare(self, step: Step) -> Any:
        copies = super().prepare(step).items()
        return {name: array.view(np.uint16) if array.dtype.name == "bfloat16" else array for name, array in copies}

    def write(self, number: int, step: Step) -> Any:
        import zarr

        session = self.repository.writable_session("main")
        group = zarr.open_group(session.store)
        for name, array in step.items():
            target = group[name] if number else group.create_array(name, shape=array.shape, dtype=array.dtype)
            target[...] = array
        snapshot = session.commit(f"step {number}")
        os.sync()
        return snapshot, list(step)

    def read(self, key: Any) -> Step:
        import icechunk
        import zarr

        repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(self.folder)))
        group = zarr.open_group(repository.readonly_session(snapshot_id=key[0]).store, mode="r")
        return {name: group[name][...] for name in key[1]}


CONTENDERS = {
    "gradstore": GradStore,
    "level=max": GradStoreMax,
    "ZipNN": ZipNN,
    "Icechunk": Icechunk,
    "safetensors": Safetensors,
    "zstd": Zstd,
    "blosc2": Blosc2,
    "pcodec": Pcodec,
}
