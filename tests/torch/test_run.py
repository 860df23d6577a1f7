"""`gradstore run` and `record_all` record programs that know nothing of gradstore."""

import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn, optim

import gradstore
from gradstore.cli import main
from gradstore.torch import audit, record_all, restore, weights_at
from tests.helpers import ROOT, hiding_the_heap
from tests.torch.loops import assert_equal_bits, mlp, train_mlp

SCRIPTS = Path(__file__).with_name("scripts")


def python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables, check=False)


def notices(done):
    return [line for line in done.stderr.splitlines() if "gradstore: " in line]


def command(store, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main(["-s", str(store.path), *map(str, arguments)])
    return exit_.value.code


@pytest.mark.slow
def test_a_pretraining_recipe_is_recorded_without_a_change_to_its_results(store, tmp_path):
    plain = python(SCRIPTS / "pretrain.py", "-r", tmp_path)
    expected = torch.load(tmp_path / "5.pt")
    done = python("-m", "gradstore", "-s", store.path, "run", SCRIPTS / "pretrain.py", "-r", tmp_path)
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    [line] = notices(done)
    assert "recording LlamaForCausalLM (24,736 trained parameters) with Muon, AdamW as 'pretrain' in" in line
    assert_equal_bits(weights_at(store, "pretrain@5"), expected)
    assert str(audit(store, "pretrain")) == "steps 0 to 8 follow from each other bit for bit"
    resume = store.get("pretrain", attachment="resume")
    assert (resume["extra:scheduler"]["last_epoch"], resume["extra:scheduler.1"]["base_lrs"]) == (8, [0.001])


@pytest.mark.slow
def test_a_pretraining_recipe_is_taped_from_its_first_step(store, tmp_path):
    options = ["-c", "tape", "--max-bytes", "1.5GB", "--push-to", remote := tmp_path / "remote"]
    done = python("-m", "gradstore", "-s", store.path, "run", *options, SCRIPTS / "pretrain.py", "-r", tmp_path)
    assert (done.returncode, len(notices(done))) == (0, 1), done.stderr
    assert store.get("pretrain", attachment="budget")[1] == 1_500_000_000
    with gradstore.open(remote, "r", trust_tapes=True) as trusting:
        assert [each.taped for each in trusting.log("pretrain")] == [True] * 8 + [False]
        assert not any(each.stored_bytes for each in trusting.info("pretrain@1").tensors.values())
        assert_equal_bits(weights_at(trusting, "pretrain@5"), torch.load(tmp_path / "5.pt"))


@pytest.mark.slow
def test_it_works_under_torchrun(store, tmp_path):
    store.put("taken", ref="ddp")
    run = ["-m", "gradstore", "-s", store.path, "run", "-r", "ddp", SCRIPTS / "pretrain.py", "-r", tmp_path]
    done = python("-m", "tests.torch.torchrun", *run, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert (done.returncode, len(notices(done))) == (0, 1), done.stderr
    assert sorted(store.refs) == ["ddp", "ddp-2", "ddp-2/rank1"]
    assert_equal_bits(weights_at(store, "ddp-2@7"), torch.load(tmp_path / "7.pt"))
    assert audit(store, "ddp-2/rank1").message.endswith("bit for bit, and rank 1 has the weights of rank 0")


@pytest.mark.slow
def test_a_peft_fine_tune_of_a_public_model_gives_back_only_its_adapter(store, tmp_path):
    try:
        model = huggingface_hub.snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    run = ["run", "-n", "*lora*", "-n", "*modules_to_save*", SCRIPTS / "finetune.py", model, tmp_path]
    done = python("-m", "gradstore", "-s", store.path, *run)
    assert (done.returncode, len(notices(done))) == (0, 1), done.stderr
    assert command(store, "audit", "finetune") == 0
    assert command(store, "restore", "finetune@3", "--trained", "-o", tmp_path / "trained.safetensors") == 0
    ours = load_file(tmp_path / "trained.safetensors")
    ours = {name.replace(".default", "").replace(".modules_to_save", ""): each for name, each in ours.items()}
    assert_equal_bits(ours, load_file(tmp_path / "checkpoint-3" / "adapter_model.safetensors"))
    assert command(store, "restore", "finetune@3", "-n", "*.5.*lora_A*", "-o", tmp_path / "two.safetensors") == 0
    assert len(load_file(tmp_path / "two.safetensors")) == 2


PLAIN = """
import atexit, os, sys, warnings
import beside
os.environ["OMP_NUM_THREADS"] = "1"
print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], os.path.isabs(__file__), "torch" in sys.modules)
warnings.warn("mine")
os.chdir("..")
atexit.register(lambda: print("last"))
"""


@pytest.mark.parametrize(
    "ending", ["", "sys.exit(7)", "sys.exit('no')", "1 / 0", "raise BrokenPipeError(32, 'x')", "("]
)
def test_a_script_keeps_its_arguments_output_and_exit_code(tmp_path, ending):
    (tmp_path / "my script.py").write_text(PLAIN + ending)
    (tmp_path / "beside.py").touch()
    arguments = [tmp_path / "my script.py", "-c", "--help", "--", "a b", "-m"]
    plain, done = python(*arguments), python("-m", "gradstore", "-s", tmp_path / "store", "run", *arguments)
    [line] = notices(done)
    assert "recorded nothing: no PyTorch optimizer took a step" in line
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert done.stderr.replace(line + "\n", "") == plain.stderr
    assert not (tmp_path / "store").exists()


FAILING = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from custom import Halving
os.chdir("..")
model = torch.nn.Linear(2, 2)
optimizer = Halving(model.parameters())
for step in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
print(torch.get_num_threads(), sys.argv[1:])
raise KeyboardInterrupt
"""


@pytest.mark.slow
def test_a_module_that_is_interrupted_keeps_its_steps_and_its_optimizer_is_imported_only_on_request(tmp_path):
    (tmp_path / "train.py").write_text(FAILING)
    (tmp_path / "custom.py").write_text("import torch\nclass Halving(torch.optim.SGD): pass\n")
    done = python("-m", "gradstore", "run", "-c", "lossless:level=max", "-m", "train", "-m", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (130, "1 ['-m']\n"), done.stderr
    refused = python("-m", "gradstore", "audit", "train", cwd=tmp_path)
    assert (refused.returncode, "as --optimizer custom.Halving" in refused.stderr) == (2, True)
    done = python("-m", "gradstore", "audit", "train", "--optimizer", "custom.Halving", cwd=tmp_path)
    assert done.stdout == "steps 0 to 3 follow from each other bit for bit\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "there is no script 'missing.py'"),
        (["run", "-c", "zip", __file__], "'zip'"),
        (["run", "-r", "a@b", __file__], "'a@b'"),
        (["run", "--max-bytes", "lots", __file__], "'lots' is not a size"),
        (["run", "--push-to", "ftp://x/y", __file__], "names no remote"),
        (["audit", "run", "--optimizer", "no.Such"], "cannot import 'no.Such'"),
    ],
)
def test_a_wrong_call_is_refused_before_the_script_starts(store, capsys, arguments, message):
    assert command(store, *arguments) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def recording(store):
    """A `record_all` that ignores what other tests have left on the heap."""
    lines = []
    with hiding_the_heap(), record_all(store, "run", notify=lines.append) as recording:
        recording.lines = lines
        yield recording


def test_two_models_are_named_after_their_variables(store, recording):
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    making, judging = optim.Adam(maker.parameters()), optim.SGD(critic.parameters())
    for _ in range(3):
        for optimizer in (judging, making):
            critic(maker(torch.randn(4))).backward()
            optimizer.step()
    recording.close()
    both = nn.ModuleDict({"maker": maker, "critic": critic})
    assert_equal_bits(weights_at(store, "run@3"), both.state_dict())
    assert restore(store, "run@2", both, [making, judging]).exact


def test_an_optimizer_without_hooks_is_found_and_not_the_one_inside_it(store, recording):
    model = mlp()
    (optimizer := schedulefree.ScheduleFreeWrapper(optim.SGD(model.parameters(), 0.1))).train()
    states = train_mlp(model, optimizer, range(1, 5))
    recording.close()
    assert len(recording.lines) == 1
    assert_equal_bits(weights_at(store, "run@3", optimizer=type(optimizer)), states[3])


def test_later_optimizers_join_the_run_and_each_further_model_gets_a_run_of_its_own(store, recording):
    first = mlp()
    states = train_mlp(first, head := optim.Adam(first[2].parameters()), [1, 2])
    states |= train_mlp(first, [head, body := optim.Adam(first[0].parameters())], [3, 4])
    states |= train_mlp(first, [optim.SGD(first[2].parameters(), 0.1), body], [5, 6])
    others = train_mlp(second := mlp(), optim.SGD(second.parameters(), 0.1), [1, 2])
    recording.close()
    assert (recording.refs, len(recording.lines)) == (["run", "run-2"], 2)
    for ref, own in (("run", states), ("run-2", others)):
        for step, state in own.items():
            assert_equal_bits(weights_at(store, f"{ref}@{step}"), state)


def test_a_model_that_was_trained_before_the_block_is_recorded_only_if_it_trains_again(store):
    with hiding_the_heap():
        train_mlp(earlier := mlp(), optimizer := optim.Adam(earlier.parameters()), [1])
        with record_all(store, "run", notify=print) as recording:
            states = train_mlp(model := mlp(), optim.Adam(model.parameters()), [1, 2])
            continued = train_mlp(earlier, optimizer, [1, 2])
    assert recording.refs == ["run", "run-2"]
    assert_equal_bits(weights_at(store, "run@2"), states[2])
    assert_equal_bits(weights_at(store, "run-2@2"), continued[2])


def test_a_scaler_is_found_before_it_skips_the_first_step(store, recording):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = optim.Adam(model.parameters())
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(64)).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    recording.close()
    assert ["skipped" in version.meta for version in store.log("run")] == [False, True, False]


def test_a_failure_to_write_does_not_end_the_training(store, recording):
    optimizer = optim.Adam((model := mlp()).parameters())
    train_mlp(model, optimizer, [1])
    store.put("an intruder", ref="run")
    train_mlp(model, optimizer, range(2, 500))  # the writer's thread meets the failure some steps later
    recording.close()
    assert [line.startswith("warning: recording has stopped") for line in recording.lines] == [False, True]
    with pytest.raises(gradstore.InvalidInputError, match="not written by `record`"):
        weights_at(store, "run")
