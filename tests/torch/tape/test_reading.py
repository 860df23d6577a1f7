"""Every way to read a taped run, with and without trust."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import gradstore
from gradstore import report
from gradstore import tensorlogic as tl
from gradstore.cli import main
from gradstore.torch import audit, record, restore, weights_at
from gradstore.torch.tape import interpreter
from tests.torch.loops import assert_equal_bits, forge, loss_of, network, plain_step, state_of
from tests.torch.tape.runs import adam, letters, record_both


@pytest.fixture(autouse=True)
def recorded(store):
    assert record_both(store, steps=12) == "T" * 12


def restored(store, ref):
    restore(store, f"{ref}@8", *(objects := adam()))
    return state_of(*objects)


READS = {
    "get": lambda store, ref: [store.get(f"{ref}@{step}", names="4.*") for step in (7, 2, 5, 5, 6, 12)],
    "replay": lambda store, ref: [each for _, each in store.replay(ref, framework="torch")],
    "restore": restored,
    "weights_at": lambda store, ref: weights_at(store, f"{ref}@8", approximate=True),
    "diff": lambda store, ref: [each.max_abs for each in tl.diff(store, f"{ref}@3", f"{ref}@9")],
    "history": lambda store, ref: np.asarray(tl.history(store, ref, "0.weight")),
    "einsum": lambda store, ref: tl.einsum("tij->ij", tl.history(store, ref, "0.weight")),
    "recompress": lambda store, ref: store.get(store.recompress(ref, f"{ref}-copy", codec="lossless")),
    "explain": lambda store, ref: [each.raw_bytes for each in tl.explain(store, f"{ref}@8").tensors if each.operations],
    "audit": lambda store, ref: str(audit(store, ref)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_what_a_lossless_run_gives_and_needs_trust(store, untrusting, read):
    with pytest.raises(gradstore.NoPayloadError, match=r"trust_tapes=True.*--trust-tapes"):
        read(untrusting, "run")
    assert_equal_bits(read(store, "run"), read(store, "kept"))


def test_reading_in_order_rebuilds_each_step_once_and_leaves_the_generators_alone(store, monkeypatch):
    runs, run, before = [], interpreter.run, torch.get_rng_state()
    monkeypatch.setattr(interpreter, "run", lambda *arguments: runs.append(None) or run(*arguments))
    for step in range(1, 13):
        store.get(f"run@{step}", names="0.bias")["0.bias"][:] = 0
        assert_equal_bits(store.get(f"run@{step}"), store.get(f"kept@{step}"))
    assert (len(runs), torch.equal(before, torch.get_rng_state())) == (12, True)
    assert [tl.explain(store, f"run@{step}").replayed for step in (4, 5, 6)] == [4, 1, 1]


def test_threads_may_share_a_handle_and_a_pickled_one_keeps_its_trust(store):
    with pickle.loads(pickle.dumps(store)) as copy, ThreadPoolExecutor(3) as pool, torch.inference_mode():
        found = list(pool.map(copy.get, [f"run@{step}" for step in range(12, 0, -1)]))
        with torch.autocast("cpu"):
            found.append(copy.get("run@9"))
    assert_equal_bits(found, [store.get(f"kept@{step}") for step in (*range(12, 0, -1), 9)])


def test_analyses_transfers_and_retention_need_no_trust(store, untrusting, tmp_path):
    torch.manual_seed(1)
    with record(untrusting, "other", *(objects := adam()), codec="tape"):
        plain_step(*objects)
    assert untrusting.verify(deep=True).ok
    assert (tl.diverge(untrusting, "run", "kept"), tl.diverge(untrusting, "run", "other", rtol=0.1).step) == (None, 0)
    report.write(untrusting, "run", "other", path=tmp_path / "report.html")
    untrusting.export_car("run", tmp_path / "run.car")
    untrusting.push(tmp_path / "remote", "run")
    for source in ("run.car", "remote"):
        with gradstore.open(tmp_path / source, "r", trust_tapes=True) as in_place:
            assert_equal_bits(in_place.get("run@9"), store.get("kept@9"))

    assert untrusting.expire("run", keep_last=1, keep_every=7).expired == 6
    untrusting.gc()
    kept = [each.step for each in store.log("run") if not each.expired]
    assert kept == [12, 11, 10, 7, 6, 5, 0]
    assert_equal_bits(*([store.get(f"{ref}@{step}") for step in kept] for ref in ("run", "kept")))
    with pytest.raises(gradstore.NoPayloadError, match="has expired"):
        store.get("run@9")


def test_a_history_without_its_snapshot_says_so(store, tmp_path):
    with gradstore.open(tmp_path / "partial", trust_tapes=True) as partial:
        partial.pull(store.path, "run", depth=2)
        with pytest.raises(gradstore.NoPayloadError, match="needs a snapshot"):
            partial.get("run")


@pytest.mark.parametrize("codec", ["fingerprint", "lossless"])
def test_a_copy_has_no_batch_and_can_be_extended(store, untrusting, codec):
    for end in ("run@6", "run"):
        (untrusting if codec == "fingerprint" else store).recompress(end, "copy", codec=codec)
    assert store.info("copy").history_digest == store.info("run").history_digest
    assert not any(name.startswith("tape") for each in store.log("copy") for name in each.attachments)
    assert letters(store, "copy") == "." * 12


def test_an_attachment_named_tape_is_the_users_on_a_plain_version(untrusting):
    untrusting.put(np.ones(2), ref="plain", codec="fingerprint", attachments={"tape": np.ones(2)})
    assert not untrusting.info("plain").taped
    assert "tape" in untrusting.info(untrusting.recompress("plain", "copy")).attachments


def test_an_optimizer_from_elsewhere_is_given_to_open(store):
    class Halving(torch.optim.SGD):
        pass

    optimizer = Halving((model := network()).parameters())
    with record(store, "halving", model, optimizer, codec="tape"):
        for _ in range(2):
            plain_step(model, optimizer)
    with pytest.raises(gradstore.InvalidInputError, match="pass that class as optimizer="):
        store.get("halving")
    with gradstore.open(store.path, trust_tapes=True, optimizer=Halving) as knowing:
        assert_equal_bits(knowing.get("halving", framework="torch")["0.bias"], model[0].bias.grad)
        assert_equal_bits(weights_at(knowing, "halving"), model.state_dict())


@pytest.mark.slow
def test_another_machine_is_named_and_gives_an_approximation(store, tmp_path):
    def get(*flags):
        command = ["-m", "gradstore", "-s", store.path, "--trust-tapes", "get", "run@9", "-o", output, *flags]
        environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
        return subprocess.run([sys.executable, *command], capture_output=True, text=True, env=environment, check=False)

    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has only one instruction set")
    output = tmp_path / "step.safetensors"
    refused = get()
    assert ("instruction set was" in refused.stderr, "--approximate" in refused.stderr) == (True, True), refused.stderr
    assert (output.exists(), get("--approximate").returncode) == (False, 0)
    np.testing.assert_allclose(load_file(output)["4.weight"], store.get("kept@9")["4.weight"], atol=1e-4)


def test_the_command(store, capsys, tmp_path):
    def command(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(["-s", str(store.path), *map(str, arguments)])
        return exit_.value.code, "".join(capsys.readouterr())

    assert command("audit", "run")[0] == 2
    assert command("--trust-tapes", "audit", "run") == (0, "steps 0 to 12 follow from each other bit for bit\n")
    assert command("--trust-tapes", "restore", "run@8", "-o", tmp_path / "8.safetensors")[0] == 0
    assert "rebuilds 3 steps" in command("--trust-tapes", "explain", "run@8")[1]
    assert command("log", "run")[1].count(" taped ") == 10  # the other steps show as snapshots


def test_a_changed_batch_is_noticed(store):
    def change(gradients, attachments):
        attachments["tape"]["inputs"]["0"][100:2000] ^= 1

    forge(store, 3, change)
    with pytest.raises(gradstore.ReplayError, match="the tape of step 3 gives a different gradient"):
        weights_at(store, "forged@4")
    assert audit(store, "forged").step == 3


def test_an_audit_compares_a_tape_with_your_code(store):
    report = audit(store, "run", model=network(), recompute=lambda model, step: loss_of(model).backward())
    assert (report.step, report.kind) == (1, "gradient")
