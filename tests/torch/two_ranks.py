"""What each of two ranks runs under torchrun. It checks what needs a process group, and test_ranks.py the rest."""

import copy
import io
import re
import runpy
import sys
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn, optim
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Ddp
from torch.utils._pytree import tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import gradstore
from gradstore import InvalidInputError, NoPayloadError, NotFoundError, tensorlogic
from gradstore.torch import audit, record, restore
from gradstore.torch.lightning import GradStoreCallback as LightningCallback
from gradstore.torch.transformers import GradStoreCallback as TrainerCallback
from tests.helpers import ROOT
from tests.torch.loops import assert_equal_bits, deep_network, loss_of, network, plain_step
from tests.torch.regression import Regression

STEPS = 12


def lopsided():
    """Two ranks get shards of 4 and 3 rows, and of the last layer 1 and none."""
    layers = nn.Linear(8, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.1), nn.Linear(7, 6), nn.Linear(6, 1)
    return nn.Sequential(*layers)


def ddp(model=None, **options):
    model = Ddp(model or network(), **options)
    return model, optim.AdamW(model.parameters(), lr=0.01)


def fsdp(model=None, kind=optim.AdamW, **options):
    model = model or lopsided()
    fully_shard(model[0], **options)
    fully_shard(model, **options)
    return model, kind(model.parameters(), lr=0.01)


def step(model, optimizer):
    """With accumulation, of which the first pass stays local, and clipping."""
    optimizer.zero_grad()
    if isinstance(model, Ddp):
        with model.no_sync():
            loss_of(model).backward()
    else:
        model.set_requires_gradient_sync(False)
        loss_of(model).backward()
        model.set_requires_gradient_sync(True)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def own_state(model, optimizer):
    model = getattr(model, "module", model)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return copy.deepcopy(tree_map_only(DTensor, lambda each: (each.to_local(), str(each.placements)), state))


def whole(tree):
    return copy.deepcopy(tree_map_only(DTensor, DTensor.full_tensor, tree))


def collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    made = make()
    torch.manual_seed(100 * seed + RANK + 1)
    return made


def keep(name, value):
    torch.save(value, FOLDER / f"{name}-{RANK}.pt")


def restores_and_trains_on(store, ref, make):
    """Every rank gets its own state back, and a run that is taken back to a snapshot ends as it did."""

    def session(seed, start=None):
        model, optimizer = seeded(make, seed)
        extra = {"scheduler": optim.lr_scheduler.StepLR(optimizer, 3)}
        options = {}
        if start is not None:
            restore(store, f"{ref}@{start}", model, optimizer, extra=extra)
            options = {"start_step": start, "rewind": True}
        states = {}
        with record(store, ref, model, optimizer, snapshot_every=5, extra=extra, **options) as recorder:
            while recorder.step < STEPS:
                step(model, optimizer)
                states[recorder.step] = own_state(model, optimizer)
                extra["scheduler"].step()
        dist.barrier()
        return states, store.info(recorder.ref).history_digest, recorder.ref

    states, history, own = session(0)
    for number in (3, 10, STEPS):
        model, optimizer = seeded(make, 1)
        assert restore(store, f"{ref}@{number}", model, optimizer).exact
        assert_equal_bits(own_state(model, optimizer), states[number])
    dist.barrier()
    again, same_history, _ = session(2, start=5)
    assert_equal_bits(again[STEPS], states[STEPS])
    assert (same_history, audit(store, own).replayed) == (history, STEPS)
    keep(ref, states)


def ddp_restores(store):
    restores_and_trains_on(store, "ddp", lambda: ddp(forward_sync_buffers=False))
    bare = network()
    restore(store, "ddp", bare, optimizer := optim.AdamW(bare.parameters()))
    with record(store, "ddp", Ddp(bare), optimizer) as recorder:  # which gives both the buffers of rank 0
        assert (recorder.step, recorder.ref) == (STEPS, ["ddp", "ddp/rank1"][RANK])


def fsdp_restores_from_a_store_of_its_own(_):
    with gradstore.open(FOLDER / f"local-{RANK}") as store:
        restores_and_trains_on(store, "fsdp", fsdp)
        assert list(store.refs) == [f"fsdp/rank{RANK}"]
        if RANK:  # as if it had been killed a step before the other
            store.set_ref("fsdp/rank1", "fsdp/rank1~1")
        model, optimizer = seeded(fsdp)
        before = own_state(model, optimizer)
        with pytest.raises(InvalidInputError, match=r"at steps 11, 12 on different ranks.*fsdp@11"):
            restore(store, "fsdp", model, optimizer)
        with pytest.raises(NotFoundError, match="there is no fsdp/rank1@12"):
            restore(store, "fsdp@12", model, optimizer)
        assert_equal_bits(own_state(model, optimizer), before)


def tensor_parallel():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fsdp(model, mesh=mesh["data"])


def with_an_ignored_weight():
    model = lopsided()
    return fsdp(model, ignored_params={model[4].weight.requires_grad_(False)})


def hybrid(shape):
    return fsdp(mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")))


LAYOUTS = {
    "uneven": with_an_ignored_weight,
    "columns": lambda: fsdp(shard_placement_fn=lambda each: Shard(1) if each.shape == (7, 8) else None),
    "mixed": lambda: fsdp(deep_network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True),
    "replicas": lambda: hybrid((2, 1)),
    "hybrid": lambda: hybrid((1, 2)),
    "tensor": tensor_parallel,
}


def every_layout_restores_and_is_kept_for_gather(shared):
    store = gradstore.open(FOLDER / f"layouts-{RANK}")
    for name, make in LAYOUTS.items():
        model, optimizer = seeded(make)
        truth = {}
        with record(store, name, model, optimizer, snapshot_every=2):
            for number in (1, 2, 3):
                if name == "tensor":  # its ranks share a batch
                    torch.manual_seed(number)
                step(model, optimizer)
                gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
                moments = {
                    f"{key}/{part}": each
                    for key, weight in model.named_parameters()
                    for part, each in optimizer.state.get(weight, {}).items()
                }
                truth[number] = whole({"gradients": gradients, "model": model.state_dict(), "optimizer": moments})
        keep(name, truth)
        restore(store, name, *(fresh := seeded(make, 1)))
        assert_equal_bits(own_state(*fresh), own_state(model, optimizer))
    store.push(FOLDER / "remote")
    shared.pull(store.path)
    store.close()


def recording_adds_no_collective(store):
    for make in (ddp, fsdp):
        outcomes = []
        for recorded in (False, True):
            model, optimizer = seeded(make)
            before = collectives()
            options = {"snapshot_every": 2, "backward": True, "rank_fingerprints": True}
            recorder = recorded and record(store, f"quiet-{make.__name__}", model, optimizer, **options)
            for _ in range(4):
                step(model, optimizer)
                with torch.no_grad():  # this leaves FSDP's outermost weights whole
                    loss_of(model)
                if recorder and RANK:
                    recorder.flush()
            if recorder:
                recorder.close()
            outcomes.append((collectives() - before, own_state(model, optimizer)))
        assert outcomes[0][0] >= 4
        assert_equal_bits(*outcomes)


def faults_are_planted_on_rank_1(store):
    for make in (ddp, fsdp):
        for fault in ("healthy", "nan", "spike", "batch", "bit", "edit")[: 6 if make is ddp else 5]:
            model, optimizer = seeded(lambda: make(deep_network()))  # noqa: B023
            layers = getattr(model, "module", model)
            with record(store, f"{make.__name__}-{fault}", layers, optimizer, rank_fingerprints=True):
                for number in range(1, 7):
                    now = fault if (number, RANK) == (4, 1) else None
                    if fault == "batch" and number >= 4:
                        torch.manual_seed(number)
                    if now == "edit":
                        layers[2].bias.data[0] += 1e-3
                    optimizer.zero_grad()
                    for half in range(
                        2
                    ):  # each with its collective, so that the fault is in every `.grad` by the second
                        layers[3].armed = now == "nan" and not half
                        (loss_of(model) * {"spike": 1000, "bit": 1 + 2**-20}.get(now, 1)).backward()
                    optimizer.step()
    dist.barrier()
    if RANK:
        with pytest.raises(InvalidInputError, match=r"ddp-edit/rank1@5 had a different '2\.bias' than ddp-edit@5"):
            restore(store, "ddp-edit@5", deep_network())


def what_cannot_be_replayed_is_refused(store):
    model, optimizer = ddp()
    with pytest.raises(InvalidInputError, match="ZeroRedundancyOptimizer exchanges weights"):
        record(store, "refused", model, ZeroRedundancyOptimizer(model.parameters(), optim.AdamW))
    with pytest.raises(InvalidInputError, match="ddp holds whole tensors, and this model is sharded"):
        restore(store, "ddp", *fsdp(network()))
    with pytest.raises(InvalidInputError, match=r"shard of '0\.weight' begins at|'0\.weight' is torch"):
        restore(store, "columns", *fsdp())
    with pytest.raises(InvalidInputError, match="ranks='replicated' does not fit"):
        record(store, "refused", *fsdp(), ranks="replicated")
    mesh = init_device_mesh("cpu", (2,))
    pending = nn.ParameterList([nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Partial()]))])
    with pytest.raises(InvalidInputError, match=r"cannot record '0': it is \[2\] as \[Partial"):
        record(store, "refused", pending, optim.SGD(pending.parameters()))
    assert not [ref for ref in store.refs if ref.startswith("refused")]

    model, optimizer = fsdp(nn.Sequential(nn.Linear(8, 6, bias=False), nn.Linear(6, 3, bias=False)), optim.Muon)
    with record(store, "muon", model, optimizer, snapshot_every=2):
        for _ in range(3):
            step(model, optimizer)
    assert restore(store, "muon@2", model, optimizer).exact
    with pytest.raises(NoPayloadError, match=r"Muon updates a shard from the other ranks'.*snapshot at step 2"):
        restore(store, "muon@3", model, optimizer)


def a_model_without_a_wrapper_takes_the_users_word(store):
    for ranks in ("auto", "single", "replicated", "sharded"):
        model = seeded(lambda: nn.ModuleDict({f"stage{RANK * (ranks == 'sharded')}": nn.Linear(8, 3)}))  # noqa: B023
        optimizer, ref = optim.SGD(model.parameters()), f"bare-{ranks}"
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            alone = ranks in ("auto", "single")
            with record(store, ref + f"-{RANK}" * alone, model, optimizer, ranks=ranks, window=2) as recorder:
                for each in model.parameters():
                    each.grad = torch.ones_like(each)
                    if ranks == "replicated":
                        dist.all_reduce(each.grad)
                optimizer.step()
                dumped = recorder.dump()
        assert ["a run of its own" in str(each.message) for each in heard] == [True] * (ranks == "auto" and RANK == 1)
        assert dumped == (f"{ref}-{RANK}/window-1" if alone else recorder.ref.replace(ref, f"{ref}/window-1"))
    assert restore(store, "bare-sharded@0", model, optimizer, ranks="sharded").exact


def a_group_records_and_restores_without_the_other_ranks(store):
    group = dist.new_group([1])
    if not RANK:
        with pytest.raises(InvalidInputError, match="a process group that this rank is in"):
            record(store, "group", model := network(), optim.SGD(model.parameters()), ranks="sharded", group=group)
        return
    model, optimizer = fsdp(mesh=DeviceMesh.from_group(group, "cpu"))
    with record(store, "group", model, optimizer, group=group) as recorder:
        step(model, optimizer)
    assert (recorder.ref, audit(store, "group").replayed) == ("group/rank0", 1)
    assert restore(store, "group@0", model, optimizer, group=group).exact


def the_docs_python_runs(_):
    model, optimizer = seeded(fsdp)
    names = {"gradstore": gradstore, "tl": tensorlogic, "record": record, "restore": restore, "rank": RANK}
    names |= {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, 3)}
    names["train"] = lambda: [plain_step(model, optimizer) for _ in range(STEPS)]
    for block in re.findall(r"```py\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL):
        exec(re.sub(r'"(/scratch|\w+://)', f'"{FOLDER}/docs/', block), names)
        dist.barrier()
    with names["store"] as store:
        assert (names["gradients"]["0.weight"].shape, store.info(f"run/rank{RANK}").step) == ((7, 8), 10 + STEPS)


def the_example_runs(_):
    main = runpy.run_path(str(ROOT / "examples/distributed/train.py"))["main"]
    with redirect_stdout(io.StringIO()) as printed:
        for kind in ("ddp", "fsdp"):
            main(kind, str(FOLDER / "example"))
    keep("example", printed.getvalue())


def lightning_records_every_rank(store):
    trainer = lightning.Trainer(
        max_steps=4, accumulate_grad_batches=2, accelerator="cpu", strategy="ddp", devices=2, logger=False,
        enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False, default_root_dir=FOLDER,
        callbacks=[LightningCallback(store.path, "lightning", rank_fingerprints=True)],
    )  # fmt: skip
    trainer.fit(model := seeded(Regression), torch.utils.data.DataLoader(torch.randn(64, 8), 4))
    keep("lightning", model.state_dict())


def hugging_faces_trainer_records_every_rank(store):
    arguments = TrainingArguments(
        FOLDER / "trainer", max_steps=4, gradient_accumulation_steps=2, per_device_train_batch_size=4, use_cpu=True,
        save_strategy="no", report_to="none", disable_tqdm=True, ddp_backend="gloo", ddp_find_unused_parameters=False,
    )  # fmt: skip
    model, data = seeded(Regression), [{"x": x} for x in torch.randn(64, 8)]
    callback = TrainerCallback(store.path, "trainer", rank_fingerprints=True)
    Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    keep("trainer", model.state_dict())


class Sharded(Regression):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def lightning_records_shards_and_resumes_from_its_checkpoint(store):
    checkpoint = None
    for steps in (2, 4):
        trainer = lightning.Trainer(
            max_steps=steps, accelerator="cpu", strategy=ModelParallelStrategy(2, 1), devices=2, logger=False,
            enable_progress_bar=False, enable_model_summary=False, default_root_dir=FOLDER,
            callbacks=[LightningCallback(store.path, "lightning-fsdp", rank_fingerprints=True)],
        )  # fmt: skip
        trainer.fit(model := seeded(Sharded), torch.utils.data.DataLoader(torch.randn(16, 8), 4), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    keep("lightning-fsdp", whole(model.state_dict()))


def hugging_faces_trainer_records_shards(store):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    seeded(lambda: LlamaForCausalLM(LlamaConfig(vocab_size=20, **sizes))).save_pretrained(FOLDER / "llama")
    dist.barrier()
    model = LlamaForCausalLM.from_pretrained(FOLDER / "llama", distributed_config=DistributedConfig(fsdp_size=2))
    arguments = TrainingArguments(
        FOLDER / "trainer", max_steps=4, per_device_train_batch_size=4, use_cpu=True, save_strategy="no",
        report_to="none", disable_tqdm=True, ddp_backend="gloo",
    )  # fmt: skip
    data = [{"input_ids": x, "labels": x} for x in torch.randint(20, (32, 8))]
    callback = TrainerCallback(store.path, "trainer-fsdp", rank_fingerprints=True)
    Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    keep("trainer-fsdp", whole(model.state_dict()))


def a_tape_falls_back_and_fingerprints_are_recomputed(store):
    def backward(model, number):
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    for make in (ddp, fsdp):
        (model, optimizer), ref, states = seeded(make), f"recomputed-{make.__name__}", {}
        with pytest.warns(UserWarning, match="several ranks cannot be taped"):
            recorder = record(store, ref, model, optimizer, codec="tape", fallback="fingerprint", snapshot_every=3)
        with recorder:
            for number in range(1, 6):
                optimizer.zero_grad()
                backward(model, number)
                optimizer.step()
                states[number] = own_state(model, optimizer)
        dist.barrier()
        for number in (2, 5):
            model, optimizer = seeded(make, 1)
            assert restore(store, f"{ref}@{number}", model, optimizer, recompute=backward).exact
            assert_equal_bits(own_state(model, optimizer), states[number])
        with pytest.raises(gradstore.ReplayError, match="than step 4 had"):
            restore(store, f"{ref}@5", model, optimizer, recompute=lambda model, _: loss_of(model).exp().backward())
        assert_equal_bits(own_state(model, optimizer), states[5])


SCENARIOS = (
    a_tape_falls_back_and_fingerprints_are_recomputed,
    ddp_restores,
    fsdp_restores_from_a_store_of_its_own,
    every_layout_restores_and_is_kept_for_gather,
    recording_adds_no_collective,
    faults_are_planted_on_rank_1,
    what_cannot_be_replayed_is_refused,
    a_model_without_a_wrapper_takes_the_users_word,
    a_group_records_and_restores_without_the_other_ranks,
    the_docs_python_runs,
    the_example_runs,
    hugging_faces_trainer_records_every_rank,
    hugging_faces_trainer_records_shards,
    lightning_records_every_rank,
    lightning_records_shards_and_resumes_from_its_checkpoint,
)

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(minutes=3))
    FOLDER, RANK = Path(sys.argv[1]), dist.get_rank()
    with gradstore.open(FOLDER / "shared") as shared:
        for scenario in SCENARIOS:
            scenario(shared)
            dist.barrier()
    dist.destroy_process_group()
