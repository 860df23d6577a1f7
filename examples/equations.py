"""Compute over a stored run without loading it: SGD's weights as a sum, and the cosine between any two steps."""

import tempfile

import numpy as np

import gradstore
from gradstore import tensorlogic as tl

rng = np.random.default_rng(0)
truth = rng.standard_normal((32, 8), np.float32)
W = W0 = np.zeros_like(truth)

with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    for step in range(40):
        x = rng.standard_normal((512, 32), np.float32)
        y = x @ (-truth if step == 31 else truth)  # one batch has wrong labels
        gradient, lr = x.T @ (x @ W - y) / len(x), 0.05 * (1 - step / 40)
        store.put({"W": gradient}, ref="run", meta={"lr": lr})
        W = W - lr * gradient

    G, lr = tl.history(store, "run", "W"), tl.table(store, "run")["lr"]
    error = abs(W0 - tl.einsum("t,tij->ij", lr, G) - W).max()
    print(f"largest error of W0 - sum(lr * G): {'below 1e-05' if error < 1e-5 else error}")

    products = tl.einsum("sij,tij->st", G, G)
    cosines = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    odd = cosines.mean(axis=1).argmin()
    print(f"cosine matrix of {len(cosines)} x {len(cosines)}; around the odd step:")
    print(cosines[odd - 2 : odd + 3, odd - 2 : odd + 3].round(2))
    print(f"step {G.steps[odd]} is unlike the others")
