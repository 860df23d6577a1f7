"""Branch a history of weights at a step, and see what deltas save."""

import tempfile

import numpy as np

import gradstore

rng = np.random.default_rng(0)
x, y = rng.standard_normal((2, 1024, 256), np.float32)


def descend(store, ref, weights, rate, steps):
    for _ in range(steps):
        error = x @ weights - y
        weights = weights - rate * x.T @ error / len(x)
        store.put(weights, ref=ref, meta={"loss": np.square(error).mean(), "rate": rate})


with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    descend(store, "slow", rng.standard_normal((256, 256), np.float32), rate=0.01, steps=20)
    store.set_ref("fast", "slow@9")
    descend(store, "fast", store.get("fast"), rate=0.1, steps=10)

    for ref in store.refs:
        head = store.info(ref)
        print(f"{ref}: step {head.step}, loss {head.meta['loss']:.0f}")
    total = store.stats().total
    print(f"{total.versions} versions, {total.ratio:.1f} times smaller than raw; ok: {store.verify(deep=True).ok}")
