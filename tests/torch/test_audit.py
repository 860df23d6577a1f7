import json
import os

import numpy as np
import pytest
import torch

import gradstore
from gradstore import files
from gradstore.cli import main
from gradstore.torch import audit, record, restore
from tests.helpers import block_key, first_block, flip, python
from tests.torch.loops import assert_equal_bits, forge, loss_of, network
from tests.torch.test_record import make, train


def backward(model, step):
    torch.manual_seed(step)
    loss_of(model).backward()


def flip_bit(array):
    array.reshape(-1).view(np.uint32)[5] ^= 1 << 20


FORGERIES = {
    "gradient": (13, "4.weight", "update", lambda gradients, _: flip_bit(gradients["4.weight"])),
    "rate": (7, "0.weight", "update", lambda _, kept: kept["settings"]["given"]["groups"][0].update(lr=0.0101)),
    "buffer": (3, "1.running_var", "update", lambda _, kept: flip_bit(kept["buffers"]["1.running_var"])),
    "snapshot": (10, "0.bias", "snapshot", lambda _, kept: flip_bit(kept["snapshot"]["weights"]["0.bias"])),
    "first snapshot": (0, "0.bias", "snapshot", lambda _, kept: flip_bit(kept["snapshot"]["weights"]["0.bias"])),
    "moment": (
        10,
        "4.weight/exp_avg",
        "snapshot",
        lambda _, kept: flip_bit(kept["snapshot"]["optimizer"]["4.weight"]["exp_avg"]),
    ),
    "nonsense": (4, None, "update", lambda gradients, _: gradients.update({"0.bias": np.ones(2, "f4")})),
}


@pytest.mark.parametrize("what", FORGERIES)
def test_a_forgery_fails_the_audit_at_its_step(store, what):
    step, tensor, kind, change = FORGERIES[what]
    train(store, 20, snapshot_every=10)
    forge(store, step, change)
    assert store.verify("forged", deep=True).ok
    report = audit(store, "forged")
    assert (report.ok, report.step, report.tensor, report.kind) == (False, step, tensor, kind)
    if tensor:
        with pytest.raises(gradstore.CorruptError, match="than was recorded"):
            restore(store, f"forged@{step + (what == 'moment')}", *make())


def test_damage_fails_the_audit(store):
    train(store, 5)
    flip(store, block_key(first_block(store, "run@3", "0.weight")))
    assert (audit(store, "run").kind, audit(store, "run").step) == ("damage", 3)


def test_only_recomputing_finds_a_run_that_is_consistent_but_trained_on_other_data(store):
    model, optimizer = make()
    with record(store, "run", model, optimizer):
        for step in range(1, 16):
            optimizer.zero_grad()
            backward(model, 999 if step == 9 else step)
            optimizer.step()
    assert audit(store, "run").ok
    report = audit(store, "run", model=network(), recompute=backward)
    assert (report.step, report.kind, report.recomputed) == (9, "gradient", 8)
    assert audit(store, "run", model=network(), recompute=backward, sample=[2, 10]).ok
    assert audit(store, "run@8", model=network(), recompute=backward, sample=3).recomputed == 3
    for wrong in (
        {"recompute": backward},
        {"sample": 3},
        {"model": model, "recompute": backward, "sample": [99]},
        {"tolerance": -1},
    ):
        with pytest.raises(gradstore.InvalidInputError):
            audit(store, "run", **wrong)


ELSEWHERE = """
import sys
from tests.torch.test_record import *
store = gradstore.open(sys.argv[1])
for ref, tolerance in (("run", 0), ("run", 1e-3), ("forged", 1e-3)):
    report = audit(store, ref, tolerance=tolerance)
    print(report.kind, report.exact, report.step if ref == "forged" else "")
try:
    restore(store, "run@19", *make())
except InvalidInputError as error:
    print("instruction set was" in str(error), restore(store, "run@19", *make(), approximate=True).exact)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="there is no other instruction set")
def test_another_instruction_set_is_told_from_tampering(store):
    train(store, 25, snapshot_every=10)
    forge(store, 23, lambda gradients, _: np.negative(gradients["4.weight"], out=gradients["4.weight"]))
    printed = python(ELSEWHERE, store.path, env=os.environ | {"ATEN_CPU_CAPABILITY": "default"})
    assert printed.split() == ["environment", "True", "None", "False", "update", "False", "23", "True", "False"]


def test_the_commands(store, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(["-s", str(store.path), *map(str, arguments)])
        return exit_.value.code, capsys.readouterr().out

    states = train(store, 12)
    forge(store, 7, FORGERIES["rate"][3])
    assert run("restore", "run@9", "-o", tmp_path / "w.safetensors") == (0, "")
    assert_equal_bits(files.load(tmp_path / "w.safetensors"), states[9]["model"])
    assert run("audit", "run") == (0, "steps 0 to 12 follow from each other bit for bit\n")
    status, out = run("audit", "forged", "--json")
    assert (status, json.loads(out)["step"]) == (1, 7)
    assert run("restore", "forged", "-o", tmp_path / "bad.pt")[0] == 3
    assert run("audit", store.put(1))[0] == 2
    assert not (tmp_path / "bad.pt").exists()
