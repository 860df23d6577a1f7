"""The main job in one call: train a small network, store each step's gradients, and read them back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import count, pairwise

import numpy as np

from gradstore.store import Store
from gradstore.values.dtypes import Array

LAYERS = (256, 384, 384, 10)
BATCH = 64


@dataclass(frozen=True, slots=True)
class DemoResult:
    ref: str
    steps: int
    parameters: int
    first_loss: float
    last_loss: float
    raw_bytes: int
    stored_bytes: int
    exact: bool
    """Whether every bit came back."""
    verified: bool


def run_demo(store: Store, steps: int = 40, progress: Callable[[int, int], None] | None = None) -> DemoResult:
    """Record a training run under the first free ref of `demo`, `demo-2`, ..., then replay and verify it."""
    ref = next(name for n in count(1) if (name := f"demo-{n}".removesuffix("-1")) not in store.refs)
    losses, originals = [], []
    for loss, gradients in train(steps):
        store.put(gradients, ref=ref, meta={"loss": loss})
        losses.append(loss)
        originals.append(_bits(gradients))
        if progress:
            progress(len(losses), steps)
    exact = [_bits(value) for _, value in store.replay(ref)] == originals
    verified, usage = store.verify(ref, deep=True).ok, store.stats(ref).total
    parameters = sum(inputs * outputs + outputs for inputs, outputs in pairwise(LAYERS))
    return DemoResult(
        ref, steps, parameters, losses[0], losses[-1], usage.raw_bytes, usage.stored_bytes, exact, verified
    )


def train(steps: int, rate: float = 0.05) -> Iterator[tuple[float, dict[str, Array]]]:
    """SGD on a ReLU network that learns to tell ten noisy clusters apart; yields each loss and gradient."""
    rng = np.random.default_rng(0)
    centres = 0.3 * rng.standard_normal((LAYERS[-1], LAYERS[0]), np.float32)
    weights = [rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5 for shape in pairwise(LAYERS)]
    biases = [np.zeros(width, np.float32) for width in LAYERS[1:]]
    for _ in range(steps):
        labels = rng.integers(LAYERS[-1], size=BATCH)
        inputs = [centres[labels] + rng.standard_normal((BATCH, LAYERS[0]), np.float32)]
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            inputs.append(np.maximum(inputs[-1] @ weight + bias, 0))
        logits = inputs[-1] @ weights[-1] + biases[-1]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)

        gradients, error = {}, (odds - np.eye(LAYERS[-1], dtype=np.float32)[labels]) / BATCH
        for layer in reversed(range(len(weights))):
            gradients[f"fc{layer}.bias"], gradients[f"fc{layer}.weight"] = error.sum(axis=0), inputs[layer].T @ error
            error = error @ weights[layer].T * (inputs[layer] > 0)
            weights[layer] -= rate * gradients[f"fc{layer}.weight"]
            biases[layer] -= rate * gradients[f"fc{layer}.bias"]
        yield float(-np.log(odds[np.arange(BATCH), labels]).mean()), dict(reversed(gradients.items()))


def _bits(value: dict[str, Array]) -> dict[str, bytes]:
    return {name: sha256(array.tobytes()).digest() for name, array in value.items()}
