"""Real architectures come back from their tapes bit for bit, in a process that has none of their code."""

import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

import gradstore
from gradstore.torch import record
from tests.torch.loops import assert_equal_bits
from tests.torch.tape import architectures

pytestmark = pytest.mark.slow

STEPS = 6

READER = """
import sys, torch, gradstore
from pathlib import Path
from safetensors.torch import load_file
from gradstore.torch import audit
store = gradstore.open(sys.argv[1], "r", trust_tapes=True)
for ref in store.refs:
    for version, gradients in store.replay(ref, 1, framework="torch"):
        expected = load_file(Path(sys.argv[2], f"{ref}-{version.step}"))
        assert version.taped and not any(each.stored_bytes for each in version.tensors.values()), (ref, version)
        assert gradients.keys() == expected.keys()
        assert all(torch.equal(gradients[n].view(torch.uint8), expected[n].view(torch.uint8)) for n in expected)
    print(ref, audit(store, ref))
assert "transformers" not in sys.modules and "peft" not in sys.modules
"""


def train(architecture, autocast, store=None, ref=None):
    """With accumulation and clipping. Returns each step's gradients, and the generator's last state."""
    torch.manual_seed(0)
    model, loss = architecture()
    model.train()
    optimizer, gradients = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad), []
    with record(store, ref, model, optimizer, codec="tape", snapshot_every=4) if store else nullcontext():
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=not autocast)
            for _ in range(2):
                with torch.autocast("cpu", enabled=autocast):
                    value = loss() / 2
                value.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            named = model.named_parameters()
            gradients.append({name: each.grad.contiguous().clone() for name, each in named if each.grad is not None})
            optimizer.step()
    return gradients, torch.get_rng_state()


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_real_architectures_come_back_in_a_process_without_their_code(tmp_path, autocast):
    with gradstore.open(tmp_path / "store") as store:
        for architecture in architectures.ALL:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                taped = train(architecture, autocast, store, architecture.__name__)
            assert [str(each.message) for each in caught if "gradstore" in each.filename] == [], architecture
            assert_equal_bits(taped, train(architecture, autocast))
            for step, gradients in enumerate(taped[0], 1):
                save_file(gradients, tmp_path / f"{architecture.__name__}-{step}")
    command = [sys.executable, "-c", READER, tmp_path / "store", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.stdout.count(f"steps 0 to {STEPS} follow from each other bit for bit") == len(architectures.ALL), (
        done.stderr
    )
