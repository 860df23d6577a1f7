"""Store every gradient of a PyTorch run, then ask where its first NaN appeared. Needs torch."""

import tempfile

import torch

import gradstore

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

with tempfile.TemporaryDirectory() as folder, gradstore.open(folder) as store:
    for step in range(30):
        x = torch.randn(32, 64)
        if step == 21:
            x[3, 7] = float("inf")  # one bad feature
        loss = (model(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        store.put({name: p.grad for name, p in model.named_parameters()}, ref="run", meta={"loss": loss})
        optimizer.step()

    # Each version keeps statistics, so the search decodes nothing.
    broken = [version for version in store.log("run") if any(t.nonfinite for t in version.tensors.values())]
    first = broken[-1]
    names = [name for name, tensor in first.tensors.items() if tensor.nonfinite]
    print(f"first NaN at step {first.step}, in {names}; the loss was still {first.meta['loss']:.2f}")

    gradient = store.get(first, names=names, framework="torch")[names[0]]
    print("input feature:", gradient.isnan().any(dim=0).nonzero().item())
