"""Faults planted in real recorded runs are located; healthy runs have none."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn, optim

import gradstore
from gradstore import tensorlogic as tl
from gradstore.torch import record
from tests.torch.loops import deep_network, loss_of, network

pytestmark = pytest.mark.usefixtures("one_thread")

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias", "4.weight", "4.bias"]


@pytest.fixture
def one_thread():
    """For networks this small, a second thread only waits for the first."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def train(store, ref, fault=None, at=9, adam=None, steps=14, **options):
    torch.manual_seed(0)
    model, batches = network(), list(torch.randn(steps + 2, 16, 8))
    optimizer = optim.AdamW(model.parameters(), **({"lr": 0.01} | (adam or {})))
    if fault == "initial":
        model[4].weight.data[2, 5] += 0.5
    if fault == "batch":
        batches[at], batches[at + 1] = batches[at + 1], batches[at]
    with record(store, ref, model, optimizer, **options):
        for step in range(1, steps + 1):
            now = fault if step == at else None
            if now == "edit":
                model[0].weight.data.clamp_(-0.1, 0.1)
            optimizer.zero_grad()
            (model(batches[step]) - batches[step][:, :3]).square().mean().backward()
            if now == "bit":
                model[4].weight.grad.view(torch.int32)[1, 2] ^= 1
            if now == "nan":
                model[1].bias.grad[3] = torch.nan
            if now == "no gradient":
                model[4].bias.grad = None
            if now == "rate":
                optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 2
            if now == "moment":
                optimizer.state[model[0].weight]["exp_avg"].zero_()
            if now == "buffer":
                model[1].running_mean += 1
            optimizer.step()


@pytest.mark.parametrize(
    ("fault", "step", "cause", "tensors"),
    [
        ("bit", 9, "gradients", ["4.weight"]),
        ("nan", 9, "gradients", ["1.bias"]),
        ("batch", 9, "gradients", NAMES),
        ("no gradient", 9, "gradients", ["4.bias"]),
        ("rate", 9, "settings", NAMES),
        ("initial", 0, "initial weights", ["4.weight"]),
        ("moment", 9, "update", ["0.weight"]),
        ("edit", 9, "edit", ["0.weight"]),
        ("buffer", 9, "buffers", ["1.running_mean"]),
    ],
)
def test_diverge_names_the_step_the_tensors_and_what_differed_first(store, reads, fault, step, cause, tensors):
    train(store, "good")
    train(store, "bad", fault, codec="fingerprint")
    reads.clear()
    found = tl.diverge(store, "good", "bad")
    assert (found.step, found.cause, found.tensors) == (step, cause, tensors)
    assert found.settings == ({"groups/0/lr": (0.01, 0.02)} if fault == "rate" else {})
    assert all(link.is_node for link in reads)


def test_diff_names_the_flipped_value_and_scan_the_nan(store):
    for fault in ("good", "bit", "nan"):
        train(store, fault, fault)
    [flipped] = tl.diff(store, "good@9", "bit@9")
    assert (flipped.name, flipped.first_index, flipped.differing) == ("4.weight", (1, 2), 1)
    first, *spread = tl.scan(store, "nan")
    assert (first.step, first.tensor, first.kind) == (9, "1.bias", "nonfinite")
    assert {(each.step, each.kind) for each in spread} == {(10, "nonfinite")}


def test_two_models_that_begin_alike_are_not_said_to_have_had_equal_weights(store):
    for depth in (1, 2):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(depth)))
        optimizer = optim.SGD(model.parameters())
        with record(store, f"depth{depth}", model, optimizer):
            model(torch.ones(3)).sum().backward()
            optimizer.step()
    found = tl.diverge(store, "depth1", "depth2")
    assert (found.step, found.tensors, found.cause) == (1, ["0.weight", "0.bias"], None)


def test_a_learning_rate_that_is_a_tensor_is_named_with_its_values(store):
    for fault in ("good", "rate"):
        train(store, fault, fault, adam={"lr": torch.tensor(2.0**-7)})
    assert str(tl.diverge(store, "good", "rate")).endswith("settings differ: groups/0/lr is 0.0078125 and 0.015625")


@pytest.mark.parametrize(("options", "step"), [({"every": 4}, 12), ({"names": "4.*"}, 9)], ids=str)
def test_a_partial_record_shows_the_step_and_claims_no_cause(store, options, step):
    train(store, "good")
    train(store, "same", **options)
    train(store, "bad", "batch", **options)
    found = tl.diverge(store, "good", "bad")
    assert (tl.diverge(store, "good", "same"), found.step, found.cause, found.agreed) == (None, step, None, 8)


@pytest.mark.parametrize(
    ("fault", "step", "cause"), [("rate", 9, "settings"), ("batch", 9, "gradients"), ("initial", 0, "initial weights")]
)
def test_a_tolerance_looks_past_a_fused_optimizers_rounding(store, fault, step, cause):
    adam = {"eps": 0.01}  # or Adam would blow the rounding noise in the bias before BatchNorm up to whole steps
    train(store, "plain", adam=adam)
    train(store, "fused", adam=adam | {"fused": True})
    train(store, "bad", fault, adam=adam | {"fused": True})
    assert tl.diverge(store, "plain", "fused").settings == {"groups/0/fused": (None, True)}
    assert tl.diff(store, "plain", "fused")
    assert tl.diverge(store, "plain", "fused", rtol=1e-4, atol=1e-5) is None
    found = tl.diverge(store, "plain", "bad", rtol=1e-4, atol=1e-5)
    assert (found.step, found.cause) == (step, cause)


def clipped_run(store, poison_at=(), spike_at=None, scaler=None, fused=None, steps=24, **options):
    model = deep_network()
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with record(store, "run", model, optimizer, scaler=scaler, **options) as recorder:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for half in range(2):
                model[3].armed = step in poison_at and not half
                with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                    loss = loss_of(model).float() * (1000 if step == spike_at else 1)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            recorder.log(loss=loss, unclipped=norm)


def test_backward_statistics_name_the_layer_although_clipping_spreads_the_nan(store):
    clipped_run(store, poison_at=[20], backward=True)
    findings = tl.scan(store, "run")
    assert all(tensor.nonfinite for tensor in store.info("run@20").tensors.values())
    assert [(each.step, each.tensor[0], each.origin) for each in findings] == [
        (20, layer, place == 0) for place, layer in enumerate("220055")
    ]
    assert "began here, and '5." in findings[0].message
    assert "after the backward pass" in findings[-1].message


def test_backward_statistics_show_a_spike_that_clipping_hides_and_leave_the_history_digest_alone(store, tmp_path):
    clipped_run(store, spike_at=20, backward=True)
    assert {(each.step, each.kind) for each in tl.scan(store, "run")} == {(20, "spike")}
    torch.manual_seed(0)
    with gradstore.open(tmp_path / "other") as other:
        clipped_run(other, spike_at=20)
        assert tl.scan(other, "run") == []
        assert other.info("run").history_digest == store.info("run").history_digest


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_name_their_layer_and_the_scalers_own_overflows_are_no_findings(store, fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=1000)
    clipped_run(store, poison_at=range(20, 24), scaler=scaler, fused=fused, backward=True, steps=26)
    columns, findings = tl.table(store, "run"), tl.scan(store, "run")
    skipped = [step for step, flag in zip(columns["step"], columns["skipped"], strict=True) if flag]
    assert (skipped[:2], skipped[-1]) == ([1, 2], 23)
    assert len({each.step for each in findings}) == 1
    assert 20 < findings[0].step < 23  # at first it looks like any overflow near the limit
    assert (findings[0].tensor[0], findings[0].origin, "skipped" in findings[0].message) == ("2", True, True)
    assert tl.scan(store, "run", all_overflows=True)[0].step == 1
    unscaled = np.linalg.norm([column[25] for name, column in columns.items() if name.endswith("/backward_norm")])
    assert unscaled == pytest.approx(columns["unclipped"][25], rel=1e-5)


def test_a_scaler_that_keeps_trying_higher_scales_is_healthy(store):
    clipped_run(store, scaler=torch.amp.GradScaler("cpu", growth_interval=3, growth_factor=64), steps=50, backward=True)
    assert sum(map(bool, tl.table(store, "run", start=10)["skipped"])) > 5
    assert tl.scan(store, "run") == []


def test_backward_statistics_cover_sparse_huge_and_unfrozen_gradients(store):
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "late": nn.Linear(4, 1, bias=False)})
    model.late.requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), lr=0)
    with record(store, "run", model, optimizer, backward=True):
        for scale in (1, 1, 1e25):
            optimizer.zero_grad()
            (model.late(model.table(torch.tensor([1, 1, 2]))).sum() * scale).backward()
            model.late.requires_grad_(True)
            optimizer.step()
    columns = tl.table(store, "run")
    for name in ("table.weight", "late.weight"):
        assert columns[f"{name}/backward_norm"][2] == pytest.approx(columns[f"{name}/norm"][2])
    assert tl.scan(store, "run") == []


@pytest.mark.parametrize(("batch", "rate"), [(32, 0.01), (4, 0.004)])
def test_a_healthy_run_on_real_data_has_no_findings(store, batch, rate):
    x, y = (torch.tensor(each) for each in load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = optim.Adam(model.parameters(), lr=rate)
    with record(store, "run", model, optimizer, codec="fingerprint", backward=True) as recorder:
        for _ in range(250):
            rows = torch.randint(len(x), (batch,))
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x[rows].float() / 16), y[rows])).backward()
            optimizer.step()
            recorder.log(loss=loss)
    assert tl.table(store, "run", start=200)["loss"].mean() < 0.7
    assert tl.scan(store, "run") == []
