"""Runs that are recorded on a device restore and audit exactly, or the recorder warns at once."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradstore
from gradstore import tensorlogic as tl
from gradstore.torch import audit, record, restore, weights_at
from tests.torch.loops import (
    assert_equal_bits,
    assert_restores,
    build,
    deep_network,
    forge,
    loss_of,
    network,
    optimizer_cases,
    plain_step,
    state_of,
    train_built,
    watch,
)

CASES = optimizer_cases(
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.float32, {"foreach": False}),
    (torch.float32, {"fused": True}),
    (torch.bfloat16, {"fused": True}),
    (torch.float32, {"capturable": True}),
)


def adamw(device, model=None, **options):
    model = (model or network()).to(device)
    return model, optim.AdamW(model.parameters(), **{"lr": 0.01} | options)


def devices_in(optimizer):
    """The device of each tensor among the settings and the state, by its key."""
    places = [*optimizer.param_groups, *optimizer.state.values()]
    return {(key, each.device) for place in places for key, each in place.items() if isinstance(each, torch.Tensor)}


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "dtype", "flags"), CASES)
def test_every_optimizer_of_torch_optim(store, device, kind, dtype, flags):
    try:
        train_built(*build(kind, dtype, flags, device), 1)
    except RuntimeError as error:
        pytest.skip(f"PyTorch cannot train so: {error}")
    model, optimizer = build(kind, dtype, flags, device)
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, snapshot_every=10):
        train_built(model, optimizer, 12)
    assert_restores(store, lambda: build(kind, dtype, flags, device), states, [0, 9, 12])
    assert_equal_bits(weights_at(store, "run@9"), states[9]["model"])
    restore(store, "run", *(fresh := build(kind, dtype, flags, device)))
    assert devices_in(fresh[1]) == devices_in(optimizer)


@pytest.mark.parametrize("flag", ["fused", pytest.param("capturable", marks=pytest.mark.cuda)])
def test_a_resumed_run_goes_on_to_the_same_bits_with_dropout_and_a_rate_on_the_device(store, device, flag):
    def make():
        model, optimizer = adamw(device, lr=torch.tensor(0.01, device=device), **{flag: True})
        return model, optimizer, {"scheduler": optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)}

    def train(ref, model, optimizer, extra, steps, **options):
        with record(store, ref, model, optimizer, extra=extra, snapshot_every=5, **options):
            for _ in range(steps):
                plain_step(model, optimizer)
                extra["scheduler"].step()
        return state_of(model, optimizer), store.info(ref).history_digest

    expected, digest = train("run", *make(), 9)
    torch.manual_seed(1)
    model, optimizer, extra = make()
    restore(store, "run@5", model, optimizer, extra=extra)
    assert optimizer.param_groups[0]["lr"].device == device
    state, resumed_digest = train("run", model, optimizer, extra, 4, start_step=5, rewind=True)
    assert_equal_bits(state, expected)
    assert resumed_digest == digest
    assert audit(store, "run").replayed == 9


def test_a_generator_on_the_device_is_restored_as_an_extra(store, device):
    model, optimizer = adamw(device)
    generator = torch.Generator(device)
    with record(store, "run", model, optimizer, extra={"noise": generator}):
        torch.rand(5, device=device, generator=generator)
        plain_step(model, optimizer)
    expected = torch.rand(5, device=device, generator=generator)
    restore(store, "run", model, optimizer, extra={"noise": generator})
    assert torch.equal(torch.rand(5, device=device, generator=generator), expected)


@pytest.mark.parametrize("codec", ["lossless", "fingerprint"])
def test_recording_leaves_the_results_unchanged(store, device, codec):
    def train(recorder_of):
        torch.manual_seed(0)
        model, optimizer = adamw(device)
        with recorder_of(model, optimizer):
            train_built(model, optimizer, 5)
        return state_of(model, optimizer), torch.rand(3, device=device)

    recorded = train(lambda *live: record(store, "run", *live, codec=codec, backward=True))
    assert_equal_bits(recorded, train(lambda *_: torch.enable_grad()))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_overflows(store, device, fused):
    model, optimizer = adamw(device, fused=fused)
    scaler, states = torch.amp.GradScaler(device.type, init_scale=64), [state_of(model, optimizer)]
    with record(store, "run", model, optimizer, scaler=scaler, extra={"scaler": scaler}) as recorder:
        for step in range(1, 7):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = loss_of(model)
            scaler.scale(loss * (1e38 if step in (1, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.log(loss=loss)
            states.append(state_of(model, optimizer))
    metas = [store.info(f"run@{step}").meta for step in range(1, 7)]
    assert [step for step, meta in enumerate(metas, 1) if meta.get("skipped")] == [1, 4]
    assert [meta["loss_scale"] for meta in metas] == [64, 32, 32, 32, 16, 16]
    assert metas[-1]["loss"] == loss.item()
    assert_restores(store, lambda: adamw(device, fused=fused), states, [1, 4, 6])


@pytest.mark.parametrize("codec", ["lossless", "fingerprint"])
def test_scan_names_the_layer_in_which_a_nan_began(store, device, codec):
    model, optimizer = adamw(device, deep_network())
    with record(store, "run", model, optimizer, codec=codec, backward=True):
        for step in range(1, 5):
            model[3].armed = step == 3
            plain_step(model, optimizer)
    first = tl.scan(store, "run")[0]
    assert (first.step, first.tensor.split(".")[0], first.origin) == (3, "2", True)


def test_edited_weights_are_kept(store, device):
    model, optimizer = adamw(device)
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer):
        for step in range(1, 5):
            if step == 3:
                model[0].weight.data.clamp_(-0.1, 0.1)
            plain_step(model, optimizer)
    assert list(store.get("run@3", attachment="edits")) == ["0.weight"]
    assert_restores(store, lambda: adamw(device), states, [4], allow_edits=True)


@pytest.mark.parametrize("fused", [False, True])
def test_channels_last(store, device, fused):
    def make():
        return adamw(device, nn.Conv2d(5, 7, 3).to(memory_format=torch.channels_last), fused=fused)

    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, snapshot_every=3):
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(2, 5, 6, 6, device=device)).square().mean().backward()
            optimizer.step()
    assert_restores(store, make, states, [2, 5])


@pytest.mark.cuda
def test_a_model_on_two_kinds_of_device(store, device):
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3, device=device))
        return model, optim.AdamW(model.parameters())

    model, optimizer = make()
    states = watch(model, optimizer)
    with record(store, "run", model, optimizer, snapshot_every=3):
        for _ in range(5):
            optimizer.zero_grad()
            model[1](model[0](torch.randn(4, 8)).to(device)).square().mean().backward()
            optimizer.step()
    assert_restores(store, make, states, [2, 5])


@pytest.mark.cuda
def test_a_model_on_the_cpu_is_restored_by_a_replay_on_the_gpu(store, device):
    model, optimizer = adamw(device, fused=True)
    with record(store, "run", model, optimizer):
        train_built(model, optimizer, 20)
    on_cpu = network()
    assert restore(store, "run", on_cpu).exact
    assert_equal_bits(on_cpu.state_dict(), model.state_dict())


@pytest.mark.cuda
def test_a_replay_sets_the_recorded_matmul_precision_and_puts_it_back(store, device):
    model = nn.Linear(256, 256, device=device)
    optimizer = optim.Adafactor(model.parameters(), foreach=False)
    torch.set_float32_matmul_precision("high")
    try:
        with record(store, "run", model, optimizer):
            for _ in range(3):
                model(torch.randn(64, 256, device=device)).square().mean().backward()
                optimizer.step()
    finally:
        torch.set_float32_matmul_precision("highest")
    seen = []
    with register_optimizer_step_pre_hook(lambda *_: seen.append(torch.backends.cuda.matmul.allow_tf32)):
        assert audit(store, "run").ok
    assert (seen, torch.get_float32_matmul_precision()) == ([True] * 3, "highest")


def train_sparse(store, device, kind, **options):
    """Many rows repeat, so that the order of a sum shows."""
    model = nn.Embedding(20, 64, sparse=True, device=device)
    optimizer = kind(model.parameters(), lr=0.01, **options)
    with record(store, "run", model, optimizer):
        for _ in range(5):
            optimizer.zero_grad()
            rows = model(torch.randint(20, (20_000,), device=device))
            (rows * torch.randn_like(rows)).sum().backward()
            optimizer.step()


@pytest.mark.cuda
def test_sparse_sgd_is_warned_of_and_restore_and_audit_name_the_switch(store, device):
    with pytest.warns(UserWarning, match="SGD adds the repeated rows.*use_deterministic_algorithms") as caught:
        train_sparse(store, device, optim.SGD)
    assert len(caught) == 1
    with pytest.raises(gradstore.InvalidInputError, match="use_deterministic_algorithms"):
        weights_at(store, "run")
    assert "use_deterministic_algorithms" in audit(store, "run").message


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_sgd_is_exact_with_deterministic_algorithms(store, device, deterministic, momentum):
    train_sparse(store, device, optim.SGD, momentum=momentum)
    torch.use_deterministic_algorithms(False)
    assert audit(store, "run").ok


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.SparseAdam])
def test_optimizers_that_coalesce_sparse_gradients_are_exact(store, device, kind):
    train_sparse(store, device, kind)
    assert audit(store, "run").ok


def audit_gather(store, device):
    """The backward pass of `gather` adds with atomics."""

    def backward(model, step):
        generator = torch.Generator(device).manual_seed(step)
        values = model.weight[0].gather(0, torch.randint(8, (100_000,), device=device, generator=generator))
        (values * torch.randn(100_000, device=device, generator=generator)).sum().backward()

    model, optimizer = adamw(device, nn.Linear(8, 1, bias=False))
    with record(store, "run", model, optimizer):
        for step in range(1, 4):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
    torch.use_deterministic_algorithms(False)
    return audit(store, "run", model=copy.deepcopy(model), recompute=backward)


def test_an_audit_recomputes_gradients_on_the_device(store, device, deterministic):
    report = audit_gather(store, device)
    assert (report.ok, report.exact, report.recomputed) == (True, True, 3)


@pytest.mark.cuda
def test_an_audit_says_when_its_backward_pass_needs_deterministic_algorithms(store, device):
    report = audit_gather(store, device)
    assert report.kind == "environment"
    assert "use_deterministic_algorithms" in report.message


@pytest.mark.cuda
def test_an_audit_says_when_its_backward_pass_ran_on_another_device(store, device):
    """The update is replayed on the GPU, and only the backward pass of step 2 runs on the CPU."""

    def backward(model, step):
        inputs = torch.randn(4096, 64, generator=torch.Generator().manual_seed(step))
        model(inputs.to(model.weight.device)).square().mean().backward()

    model, optimizer = adamw(device, nn.Linear(64, 64, bias=False))
    with record(store, "run", model, optimizer):
        for step in (1, 2):
            optimizer.zero_grad()
            backward(model, step)
            optimizer.step()
    report = audit(store, "run", model=copy.deepcopy(model).cpu(), recompute=backward, sample=[2])
    assert (report.step, report.kind) == (2, "environment")
    assert f"GPU was {torch.cuda.get_device_name(device)} and is None" in report.message


def test_an_audit_finds_a_forged_gradient(store, device):
    model, optimizer = adamw(device)
    with record(store, "run", model, optimizer):
        train_built(model, optimizer, 4)
    forge(store, 3, lambda gradients, _: gradients.update({"0.weight": -gradients["0.weight"]}))
    report = audit(store, "forged")
    assert (report.step, report.tensor, report.kind) == (3, "0.weight", "update")


@pytest.mark.cuda
def test_the_devices_index_is_recorded_and_a_missing_device_is_replaced(store, device):
    model, optimizer = adamw(device)
    with record(store, "run", model, optimizer):
        train_built(model, optimizer, 3)
    assert store.get("run@0", attachment="environment")["layouts"]["0.weight"][0] == "cuda:0"

    def renumber(_, attachments):
        layouts = attachments["environment"]["layouts"]
        layouts |= dict.fromkeys(layouts, ("cuda:37", None))

    forge(store, 0, renumber)
    assert_equal_bits(weights_at(store, "forged"), model.state_dict())


@pytest.mark.cuda
def test_a_loop_on_a_stream_of_its_own(store, device):
    """The stream is kept busy, so that a read on any other stream would see old values."""
    with torch.cuda.stream(torch.cuda.Stream()):
        model, optimizer = adamw(device)
        states = watch(model, optimizer)
        optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(50_000_000))
        with record(store, "run", model, optimizer, snapshot_every=4):
            for _ in range(6):
                torch.cuda._sleep(50_000_000)
                plain_step(model, optimizer)
        assert_restores(store, lambda: adamw(device), states, [3, 6])


def test_workers_of_a_data_loader_are_forked_while_steps_are_written(store, device):
    model, optimizer = adamw(device)
    loader = torch.utils.data.DataLoader(
        torch.randn(32, 8), 8, num_workers=1, pin_memory=device.type == "cuda", multiprocessing_context="fork"
    )
    warnings.filterwarnings("ignore", ".*fork")
    with record(store, "run", model, optimizer):
        for batch in (batch for _ in range(3) for batch in loader):
            optimizer.zero_grad()
            model(batch.to(device, non_blocking=True)).square().mean().backward()
            optimizer.step()
    assert audit(store, "run").replayed == 12


def test_put_takes_tensors_on_the_device(store, device):
    square = torch.randn(300, 300, device=device)
    value = {"plain": square, "strided": square.T[::2], "half": square.bfloat16(), "sparse": square.relu().to_sparse()}
    assert_equal_bits(store.get(store.put(value), framework="torch"), {key: each.cpu() for key, each in value.items()})
