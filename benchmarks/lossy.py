"""The lossy codecs: bits on disk, speed beside `lossless`, and size against error."""

import os
import shutil
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median

import gradstore
from benchmarks.charts import chart
from benchmarks.harness import Bar, Step, folder_bytes, load_trace, print_table, timed, trace_names
from gradstore.comparison import compare

TRACES = ("gpt-f32", "cnn-f32")
PLOTTED = ("gpt-f32", "cnn-f32", "minilm-f32")
MOST_BITS = {
    "quantize:bits=8": 8.3,
    "quantize:bits=4": 4.3,
    "quantize:bits=2": 2.3,
    "sign": 1.2,
    "ternary": 1.7,
    "natural": 6,
    "codebook:bins=16": 4.2,
    "topk:ratio=0.01": 0.55,
    "randomk:ratio=0.01": 0.45,
    "sketch:ratio=0.1": 3.4,
    "cast:dtype=bfloat16": 11.5,
}
TIMED = ("quantize:bits=8", "sign", "topk:ratio=0.01")
CURVES = {
    "cast": ["dtype=bfloat16", "dtype=float8"],
    "quantize": [f"bits={bits}" for bits in (8, 4, 2)],
    "qsgd": [f"levels={levels}" for levels in (64, 512, 8192)],
    "sign": [""],
    "ternary": [""],
    "natural": [""],
    "codebook": [f"bins={bins}" for bins in (2, 16, 256)],
    "topk": [f"ratio={ratio}" for ratio in (0.01, 0.1, 0.4)],
    "randomk": [f"ratio={ratio}" for ratio in (0.1, 0.5)],
    "powersgd": [f"rank={rank}" for rank in (1, 4, 16, 48)],
    "sketch": [f"ratio={ratio}" for ratio in (0.1, 0.5)],
    "bounded": [f"rel={rel}" for rel in (0.5, 0.1, 0.01)],
    "adaptive": [f"error={error}" for error in (0.5, 0.1, 0.02, 0.003)],
}


def further_bits(steps: list[Step], folder: Path, **options: str) -> float:
    """What each version after the first adds to the store's folder, in bits a value."""
    with gradstore.open(folder) as store:
        sizes = [folder_bytes(folder) for step in steps if store.put(step, ref="run", **options)]
    shutil.rmtree(folder)
    return 8 * (sizes[-1] - sizes[0]) / (len(steps) - 1) / sum(array.size for array in steps[0].values())


def wide_convolution(steps: int = 12) -> list[Step]:
    """Gradients of a 512 x 512 x 3 x 3 convolution, the largest of ResNet-18, while it learns the digits."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    model = nn.Sequential(nn.Conv2d(1, 512, 3), nn.ReLU(), nn.Conv2d(512, 512, 3), nn.Flatten(), nn.Linear(8192, 10))
    optimizer, result = torch.optim.SGD(model.parameters(), lr=0.01), []
    for rows in torch.randint(len(x), (steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows].float().view(-1, 1, 8, 8) / 16), y[rows]).backward()
        result.append({"weight": model[2].weight.grad.numpy().copy()})
        optimizer.step()
    return result


def put_speeds(steps: list[Step], scratch: Path) -> list[float]:
    """Each timed codec's speed over that of `lossless`. They take turns at every step."""
    codecs, seconds = ["lossless", *TIMED], defaultdict(list)
    stores = {codec: gradstore.open(scratch / f"timed-{at}") for at, codec in enumerate(codecs)}
    for number, step in enumerate(islice(cycle(steps), min(2 * len(steps), 48))):
        for codec in Random(number).sample(codecs, len(codecs)):
            os.sync()
            seconds[codec].append(timed(stores[codec].put, step, ref="run", codec=codec)[0])
    for store in stores.values():
        store.close()
        shutil.rmtree(store.path)
    return [median(seconds["lossless"]) / median(seconds[codec]) for codec in TIMED]


def draw(traces: dict[str, list[Step]]) -> None:
    with chart("lossy", len(traces), height=4.4) as panels:
        for axes, (name, steps) in zip(panels, traces.items(), strict=True):
            for at, (codec, options) in enumerate(CURVES.items()):
                results = compare(steps, [f"{codec}:{option}" for option in options])
                points = [each.bits_per_value for each in results], [each.error for each in results]
                color = "black" if codec == "adaptive" else f"C{at % 10}"
                axes.loglog(*points, marker="osD^v<>PX*phH"[at], color=color, markersize=5, linewidth=1, label=codec)
            axes.set(title=name, xlabel="stored bits a value", ylim=(1e-3, 10), xlim=(0.08, 20))
            axes.xaxis.set_major_formatter("{x:g}")
        panels[0].set_ylabel("relative L2 error")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)


def run(traces: Path, scratch: Path) -> list[Bar]:
    present = trace_names(traces)
    loaded = {name: load_trace(traces, name) for name in [each for each in TRACES if each in present] or present}
    bits = {
        codec: [further_bits(steps, scratch / "bits", codec=codec) for steps in loaded.values()] for codec in MOST_BITS
    }
    rows = ([codec, *(f"{each:.2f}" for each in found)] for codec, found in bits.items())
    print_table("Bits a value that a further version adds on disk", ("Codec", *loaded), rows)
    bars = [Bar(f"{codec}: bits a value", max(bits[codec]), at_most=most) for codec, most in MOST_BITS.items()]
    convolution = wide_convolution()
    low_rank = further_bits(convolution, scratch / "bits", codec="powersgd:rank=4")
    bars.append(Bar("powersgd:rank=4 at 512 x 4608: bits a value", low_rank, at_most=0.4))

    name, steps = next(iter(loaded.items()))
    rows = (
        [
            codec,
            count,
            f"{further_bits(list(islice(cycle(steps), count)), scratch / 'bits', codec=codec, feedback='ef21'):.2f}",
        ]
        for codec, count in (("topk:ratio=0.01", 361), ("sign", 49), ("quantize:bits=4", 49))
    )
    print_table(f"The same under EF21, with keyframes, going round {name}", ("Codec", "Steps", "Bits"), rows)

    timed_traces = loaded | {"512 x 4608": convolution}
    timed_traces |= {name: load_trace(traces, name) for name in present if name in ("gpt-bf16", "distilgpt2-bf16")}
    speeds = {name: put_speeds(steps, scratch) for name, steps in timed_traces.items()}
    rows = ([name, *(f"{each:.2f}" for each in found)] for name, found in speeds.items())
    print_table("Speed of a put / lossless", ("Trace", *TIMED), rows)
    for at, codec in enumerate(TIMED):
        worst = min(found[at] for found in speeds.values())
        bars.append(Bar(f"{codec}: put / lossless, worst trace", worst, at_least=0.9))
    draw({name: load_trace(traces, name)[:3] for name in [each for each in PLOTTED if each in present] or present[:3]})
    return bars
