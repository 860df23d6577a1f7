"""The demo: record two runs that differ in a single flipped bit, and find that bit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gradstore import recording, report, tensorlogic
from gradstore.errors import InvalidInputError
from gradstore.history.walk import Progress, check_progress
from gradstore.recording.run import State
from gradstore.store import Store
from gradstore.values.dtypes import Array

__all__ = ["DemoResult", "Spot", "run_demo"]

LAYERS = (256, 384, 384, 10)
BATCH = 64
LEARNING_RATE = 0.05
FLIPPED_TENSOR = "fc1.weight"
FLIPPED_BIT = 18  # of the 23 in the mantissa, so the value changes by about a fortieth


@dataclass(frozen=True, slots=True)
class Spot:
    """The location of one value in a run."""

    step: int
    tensor: str
    index: tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class DemoResult:
    """The result of `run_demo`. `raw_bytes` and `stored_bytes` count the first run's gradients."""

    ref: str
    flipped_ref: str
    steps: int
    parameters: int
    first_loss: float
    last_loss: float
    raw_bytes: int
    stored_bytes: int
    exact: bool
    """Whether every gradient was read back bit for bit."""
    verified: bool
    flipped: Spot
    found: Spot | None
    """Where `diverge` and `diff` locate the flipped bit, given only the store."""
    report: str
    """The path of the HTML report."""


def run_demo(store: Store, *, steps: int = 40, progress: Progress | None = None) -> DemoResult:
    """Record two runs of `steps` steps in `store`, find the flipped bit, and write a report to the current folder.

    The refs and the report get the first unused name of `demo`, `demo-2`, ..., so nothing is overwritten. Raises
    InvalidInputError unless `steps` is a positive integer.

        print(run_demo(store).found)
    """
    check_progress(progress)
    if not isinstance(steps, int) or steps < 1:
        raise InvalidInputError(f"steps must be an integer from 1 up, not {steps!r:.80}")
    ref = next(name for n in count(1) if _is_unused(store, name := f"demo-{n}".removesuffix("-1")))
    flipped_ref, page = f"{ref}-flipped", Path(f"{ref}.html")
    done = count(1)

    def tick() -> None:
        if progress:
            progress(next(done), 2 * steps)

    losses, originals, _ = _train(store, ref, steps, None, tick)
    *_, [flipped] = _train(store, flipped_ref, steps, steps * 3 // 5 + 1, tick)
    report.write(store, ref, flipped_ref, path=page)
    usages = [usage for name, usage in store.stats(ref).tensors.items() if name in originals[0]]
    return DemoResult(
        ref,
        flipped_ref,
        steps,
        parameters=sum(inputs * outputs + outputs for inputs, outputs in pairwise(LAYERS)),
        first_loss=losses[0],
        last_loss=losses[-1],
        raw_bytes=sum(usage.raw_bytes for usage in usages),
        stored_bytes=sum(usage.stored_bytes for usage in usages),
        exact=[_checksums(value) for _, value in store.replay(ref, start=1)] == originals,
        verified=all(store.verify(each, deep=True).ok for each in (ref, flipped_ref)),
        flipped=flipped,
        found=_locate_difference(store, ref, flipped_ref),
        report=str(page),
    )


def _is_unused(store: Store, name: str) -> bool:
    return name not in store.refs and f"{name}-flipped" not in store.refs and not Path(f"{name}.html").exists()


def _locate_difference(store: Store, a: str, b: str) -> Spot | None:
    if not (found := tensorlogic.diverge(store, a, b)):
        return None
    [first, *_] = tensorlogic.diff(store, f"{a}@{found.step}", f"{b}@{found.step}")
    return Spot(found.step, found.tensors[0], first.first_index)


def _train(
    store: Store, ref: str, steps: int, flip_at: int | None, tick: Callable[[], None]
) -> tuple[list[float], list[dict[str, bytes]], list[Spot]]:
    """Train an MLP to classify ten noisy clusters. Returns the losses, the gradients' checksums and the flips."""
    rng = np.random.default_rng(0)
    centres = 0.3 * rng.standard_normal((LAYERS[-1], LAYERS[0]), np.float32)
    state: State = {"weights": {}}
    for layer, shape in enumerate(pairwise(LAYERS)):
        state["weights"][f"fc{layer}.weight"] = rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5
        state["weights"][f"fc{layer}.bias"] = np.zeros(shape[1], np.float32)
    losses, checksums, flips = [], [], []
    with recording.record(store, ref, state, _sgd) as recorder:
        for step in range(1, steps + 1):
            labels = rng.integers(LAYERS[-1], size=BATCH)
            batch = centres[labels] + rng.standard_normal((BATCH, LAYERS[0]), np.float32)
            loss, gradients = _backward(state["weights"], batch, labels)
            if step == flip_at:
                flips.append(Spot(step, FLIPPED_TENSOR, _flip_a_bit(gradients[FLIPPED_TENSOR])))
            state = recorder.update(state, gradients, {"rate": LEARNING_RATE})
            recorder.log(loss=loss)
            losses.append(loss)
            checksums.append(_checksums(gradients))
            tick()
    return losses, checksums, flips


def _backward(weights: Mapping[str, Array], batch: Array, labels: Array) -> tuple[float, dict[str, Array]]:
    layers, inputs = range(len(LAYERS) - 1), [batch]
    for layer in layers:
        logits = inputs[-1] @ weights[f"fc{layer}.weight"] + weights[f"fc{layer}.bias"]
        inputs.append(np.maximum(logits, 0))
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)

    gradients, error = {}, (probabilities - np.eye(LAYERS[-1], dtype=np.float32)[labels]) / BATCH
    for layer in reversed(layers):
        gradients[f"fc{layer}.bias"], gradients[f"fc{layer}.weight"] = error.sum(axis=0), inputs[layer].T @ error
        error = error @ weights[f"fc{layer}.weight"].T * (inputs[layer] > 0)
    return float(-np.log(probabilities[np.arange(BATCH), labels]).mean()), dict(reversed(gradients.items()))


def _sgd(state: State, gradients: dict[str, Array], settings: Any) -> State:
    return {"weights": {name: each - settings["rate"] * gradients[name] for name, each in state["weights"].items()}}


def _flip_a_bit(gradient: Array) -> tuple[int, ...]:
    """Flip one bit of the largest value, as faulty memory might, and return that value's index."""
    index = tuple(map(int, np.unravel_index(np.abs(gradient).argmax(), gradient.shape)))
    gradient.view(np.uint32)[index] ^= 1 << FLIPPED_BIT
    return index


def _checksums(value: dict[str, Array]) -> dict[str, bytes]:
    return {name: sha256(array.tobytes()).digest() for name, array in value.items()}
