"""Runs of several ranks. One launch of two_ranks.py records them all; here they are read, with no process group."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradstore
from gradstore import ConflictError, InvalidInputError, NoPayloadError, NotFoundError, files
from gradstore import tensorlogic as tl
from gradstore.torch import audit, record, restore, weights_at
from tests.helpers import ROOT
from tests.torch.loops import assert_equal_bits, forge, network
from tests.torch.two_ranks import LAYOUTS, STEPS, fsdp, lopsided, own_state

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """The folder of the launch, which pytest's workers share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two-ranks"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (outcome := folder / "outcome").exists():
            command = [sys.executable, "-m", "tests.torch.torchrun", folder]
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables, check=False)
            outcome.write_text(f"exit {done.returncode}\n{done.stderr}" if done.returncode else "")
    if failure := outcome.read_text():
        pytest.fail(failure, pytrace=False)
    return folder


@pytest.fixture
def store(launched, tmp_path):
    """A copy of the store that holds the refs of both ranks."""
    with gradstore.open(shutil.copytree(launched / "shared", tmp_path / "store")) as opened:
        yield opened


@pytest.fixture
def kept(launched):
    return lambda name, rank=0: torch.load(launched / f"{name}-{rank}.pt")


@contextmanager
def as_rank(rank, world, board=None):
    """One rank of a world whose collectives do nothing: enough to lay a model out."""
    import_module("torch.testing._internal.distributed.fake_pg")
    _clear_sharding_prop_cache()  # it holds the meshes of the rank before
    dist.init_process_group("fake", rank=rank, world_size=world, store=board or dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_ddp_keeps_the_gradients_once_and_each_ranks_own_buffers(store, kept):
    assert len(store.get("ddp@7")) == 6
    assert store.get("ddp/rank1@7") == store.get("ddp/rank1@10", attachment="snapshot")["weights"] == {}
    first, second = (kept("ddp", rank)[7]["model"] for rank in (0, 1))
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    assert_equal_bits([weights_at(store, "ddp@7"), weights_at(store, "ddp/rank1@7")], [first, second])
    assert_equal_bits(tl.gather(store, "ddp@7"), store.get("ddp@7"))
    assert audit(store, "ddp/rank1").message.endswith(
        "12 follow from each other bit for bit, and rank 1 has the weights of rank 0"
    )
    report = audit(store, "ddp-edit/rank1")
    assert (report.kind, report.step, report.tensor, report.rank) == ("drift", 4, "2.bias", 1)


def test_a_ddp_run_restores_into_one_process_and_at_another_world_size_only_on_request(store, kept):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    restore(store, "ddp@7", model, optimizer)
    assert_equal_bits(own_state(model, optimizer), kept("ddp")[7])
    with as_rank(2, 3):
        with pytest.raises(InvalidInputError, match="by 2 ranks, and the world size is now 3; ranks='single'"):
            restore(store, "ddp@10", model, optimizer)
        restore(store, "ddp@10", model, optimizer, ranks="single")
    assert_equal_bits(own_state(model, optimizer), kept("ddp")[10])


def test_a_replica_says_which_ref_it_lacks_and_follows_rank_0_after_a_crash(store):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    with as_rank(1, 2):
        for first, own, warns in ((9, 11, False), (9, 8, True)):
            run = f"crash-{own}"
            store.set_ref(run, f"ddp@{first}")
            store.set_ref(f"{run}/rank1", f"ddp/rank1@{own}")
            if warns:
                with pytest.raises(NotFoundError, match=r"rank 1 has no state of its own.*is at step 8"):
                    restore(store, run, model, optimizer)
            restore(store, run, model, optimizer, ranks="single" if warns else "auto")
            with pytest.warns(UserWarning, match="lacks step 9") if warns else nullcontext():
                record(store, run, model, optimizer, ranks="replicated").close()
            assert store.info(f"{run}/rank1").step == restore(store, run, model, optimizer).step == 9
        store.drop("ddp")
        for revision in ("ddp@5", "ddp/rank1@5"):
            with pytest.raises(NotFoundError, match="lacks ddp, in which rank 0 keeps the weights"):
                restore(store, revision, model, optimizer)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_ranks_own_store_is_audited_alone(launched, tmp_path, rank):
    with gradstore.open(shutil.copytree(launched / f"local-{rank}", tmp_path / "store")) as store:
        report = audit(store, f"fsdp/rank{rank}")
        assert (report.ok, report.exact, report.replayed) == (True, True, STEPS - rank)
        shapes = [store.info(f"fsdp/rank{rank}").tensors[name].shape for name in ("0.weight", "5.weight")]
        assert shapes == [(4 - rank, 8), (1 - rank, 6)]
        with pytest.raises(
            NotFoundError, match=f"by 2 ranks, and this store lacks fsdp/rank{1 - rank}; every rank must"
        ):
            tl.gather(store, "fsdp@3")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gather_and_replay_on_the_ranks_remote_give_what_full_tensor_gave(launched, kept, layout):
    store = gradstore.open(launched / "remote", "r")
    truth = kept(layout)
    for step in (1, 2, 3):
        assert_equal_bits(tl.gather(store, f"{layout}@{step}", framework="torch"), truth[step]["gradients"])
    snapshot = {part: tl.gather(store, f"{layout}@2", part) for part in ("weights", "buffers", "optimizer")}
    assert_equal_bits(snapshot["weights"] | snapshot["buffers"], truth[2]["model"])
    assert_equal_bits(snapshot["optimizer"], truth[2]["optimizer"])
    assert_equal_bits(weights_at(store, layout), truth[3]["model"])
    assert audit(store, layout).message == "steps 0 to 3 follow from each other bit for bit, on 2 ranks"


def test_the_audit_of_a_sharded_run_names_the_rank(store):
    store.set_ref("run", "uneven/rank1")
    forge(store, 1, lambda gradients, _: gradients["0.weight"].fill(1))
    store.set_ref("uneven/rank1", "forged")
    report = audit(store, "uneven")
    assert (report.rank, report.step, report.tensor, report.kind) == (1, 1, "0.weight", "update")


def test_gather_says_what_is_missing_and_what_does_not_belong_together(store):
    assert list(tl.gather(store, "uneven", names="5.*")) == ["5.weight", "5.bias"]
    with pytest.raises(NotFoundError, match=r"did you mean '5\.weight'"):
        tl.gather(store, "uneven", names="5.wieght")
    with pytest.raises(NoPayloadError, match="uneven has no snapshot; the nearest before it is at step 2"):
        tl.gather(store, "uneven", "weights")
    with pytest.raises(InvalidInputError, match="part must be one of"):
        tl.gather(store, "uneven", "snapshot")
    for second, message in {
        "hybrid/rank1": "mixed-up/rank0@3 and mixed-up/rank1@3 do not belong together: .* different launches",
        "uneven/rank0": "mixed-up/rank1@3 cannot be rank 1 of 2: it was recorded by rank 0",
        "uneven/rank1~1": r"at different steps \(mixed-up/rank1@2, mixed-up/rank0@3\); ask for one, such as mixed-up@2",
        store.put(1): "was not recorded by one of several ranks",
    }.items():
        store.set_ref("mixed-up/rank0", "uneven/rank0")
        store.set_ref("mixed-up/rank1", second)
        with pytest.raises(InvalidInputError, match=message):
            tl.gather(store, "mixed-up")
    assert list(tl.gather(store, "bare-sharded/window-1")) == [
        f"stage{n}.{key}" for n in "01" for key in ("weight", "bias")
    ]


def test_gather_refuses_copies_that_differ_and_shards_that_leave_a_gap(store):
    board = dist.HashStore()
    for rank in (0, 1):
        with as_rank(rank, 2, board):
            model = lopsided()
            model, optimizer = fsdp(model, ignored_params={model[4].weight})
            with record(store, "run", model, optimizer):
                for each in [model[4].weight, *[model[0].bias] * rank]:
                    each.grad = torch.full_like(each, rank)
                optimizer.step()
    with pytest.raises(InvalidInputError, match=r"ranks 0 and 1 hold copies of '4\.weight' of run, and those differ"):
        tl.gather(store, "run", names="4.weight")
    with pytest.raises(InvalidInputError, match=r"shards of '0\.bias' of run do not make up its shape"):
        tl.gather(store, "run", names="0.bias")


@pytest.mark.parametrize("kind", ["hybrid", "tensor parallel"])
def test_the_shards_of_a_mesh_of_2_by_3_are_gathered(store, kind):
    board = dist.HashStore()
    for rank in range(6):
        with as_rank(rank, 6, board):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 7))
            truth = {name: each.detach().clone() for name, each in model.named_parameters()}
            mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("outer", "inner"))
            if kind != "hybrid":
                parallelize_module(
                    model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()}, src_data_rank=None
                )
            fully_shard(model, mesh=mesh if kind == "hybrid" else mesh["outer"])
            record(store, "run", model, optim.SGD(model.parameters())).close()
    assert_equal_bits(tl.gather(store, "run", "weights"), truth)


def test_a_sharded_run_is_not_restored_at_another_world_size(store, tmp_path, monkeypatch):
    with pytest.raises(InvalidInputError, match=r"uneven@2 was recorded in shards, by 2 ranks.*`weights_at`"):
        restore(store, "uneven@2", lopsided())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with pytest.raises(InvalidInputError, match="by 2 ranks, and the world size is now 1; `weights_at`"):
            restore(store, "uneven@2", *fsdp())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_blame_names_the_rank_on_which_each_fault_began(store, kind):
    def found(fault, **options):
        return [(each.step, each.ranks, each.kind) for each in tl.blame(store, f"{kind}-{fault}", **options)]

    assert found("healthy") == found("bit") == found("healthy", against=f"{kind}-healthy") == []
    assert found("nan") == [(4, (1,), "nonfinite")]
    assert tl.blame(store, f"{kind}-nan")[0].tensor.startswith("2.")
    assert found("spike") == [(4, (1,), "spike")]
    assert found("spike", spike_factor=1e5) == []
    assert found("batch") == [(4, (0, 1), "duplicate")]
    assert found("bit", against=f"{kind}-healthy") == [(4, (1,), "differs")]
    assert found("nan@3") == []


def test_blame_names_a_replica_that_drifts_and_says_what_it_cannot_see(store):
    [found] = tl.blame(store, "ddp-edit")
    assert (
        str(found) == "step 4: rank 1: the copies of '2.bias' have drifted apart, after a change outside the optimizer"
    )
    for run in ("ddp", "replicas", "uneven"):
        with pytest.warns(UserWarning, match="only the weights were compared"):
            assert tl.blame(store, run) == []
    with pytest.raises(InvalidInputError, match="both runs have recorded with rank_fingerprints"):
        tl.blame(store, "ddp-nan", against="ddp")
    with pytest.raises(InvalidInputError, match="is not the name of a run of several ranks"):
        tl.blame(store, "ddp/rank1")
    store.set_ref("ddp-nan/rank1", "ddp-spike/rank1")
    with pytest.raises(InvalidInputError, match="different launches"):
        tl.blame(store, "ddp-nan")
    store.drop("ddp-nan/rank1")
    with pytest.raises(NotFoundError, match="lacks ddp-nan/rank1"):
        tl.blame(store, "ddp-nan")


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
def test_the_callbacks_record_every_rank(store, kept, trainer):
    assert audit(store, f"{trainer}/rank1").replayed == 4
    assert_equal_bits(
        [weights_at(store, trainer), weights_at(store, f"{trainer}/rank1")], [kept(trainer), kept(trainer, 1)]
    )
    assert len(store.info(f"{trainer}/rank1").attachments["local"].tensors) == 2 * 6
    assert tl.blame(store, trainer) == []


@pytest.mark.parametrize("run", ["lightning-fsdp", "trainer-fsdp"])
def test_the_callbacks_record_shards(store, kept, run):
    assert audit(store, run).message == "steps 0 to 4 follow from each other bit for bit, on 2 ranks"
    assert_equal_bits(weights_at(store, run), kept(run))
    assert tl.blame(store, run) == []


def record_stage(store, rank, run="run", steps=1, size=1, **options):
    """One stage of a pipeline, whose gradients are all `size`."""
    torch.manual_seed(0)
    model = nn.ModuleDict({f"stage{rank}": nn.Linear(2, 1)})
    optimizer = optim.SGD(model.parameters())
    with record(store, run, model, optimizer, ranks="sharded", **options) as recorder:
        for _ in range(steps):
            optimizer.zero_grad()
            (model[f"stage{rank}"](torch.ones(2)) * size).backward()
            optimizer.step()
    return recorder.ref


def test_ranks_that_began_to_count_from_different_steps_are_not_gathered(store):
    board = dist.HashStore()
    for rank, start in enumerate((2, None)):  # the second has lost its store, and was not told the step
        with as_rank(rank, 2, board):
            record_stage(store, rank, steps=3, start_step=start)
    with pytest.raises(InvalidInputError, match="began to count from different steps"):
        tl.gather(store, "run@3")


def test_ranks_are_counted_within_their_group_and_groups_are_not_mixed_up(store):
    board = dist.HashStore()
    for rank in (0, 3):
        with as_rank(rank, 4, board):
            groups = [dist.new_group(each) for each in ([0, 1], [2, 3])]
            assert record_stage(store, rank, group=groups[rank // 2]) == f"run/rank{rank % 2}"
    with pytest.raises(InvalidInputError, match="different launches"):
        tl.gather(store, "run")


def test_blame_does_not_hold_one_stage_of_a_pipeline_against_another(store):
    board = dist.HashStore()
    for rank in (0, 1):
        with as_rank(rank, 2, board):
            record_stage(store, rank, size=100**rank, rank_fingerprints=True)
    assert tl.blame(store, "run") == []


def test_a_sharded_run_and_a_ref_cannot_hide_each_other(store):
    with pytest.raises(ConflictError, match="'uneven' would name both a sharded run and a ref"):
        record(store, "uneven", model := network(), optim.SGD(model.parameters()))
    with as_rank(0, 2), pytest.raises(ConflictError, match="'ddp' would name both"):
        record_stage(store, 0, "ddp")
    store.set_ref("uneven", "ddp")  # as a push from another store may
    for read in (tl.gather, tl.blame, audit, weights_at):
        with pytest.raises(InvalidInputError, match="names both a ref and the sharded run"):
            read(store, "uneven")


def test_a_rank_that_cannot_resume_names_its_own_branch(store):
    with as_rank(1, 2):
        record_stage(store, 1)
        with pytest.raises(ConflictError, match=r"restore 'run' first.*set_ref\('branch/rank1', 'run/rank1@STEP'\)"):
            record_stage(store, 1)


def test_the_example_prints_what_it_sets_out_to_show(kept):
    for line in (
        "steps 0 to 12 follow",
        "whole gradient: (33, 16)",
        "step 11: rank 1: local gradients turned non-finite",
    ):
        assert kept("example").count(line) == 2


def test_the_commands(store, kept, tmp_path, capsys):
    def run(verb, *arguments):
        command = import_module(f"gradstore.cli.{verb}").command
        status = command.main(list(map(str, arguments)), obj=str(store.path), standalone_mode=False)
        return status or 0, capsys.readouterr().out

    out = tmp_path / "whole.safetensors"
    assert run("restore", "uneven@3", "-o", out) == (0, "")
    assert_equal_bits(files.load(out), kept("uneven")[3]["model"])
    assert run("gather", "uneven@3", "-o", out) == (0, "")
    assert_equal_bits(files.load(out), kept("uneven")[3]["gradients"])
    assert run("audit", "uneven") == (0, "steps 0 to 3 follow from each other bit for bit, on 2 ranks\n")
    assert run("blame", "fsdp-healthy") == (0, "no rank stands out\n")
    status, printed = run("blame", "fsdp-nan", "--json")
    assert (status, json.loads(printed)[0]["ranks"]) == (1, [1])
