"""What hashing, recording and replay cost on a GPU, for a GPT of 124M parameters at 32,768 tokens a step."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch import nn

import gradstore
from benchmarks.harness import Bar, print_table, timed
from gradstore.recording.capture import measure_nothing
from gradstore.recording.weight_digests import digest_weights
from gradstore.torch import audit, record, restore
from gradstore.torch.device.measuring import measure


@dataclass(frozen=True)
class Setup:
    """The defaults are GPT-2 small, with its vocabulary padded to a multiple of 64."""

    device: str = "cuda"
    vocabulary: int = 50_304
    width: int = 768
    layers: int = 12
    heads: int = 12
    batch: int = 32
    length: int = 1024
    stretch: int = 30
    """Steps that are timed together."""
    rounds: int = 5
    compiler: str = "inductor"


class Block(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width, self.heads = setup.width, setup.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(setup.vocabulary, setup.width))
        self.positions = nn.Parameter(0.02 * torch.randn(setup.length, setup.width))
        self.blocks = nn.Sequential(*(Block(setup) for _ in range(setup.layers)), nn.LayerNorm(setup.width))

    def forward(self, ids):
        """The loss of predicting each token from those before it."""
        hidden = self.blocks(nn.functional.embedding(ids[:, :-1], self.tokens) + self.positions)
        return nn.functional.cross_entropy((hidden @ self.tokens.T).flatten(0, 1), ids[:, 1:].flatten())


class Training:
    """float32 weights, bfloat16 autocast, clipping and fused AdamW, on random tokens."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.model = setup, Gpt(setup).to(setup.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)
        self.compiled = torch.compile(self.model, backend=setup.compiler)

    def train(self, steps: int, compiled: bool = True, reads_loss: bool = False) -> None:
        setup = self.setup
        for _ in range(steps):
            ids = torch.randint(setup.vocabulary, (setup.batch, setup.length + 1), device=setup.device)
            self.optimizer.zero_grad()
            with torch.autocast(setup.device, torch.bfloat16):
                loss = (self.compiled if compiled else self.model)(ids)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            if reads_loss:
                loss.item()

    def now(self) -> float:
        """The time at which the device has done all its work."""
        torch.get_device_module(self.setup.device).synchronize()
        return perf_counter()


def hashing(training: Training) -> Bar:
    """From the call until the results are on the host, with all of the Python around the kernels."""
    weights = dict(training.model.named_parameters())
    gigabytes = sum(each.nbytes for each in weights.values()) / 1e9
    ways = {
        "Digests, on the device": lambda: dict(measure(weights, False)),
        "Digests and statistics, on the device": lambda: dict(measure(weights, True)),
        "Digests, copied to the host": lambda: dict(digest_weights(weights, measure_nothing)),
    }
    digests = [{name: each.digest for name, each in way().items()} for way in ways.values()]
    if not digests[0] == digests[1] == digests[2]:
        raise AssertionError("the kernels did not run, or their digests are not the host's")
    speeds = [gigabytes / median(timed(way)[0] for _ in range(3 * training.setup.rounds)) for way in ways.values()]
    title = f"Hashing the {len(weights)} weights, {gigabytes:.2f} GB, in GB/s"
    print_table(title, list(ways), [[f"{each:.0f}" for each in speeds]])
    return Bar("Hashing on the device, GB/s", speeds[0], at_least=200)


def stretch(training: Training, store: gradstore.Store, codec: str | None, **loop: bool) -> tuple[float, float]:
    """Seconds a step, until the last is on disk, and peak bytes on the GPU. The first snapshot is not timed."""
    is_gpu, steps = training.setup.device == "cuda", training.setup.stretch
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    ref = f"{codec}-{len(store.refs)}"
    with record(store, ref, training.model, training.optimizer, codec=codec) if codec else nullcontext():
        start = training.now()
        training.train(steps, **loop)
    return (training.now() - start) / steps, torch.cuda.max_memory_allocated() if is_gpu else 0


def step_times(training: Training, store: gradstore.Store) -> list[Bar]:
    loops = {"eager": {"compiled": False}, "compiled": {}, "compiled, `loss.item()` each step": {"reads_loss": True}}
    rows, bars = [], []
    for name, loop in loops.items():
        training.train(3, **loop)
        pairs = [
            [stretch(training, store, codec, **loop) for codec in (None, "fingerprint")]
            for _ in range(training.setup.rounds)
        ]
        ratios = [recorded[0] / plain[0] for plain, recorded in pairs]
        seconds, extra = median(plain[0] for plain, _ in pairs), max(ours[1] - plain[1] for plain, ours in pairs)
        spread = f"{median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
        rows.append([name, f"{seconds * 1e3:.1f}", spread, f"{extra / 1e6:.1f}"])
        bars.append(Bar(f"Step time, fingerprint / unrecorded: {name}", median(ratios), at_most=1.03))
    print_table(
        "A training step", ["Loop", "Unrecorded, ms", "Fingerprints / unrecorded", "More peak memory, MB"], rows
    )
    return bars


def tape(training: Training, folder: Path) -> Bar:
    """The eager loop with deterministic algorithms, which a tape needs. A run's first, checked tapes are not timed."""
    live, steps, pairs = (training.model, training.optimizer), training.setup.stretch, []
    torch.use_deterministic_algorithms(True)
    try:
        with gradstore.open(folder, trust_tapes=True) as store:
            training.train(3, compiled=False)
            for round_ in range(training.setup.rounds):
                plain = stretch(training, store, None, compiled=False)[0]
                with record(store, ref := f"tape-{round_}", *live, codec="tape") as recorder:
                    training.train(3, compiled=False)
                    recorder.flush()
                    start = training.now()
                    training.train(steps, compiled=False)
                pairs.append((plain, (training.now() - start) / steps))
                if not all(each.taped for each in store.log(ref) if each.step):
                    raise AssertionError("a step fell back from the tape")
            restoring, restored = timed(restore, store, ref, *live)
    finally:
        torch.use_deterministic_algorithms(False)
    figures = {
        "Unrecorded step": median(plain for plain, _ in pairs),
        "Taped step": median(taped for _, taped in pairs),
        "Restore, each replayed step": restoring / restored.replayed,
    }
    print_table("The tape, in ms", list(figures), [[f"{each * 1e3:.0f}" for each in figures.values()]])
    return Bar("Step time, tape / unrecorded", median(taped / plain for plain, taped in pairs), at_most=1.1)


def payloads(training: Training, store: gradstore.Store) -> None:
    live, steps = (training.model, training.optimizer), training.setup.stretch
    with record(store, "snapshots", *live, codec="fingerprint", snapshot_every=steps):
        start = training.now()
        training.train(steps - 1)
        before = training.now()
        training.train(1)
        pause = training.now() - before - (before - start) / (steps - 1)
    ref = f"lossless-{len(store.refs)}"
    lossless = stretch(training, store, "lossless")[0]
    restoring, restored = timed(restore, store, ref, *live)
    auditing, report = timed(audit, store, ref)
    if (restored.exact, restored.replayed, report.ok) != (True, steps, True):
        raise AssertionError(f"the run did not replay: {report}")
    figures = {
        "Pause at a snapshot": pause,
        "Lossless step, compiled": lossless,
        "Restore, each replayed step": restoring / steps,
        "Audit, each step": auditing / steps,
    }
    print_table("Payloads, in ms", list(figures), [[f"{each * 1e3:.0f}" for each in figures.values()]])


def run(traces: Path, scratch: Path, setup: Setup = Setup()) -> list[Bar]:
    if setup.device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("the gpu section needs a GPU, and a build of PyTorch for CUDA")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic algorithms ask for
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    training = Training(setup)
    with gradstore.open(scratch / "runs") as store:
        with record(store, "warm-up", training.model, training.optimizer, codec="fingerprint"):
            training.train(2)
        bars = [hashing(training), *step_times(training, store)]
        payloads(training, store)
    return [*bars, tape(training, scratch / "tapes")]
