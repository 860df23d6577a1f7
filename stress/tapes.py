"""Change real tapes at random, and run them. Nothing but a GradStoreError may come of it, and quickly."""

import copy
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import zstandard
from torch import nn

import gradstore
from gradstore.torch import record
from gradstore.torch.tape import interpreter
from gradstore.torch.tape.parsing import parse

MAX_SECONDS = 20
ODD_VALUES = [-1, 0, 1, 2, 7, 255, 1 << 20, 1 << 31, 1 << 40, 1 << 70, 0.5, float("nan"), True, None, "", [], {}, [[]]]
ODD_VALUES += ["aten.from_file.default", "aten.set_.source_Storage", "aten.mm.out", "prims.add.default", "tensor"]
ODD_VALUES += [{"dtype": "int64"}, {"dtype": "load"}, {"device": "meta"}, {"layout": "sparse_coo"}, {"complex": [1, 2]}]


def specimens(folder: Path) -> list[tuple[Any, Any, dict[str, Any]]]:
    """The program, constants and sources of a transformer's, a CNN's and a GRU's first step."""
    torch.manual_seed(0)
    transformer = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 9))
    cnn = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten())
    gru, tokens, images = nn.GRU(4, 4), torch.randint(9, (5,)), torch.randn(5, 1, 6, 6)
    losses = {
        transformer: lambda: nn.functional.cross_entropy(transformer(tokens), tokens),
        cnn: lambda: nn.functional.cross_entropy(cnn(images), tokens),
        gru: lambda: gru(torch.randn(3, 4))[0].square().mean(),
    }
    found = []
    with gradstore.open(folder) as store:
        for number, (model, loss) in enumerate(losses.items()):
            with record(store, ref := f"run{number}", model, sgd := torch.optim.SGD(model.parameters()), codec="tape"):
                loss().backward()
                sgd.step()
            own, shared = (store.get(ref, attachment=name, framework="torch") for name in ("tape", "tape_shared"))
            parts = [
                json.loads(zstandard.decompress(x.numpy().tobytes())) for x in (shared["program"], own["constants"])
            ]
            sources = {"weight": model.state_dict(), "input": own["inputs"] | shared["inputs"], "gradient": {}}
            found.append((*parts, sources))
    return found


def places(tree: Any) -> list[tuple[Any, Any]]:
    """Each container of a tree with each of its keys."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else []
    return [(tree, key) for key in keys] + [place for key in keys for place in places(tree[key])]


def mutated(tree: Any, chance: random.Random) -> Any:
    found = places(tree := copy.deepcopy(tree))
    container, key = chance.choice(found)
    value, kind = container[key], chance.randrange(4)
    if kind == 0 and type(value) is int:
        container[key] += chance.choice([-2, -1, 1, 2])
    elif kind == 1:
        del container[key]
    elif kind == 2:
        container[key] = chance.choice(ODD_VALUES)
    else:
        container[key] = copy.deepcopy(chance.choice([c[k] for c, k in found if type(c[k]) is type(value)]))
    return tree


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    found, chance, outcomes, slowest = specimens(scratch / "store"), random.Random(seed), Counter[str](), 0.0
    for _ in range(300 if quick else 30_000):
        *parts, sources = chance.choice(found)
        changed = chance.randrange(2)
        parts[changed] = mutated(parts[changed], chance)
        packed = [bytearray(zstandard.compress(json.dumps(each).encode())) for each in parts]
        if chance.random() < 0.1:
            packed[changed][chance.randrange(len(packed[changed]))] ^= 1 << chance.randrange(8)
        (scratch.parent / "last-tape.json").write_text(json.dumps(parts))  # for when the process crashes
        start = time.monotonic()
        try:
            interpreter.run(parse(*map(bytes, packed)), {kind: dict(each) for kind, each in sources.items()})
            outcomes["ran"] += 1
        except gradstore.GradStoreError as error:
            outcomes[type(error).__name__] += 1
        slowest = max(slowest, time.monotonic() - start)
        assert slowest < MAX_SECONDS
    return {"outcomes": outcomes, "slowest, s": round(slowest, 2)}
