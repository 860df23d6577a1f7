"""The store's whole folder beside the bare output of each peer compressor.

A peer codes each tensor alone. Each step is coded plain and XORed with the step before, and the smaller counts.
"""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import gradstore
from benchmarks.harness import Bar, Step, check_same, folder_bytes, load_trace, print_table, raw_bytes, trace_names

LEVELS = ("lossless", "lossless:level=max")


def words(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def zstd(array: np.ndarray) -> int:
    import zstandard

    return len(zstandard.compress(array.tobytes(), 3))


def zipnn(array: np.ndarray) -> int:
    from zipnn import ZipNN

    return len(ZipNN(input_format="byte", bytearray_dtype=array.dtype.name, threads=1).compress(array.tobytes()))


def blosc2(array: np.ndarray) -> int:
    import blosc2

    options = {"codec": blosc2.Codec.ZSTD, "clevel": 5, "filters": [blosc2.Filter.SHUFFLE], "nthreads": 1}
    return len(blosc2.compress2(words(array), typesize=array.itemsize, **options))


def pcodec(array: np.ndarray) -> int:
    """It has no bfloat16, and XORed floats are no floats: so try the bits both ways."""
    from pcodec import ChunkConfig, standalone

    views = words(array), words(array).view(f"f{array.itemsize}")
    return min(len(standalone.simple_compress(view, ChunkConfig())) for view in views)


def openzl(array: np.ndarray) -> int:
    """The smaller of its generic numeric graph and its float splitter with an entropy-coded exponent."""
    import openzl.ext as zl

    splitter = {
        "float32": zl.nodes.Float32Deconstruct,
        "bfloat16": zl.nodes.BFloat16Deconstruct,
        "float16": zl.nodes.Float16Deconstruct,
    }[array.dtype.name]
    sizes = []
    for split in (False, True):
        compressor, context = zl.Compressor(), zl.CCtx()
        if split:
            graph = splitter()(compressor, sign_frac=zl.graphs.Store(), exponent=zl.graphs.Fse())
        else:
            graph = zl.graphs.Compress()(compressor)
        compressor.select_starting_graph(graph)
        context.ref_compressor(compressor)
        context.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
        sizes.append(len(context.compress([zl.Input(zl.Type.Numeric, words(array))])))
    return min(sizes)


PEERS = {"zstd": zstd, "ZipNN": zipnn, "blosc2": blosc2, "pcodec": pcodec, "OpenZL": openzl}


def peer_bytes(peer: str, traces: Path, name: str) -> int:
    total, before = 0, None
    for step in load_trace(traces, name):
        choices = [step.values()]
        if before:
            choices.append([(words(array) ^ words(before[key])).view(array.dtype) for key, array in step.items()])
        total, before = total + min(sum(map(PEERS[peer], arrays)) for arrays in choices), step
    return total


def store_bytes(steps: list[Step], folder: Path, codec: str) -> int:
    with gradstore.open(folder) as store:
        for step in steps:
            store.put(step, ref="run", codec=codec)
    with gradstore.open(folder, "r") as store:
        for (_, value), step in zip(store.replay("run"), steps, strict=True):
            check_same(value.values(), step)
    size = folder_bytes(folder)
    shutil.rmtree(folder)
    return size


def run(traces: Path, scratch: Path) -> list[Bar]:
    default, smallest = {}, {}

    def row(name: str) -> list[str]:
        peers = list(pool.map(peer_bytes, PEERS, [traces] * len(PEERS), [name] * len(PEERS)))
        steps = load_trace(traces, name)
        raw, ours = sum(map(raw_bytes, steps)), [store_bytes(steps, scratch / name, codec) for codec in LEVELS]
        default[name], smallest[name] = ratios = [size / min(peers) for size in ours]
        return [name, *(f"{size / raw:.1%}" for size in (*peers, *ours)), *(f"{ratio:.3f}" for ratio in ratios)]

    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        header = ("Trace", *PEERS, "default", "max", "default / best peer", "max / best peer")
        print_table("Size, as a share of the raw bytes", header, map(row, trace_names(traces)))
    early = [name for name in default if not name.startswith("late-")]
    gradients = [name for name in early if "weights" not in name]
    small = [name for name in gradients if name.startswith(("gpt", "cnn"))]
    float16 = [name for name in gradients if name.endswith("-f16")]
    means = [
        ("float16 gradients: size / best peer, geometric mean", default, float16, 0.97),
        ("level=max: the same", smallest, float16, 0.90),
        ("Size / best peer, geometric mean of all traces", default, list(default), 0.97),
        ("level=max: size / best peer, geometric mean of all traces", smallest, list(smallest), 0.76),
        ("Size / best peer, geometric mean without the late traces", default, early, 0.96),
        ("level=max: size / best peer, geometric mean of those gradient traces", smallest, gradients, 0.76),
        ("level=max: the same, of the gpt and cnn ones", smallest, small, 0.75),
    ]
    return [
        *(
            Bar(what, geometric_mean(map(ratios.get, names)), at_most=most)
            for what, ratios, names, most in means
            if names
        ),
        Bar("Size / best peer, worst trace", max(default.values()), at_most=1.02),
        Bar(
            "level=max: size / default, worst trace",
            max(smallest[name] / default[name] for name in default),
            at_most=1.005,
        ),
    ]
