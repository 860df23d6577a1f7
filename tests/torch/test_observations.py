"""What a step keeps of the model's inputs and modules, in loops of many shapes."""

import copy
import io
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradstore
from benchmarks.planted import WrongBackward
from gradstore import tensorlogic as tl
from gradstore.torch import inputs_at, record, record_all
from tests.helpers import hiding_the_heap


class Layer(nn.Linear):
    """It changes its output once `fault` is set."""

    fault = None

    def forward(self, x):
        return (self.fault or (lambda y: y))(super().forward(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared, self.last = Layer(4, 6), Layer(6, 6), Layer(6, 2)

    def forward(self, x):
        return self.last(self.shared(self.shared(self.first(x).relu_()).tanh()))


def batch(step, rows=5):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(step))


def plain(model, step, is_bad):
    model(batch(step)).square().mean().backward()


def run(store, ref, body=plain, make=Net, steps=3, optimizer=torch.optim.SGD, **options):
    """`body(model, step, is_bad)` computes the gradients. The run "bad" goes wrong at step 2."""
    torch.manual_seed(0)
    stepper = optimizer((model := make()).parameters(), lr=0.01)
    with record(store, ref, model, stepper, **options):
        for step in range(1, steps + 1):
            stepper.zero_grad()
            body(model, step, ref == "bad" and step >= 2)
            stepper.step()


def verdict(store, body, make=Net, **options):
    for ref in ("good", "bad"):
        run(store, ref, body, make, **options)
    found = tl.diverge(store, "good", "bad")
    assert found.step == 2
    return found.source, found.module, found.phase


def with_fault(name, fault, body=plain):
    def faulty(model, step, is_bad):
        model.get_submodule(name).fault = fault if is_bad else None
        body(model, step, is_bad)

    return faulty


def wrong_backward(y):
    return WrongBackward.apply(y, 2.0)


def test_the_rows_follow_the_order_of_execution_and_describe_the_real_tensors(store):
    outputs = []
    run(store, "run", lambda model, *_: (outputs.append(model(batch(0))), outputs[-1].sum().backward()), modules=True)
    rows = tl.observations(store, "run@3")
    order = ["first", "shared", "shared", "last", ""]
    assert [row.module for row in rows if row.kind == "output"] == order
    assert [row.module for row in rows if row.kind == "output gradient"] == order[::-1]
    result, gradient = (next(r for r in rows if r[:2] == (kind, "")) for kind in ("output", "output gradient"))
    assert (result.spec, result.norm) == ("float32[5, 2]", pytest.approx(outputs[-1].norm().item()))
    assert (gradient.mean, gradient.phase) == (1, "loss")
    with pytest.raises(gradstore.NotFoundError, match="no observations"):
        tl.observations(store, "run@0")


def test_observing_changes_neither_the_run_nor_the_model_nor_pytorch(store):
    before = nn.Module.__call__, torch.autograd.backward

    def body(model, step, is_bad):
        plain(model, step, is_bad)
        torch.save(copy.deepcopy(model), file := io.BytesIO())
        assert b"gradstore" not in file.getvalue()

    for ref, options in (("off", {"inputs": False}), ("on", {}), ("all", {"modules": True})):
        run(store, ref, body, **options)
    assert len({store.info(ref).history_digest for ref in store.refs}) == 1
    assert "observations" not in store.info("off").attachments
    assert (nn.Module.__call__, torch.autograd.backward) == before


def test_runs_without_observations_compare_as_before_and_are_told_what_to_record(store):
    assert verdict(store, with_fault("last", torch.sin), inputs=False) == (None, None, None)
    assert "inputs=True" in tl.diverge(store, "good", "bad").message


def test_the_second_call_of_a_module_is_told_from_the_first(store):
    def body(model, step, is_bad):
        factors = iter([1, 1 + is_bad])
        model.shared.fault = lambda y: y * next(factors)
        plain(model, step, is_bad)

    assert verdict(store, body, modules=True) == ("computation", "shared", "forward")
    assert "call 2 of the step" in tl.diverge(store, "good", "bad").message


def test_a_later_micro_batch_is_seen(store):
    def body(model, step, is_bad):
        for part in range(3):
            plain(model, 10 * step + part + (is_bad and part == 2), is_bad)

    assert verdict(store, body) == ("data", None, None)
    assert "call 3 of the step" in tl.diverge(store, "good", "bad").message


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("fault", "phase"), [(torch.sin, "forward"), (wrong_backward, "backward")])
def test_checkpointing_in_one_run_alone_does_not_move_the_blame(store, reentrant, fault, phase):
    class Checkpointed(Net):
        def forward(self, x):
            middle, h = lambda h: self.shared(h.tanh()).cos(), self.first(x)
            return self.last(checkpoint(middle, h, use_reentrant=reentrant) if self.saves_memory else middle(h))

    def body(model, step, is_bad):
        model.saves_memory = is_bad
        plain(model, step, is_bad)

    culprit = "first" if phase == "backward" else "last"  # so that the checkpointed part comes before it
    assert verdict(store, with_fault(culprit, fault, body), Checkpointed, modules=True)[1:] == (culprit, phase)


@dataclass
class Pair:
    left: torch.Tensor
    more: dict


class Graph:
    def __init__(self, x):
        self._store = {"x": x}


class CallableGraph(Graph):
    def __call__(self):
        return iter(self._store)


class Nested(Net):
    def forward(self, *, given):
        x = given._store["x"] if isinstance(given, Graph) else torch.as_tensor(given["rows"][0])
        return Pair(self.first(x), {"deep": [None, (self.last(self.shared(self.first(x))),)]})


@pytest.mark.parametrize(
    "wrap",
    [Graph, CallableGraph, lambda x: {"rows": [x]}, lambda x: {"rows": [x.numpy()]}, lambda x: {"rows": [x.tolist()]}],
)
def test_inputs_are_found_wherever_they_are_nested(store, wrap):
    def body(model, step, is_bad):
        model(given=wrap(batch(step + is_bad))).more["deep"][1][0].sum().backward()

    assert verdict(store, body, Nested) == ("data", None, None)


def test_a_nested_output_gets_its_gradient_observed(store):
    def body(model, step, is_bad):
        (model(given=Graph(batch(step))).more["deep"][1][0].sum() * (1 + is_bad)).backward()

    assert verdict(store, body, Nested, modules=True) == ("computation", None, "loss")


def test_an_input_that_cannot_be_hashed_leaves_the_source_unknown(store):
    class Lazy(Net):
        def forward(self, rows):
            return super().forward(next(rows))

    assert verdict(store, lambda m, step, bad: m(iter([batch(step + bad)])).sum().backward(), Lazy)[0] is None
    assert "list_iterator that cannot be hashed" in tl.diverge(store, "good", "bad").message


def test_evaluations_unused_generators_and_keywords_are_not_blamed(store):
    def body(model, step, is_bad):
        if is_bad:
            torch.manual_seed(7), random.seed(7), np.random.seed(7)
            model(torch.randn(3, 4))
            with torch.no_grad():
                model(torch.randn(3, 4))
        (model(x=batch(step)) if is_bad else model(batch(step))).square().mean().backward()

    assert verdict(store, with_fault("last", torch.sin, body))[0] == "computation"


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
@pytest.mark.parametrize("is_in_model", [True, False])
def test_each_global_generator_is_followed_in_the_model_and_in_the_loss(store, draw, is_in_model):
    def body(model, step, is_bad):
        torch.manual_seed(is_bad), random.seed(is_bad), np.random.seed(is_bad)
        model.last.fault = (lambda y: y * draw()) if is_in_model else None
        (model(batch(step)).sum() * (1 if is_in_model else draw())).backward()

    assert verdict(store, body)[0] == "random"


def test_another_dropout_rate_is_not_taken_for_another_seed(store):
    body = with_fault("first", lambda y: functional.dropout(y, 0.5))
    assert verdict(store, body)[0] == "computation"


@pytest.mark.parametrize(
    ("changes_data", "modules", "expected"),
    [(True, False, ("data", None)), (False, False, (None, None)), (False, True, ("computation", "first"))],
)
def test_features_from_a_frozen_part_are_not_called_data_on_a_guess(store, changes_data, modules, expected):
    def body(model, step, is_bad):
        model.first.fault = torch.sin if is_bad and not changes_data else None
        with torch.no_grad():
            features = model.first(batch(step + (is_bad and changes_data)))
        model.last(features * 2).sum().backward()

    assert verdict(store, body, modules=modules)[:2] == expected


def test_a_target_that_the_model_computes_is_not_called_data_on_a_guess(store):
    def body(model, step, is_bad):
        with torch.no_grad():
            model.last.fault = torch.sin if is_bad else None
            target = model(batch(step + 9))
        model.last.fault = None
        functional.mse_loss(model(batch(step)), target).backward()

    assert verdict(store, body)[0] != "data"


def test_an_input_of_a_teacher_that_differs_leaves_the_source_unknown(store):
    def body(model, step, is_bad):
        with torch.no_grad():
            teacher = model.first(batch(step + is_bad))
        (model.shared(torch.ones(5, 6)) * teacher).sum().backward()

    assert verdict(store, body)[0] != "computation"


@pytest.mark.parametrize("codec", ["fingerprint", "tape"])
def test_labels_of_a_loss_of_ones_own_are_doubted_without_tapes_and_found_with_them(tmp_path, codec):
    def body(model, step, is_bad):
        labels = torch.from_numpy(np.full((5, 2), step + is_bad, np.float32))
        (model(batch(step)) - labels / 2).square().mean().backward()

    with gradstore.open(tmp_path, trust_tapes=True) as store:
        found = verdict(store, body, codec=codec, modules=True)
        assert found == (("data", None, None) if codec == "tape" else ("computation", None, "loss"))
        assert "labels" in tl.diverge(store, "good", "bad").message.lower()


def test_what_differed_before_without_any_effect_does_not_hide_the_cause(store):
    class Flagged(Net):
        def forward(self, x, use_cache):
            return super().forward(x)

    for ref in ("good", "bad"):

        def body(model, step, is_bad, ref=ref):
            model(batch(step), use_cache=ref == "bad").sum().backward()
            random.seed(ref), random.random()

        run(store, ref, with_fault("shared", wrong_backward, body), Flagged)
    found = tl.diverge(store, "good", "bad")
    assert found.source == "computation"
    assert "'use_cache' is False in good and True in bad" in found.message


@pytest.mark.parametrize(
    ("draw", "fault", "expected"),
    [
        (lambda: torch.rand(()), None, ("random", None)),
        (random.random, None, (None, None)),
        (random.random, wrong_backward, ("computation", "shared")),
    ],
)
def test_a_draw_after_the_backward_pass_counts_only_if_nothing_differed_before_it(store, draw, fault, expected):
    def body(model, step, is_bad):
        torch.manual_seed(is_bad), random.seed(is_bad)
        plain(model, step, is_bad)
        model.first.bias.grad += draw()

    assert verdict(store, with_fault("shared", fault, body), modules=True)[:2] == expected


@pytest.mark.parametrize("forgets", [False, True])
def test_old_gradients_count_only_for_the_optimizer_whose_backward_pass_follows(store, forgets):
    for ref in ("good", "bad"):
        torch.manual_seed(0)
        model = Net()
        critic, actor = (torch.optim.SGD(each.parameters()) for each in (model.last, model.first))
        with record(store, ref, model, [critic, actor]):
            for step in (1, 2):
                model.shared.fault = torch.sin if ref == "bad" and step == 2 and not forgets else None
                if ref == "good":
                    actor.zero_grad()
                for optimizer in (critic, actor):
                    if not (forgets and ref == "bad" and step == 2 and optimizer is actor):
                        optimizer.zero_grad()
                    plain(model, step, False)
                    optimizer.step()
    assert ("bad did not clear" in tl.diverge(store, "good", "bad").message) == forgets


def test_another_rate_of_the_first_optimizer_is_not_blamed_on_the_modules_that_it_trains(store):
    for ref in ("good", "bad"):
        torch.manual_seed(0)
        model = Net()
        optimizers = [torch.optim.SGD(each.parameters()) for each in (model.last, model.first)]
        optimizers[0].param_groups[0]["lr"] = 0.2 if ref == "bad" else 0.1
        with record(store, ref, model, optimizers, modules=True):
            for optimizer in optimizers:
                model.zero_grad(), plain(model, 1, False), optimizer.step()
    found = tl.diverge(store, "good", "bad")
    assert (found.cause, found.module, list(found.settings)) == ("settings", None, ["groups/0/lr"])


def test_a_detached_branch_is_not_called_data(store):
    def body(model, step, is_bad):
        left, right = model(batch(step)), model(batch(step + 9))
        ((left.detach() if is_bad else left) * right).sum().backward()

    assert verdict(store, body) == (None, None, None)
    assert "is 2 in good and 1 in bad" in tl.diverge(store, "good", "bad").message


def test_an_input_that_the_caller_detaches_is_blamed_on_the_caller(store):
    class Branching(Net):
        def forward(self, x):
            h = self.first(x)
            return self.last(h + self.shared(h.detach() if self.detaches else h))

    def body(model, step, is_bad):
        model.detaches = is_bad
        plain(model, step, is_bad)

    assert verdict(store, body, Branching, modules=True) == ("computation", "", "backward")


def test_another_gradient_penalty_is_blamed_on_the_loss(store):
    def body(model, step, is_bad):
        output = model(x := batch(step).requires_grad_()).sum()
        (output + (1 + is_bad) * torch.autograd.grad(output, x, create_graph=True)[0].square().sum()).backward()

    assert verdict(store, body, modules=True) == ("computation", None, "loss")


def test_tapes_do_not_blame_the_first_layer_for_what_happened_to_its_input(tmp_path):
    class Scaling(Net):
        def forward(self, x):
            return super().forward(x / self.scale)

    def body(model, step, is_bad):
        model.scale = 2 + is_bad
        model(torch.from_numpy(np.full((5, 4), step, np.float32))).sum().backward()

    with gradstore.open(tmp_path, trust_tapes=True) as store:
        assert verdict(store, body, Scaling, codec="tape") == ("computation", None, None)
        assert tl.diverge(store, "good", "bad").operator is None


def test_a_gradient_changed_after_the_backward_pass_blames_no_module(store):
    def body(model, step, is_bad):
        plain(model, step, is_bad)
        model.first.bias.grad *= 1 + is_bad

    assert verdict(store, body, modules=True) == ("computation", None, None)
    assert "clipping" in tl.diverge(store, "good", "bad").message


def test_switches_around_the_forward_pass_and_the_thread_count_are_named(store):
    def body(model, step, is_bad):
        torch.set_num_threads(1 + is_bad)
        with nn.attention.sdpa_kernel(
            [nn.attention.SDPBackend.MATH] + [nn.attention.SDPBackend.FLASH_ATTENTION] * is_bad
        ):
            plain(model, step, is_bad)

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        verdict(store, with_fault("last", torch.sin, body))
    finally:
        torch.set_num_threads(threads)
    assert tl.diverge(store, "good", "bad").environment == {"threads": (1, 2), "flash attention": (False, True)}


@pytest.mark.parametrize("changes_data", [True, False])
def test_a_compiled_model_stays_one_graph_and_shows_its_inputs_but_no_module(store, changes_data):
    graphs, compiled = [], {}

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def body(model, step, is_bad):
        if model not in compiled:
            torch.compiler.reset()
            compiled[model] = torch.compile(model, backend=backend, fullgraph=True)
        model.last.fault = torch.sin if is_bad and not changes_data else None
        plain(compiled[model], step + (is_bad and changes_data), is_bad)

    with warnings.catch_warnings(action="error", category=UserWarning):
        found = verdict(store, body, modules=True)
    assert found == (("data", None, None) if changes_data else ("computation", None, "forward"))
    assert changes_data or "torch.compile" in tl.diverge(store, "good", "bad").message
    assert len(graphs) == 2 + (not changes_data)


def test_a_compiled_step_function_leaves_the_source_unknown(store):
    torch.compiler.reset()
    step_function = torch.compile(lambda model, x: model(x).sum().backward(), backend="eager")
    assert verdict(store, lambda model, step, is_bad: step_function(model, batch(step + is_bad)))[0] is None
    assert "compiled function" in tl.diverge(store, "good", "bad").message


def test_a_script_that_knows_nothing_of_gradstore_has_its_first_step_observed(store):
    for ref in ("good", "bad"):
        with hiding_the_heap(), record_all(store, ref, notify=lambda _: None, modules=True):
            torch.manual_seed(0)
            optimizer = torch.optim.SGD((model := Net()).parameters())
            with_fault("shared", wrong_backward)(model, 1, ref == "bad")
            optimizer.step()
        del model, optimizer
    found = tl.diverge(store, "good", "bad")
    assert (found.step, found.module, found.phase) == (1, "shared", "backward")


def test_a_mask_of_infinities_is_not_where_a_nan_began(store):
    class Attend(nn.Module):
        def forward(self, x, mask):
            return (x + mask).softmax(-1)

    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.attend = Attend()

        def forward(self, x):
            return self.last(self.attend(self.first(x), torch.tensor([0, 0, 0, 0, 0, -torch.inf])))

    def body(model, step, is_bad):
        model.last.fault = lambda y: y / 0
        plain(model, step, is_bad)

    run(store, "run", body, Masked, modules=True)
    assert (tl.scan(store, "run")[0].module, tl.scan(store, "run")[0].phase) == ("last", "forward")


def test_masked_logits_that_get_a_nan_are_where_it_began(store):
    def body(model, step, is_bad):
        mask = torch.zeros(5, 2).index_fill(1, torch.tensor(1), -torch.inf)
        mask[0, 0] = torch.nan if is_bad else 0
        model.last.fault = lambda y: y + mask
        model(batch(step)).softmax(-1).square().sum().backward()

    run(store, "bad", body, modules=True)
    assert (tl.scan(store, "bad")[0].module, tl.scan(store, "bad")[0].phase) == ("last", "forward")


def test_at_the_first_step_infinities_that_leave_the_loss_finite_are_passed_over(store):
    def body(model, step, is_bad):
        model.first.fault = lambda y: WrongBackward.apply(y, torch.nan)
        model.last.fault = lambda y: y + torch.tensor([0, -torch.inf])
        model(batch(step)).softmax(-1).sum().backward()

    run(store, "run", body, steps=1, modules=True)
    assert (tl.scan(store, "run")[0].module, tl.scan(store, "run")[0].phase) == ("first", "backward")


def test_a_nan_from_a_step_that_is_not_recorded_gets_no_module(store):
    body = with_fault("last", lambda y: WrongBackward.apply(y, torch.nan))
    run(store, "bad", body, every=3, modules=True)
    first = tl.scan(store, "bad")[0]
    assert (first.step, first.module, first.phase) == (3, None, None)


def test_a_keyword_input_of_nothing_but_nans_is_not_taken_for_a_mask(store):
    run(store, "run", lambda model, *_: model(x=batch(0) * torch.nan).sum().backward(), steps=1)
    assert "came with the data" in tl.scan(store, "run")[0].message


def test_a_float16_overflow_is_placed_in_the_backward_pass(store):
    def body(model, step, is_bad):
        model.shared.fault = lambda y: WrongBackward.apply(y, 1e7 if is_bad else 1.0)
        with torch.autocast("cpu", torch.float16):
            model(batch(step)).float().sum().backward()

    run(store, "bad", body, modules=True)
    first = tl.scan(store, "bad")[0]
    assert (first.step, first.module, first.phase) == (2, "shared", "backward")


def test_observations_outlive_expiry(store):
    verdict(store, with_fault("first", torch.sin), modules=True, snapshot_every=3)
    for ref in ("good", "bad"):
        store.expire(ref, keep_last=1)
    store.gc()
    assert store.info("bad@2").expired
    assert tl.diverge(store, "good", "bad").module == "first"


def test_weights_that_drift_after_rounded_gradients_are_not_blamed_on_the_update(store):
    def body(model, step, is_bad):
        plain(model, step, is_bad)
        model.last.bias.grad.fill_(1e-7 if is_bad else -1e-7)

    for ref in ("good", "bad"):
        run(store, ref, body, optimizer=torch.optim.Adam)
    found = tl.diverge(store, "good", "bad", rtol=1e-4, atol=1e-5)
    assert (found.step, found.cause, found.tensors, found.source) == (2, "gradients", ["last.bias"], None)
    assert "differed within it since step 2" in found.message


def rounded(model, step, is_bad):
    with torch.autocast("cpu", torch.bfloat16):
        plain(model, step, is_bad)


def test_with_noise_nothing_passes_unjudged_in_silence(store):
    run(store, "good"), run(store, "honest", rounded)
    run(store, "some", rounded, names="first.*", snapshot_every=1), run(store, "seldom", rounded, every=3)
    run(store, "other", rounded, lambda: nn.Linear(4, 2)), run(store, "lossy", rounded, codec="sign")
    for noise, words in (("some", "no finite value for 'shared.weight'"), ("seldom", "lacks 2"), ("lossy", "no exact")):
        with pytest.warns(UserWarning, match=words):
            assert tl.diverge(store, "good", "honest", noise=noise) is None
    with pytest.raises(gradstore.InvalidInputError, match="no tensor in common"):
        tl.diverge(store, "good", "honest", noise="other")


def test_a_step_in_which_the_noise_run_overflowed_is_judged_by_its_earlier_errors(store):
    def overflowing(model, step, is_bad):
        rounded(model, step, is_bad)
        model.last.bias.grad *= torch.inf if step == 2 else 1

    run(store, "good"), run(store, "noise", overflowing), run(store, "bad", with_fault("last", wrong_backward, rounded))
    assert "last.bias" in tl.diverge(store, "good", "bad", noise="noise").tensors


def test_with_noise_a_wrong_update_is_blamed_and_the_limits_of_the_noise_run_are_told(store):
    class Hasty(torch.optim.SGD):
        def step(self):
            super().step()
            super().step()

    run(store, "good"), run(store, "noise", rounded, steps=2), run(store, "hasty", rounded, optimizer=Hasty)
    found = tl.diverge(store, "good", "hasty", noise="noise")
    assert (found.step, found.cause) == (1, "update")
    run(store, "honest", rounded)
    with pytest.warns(UserWarning, match="noise ends at step 2"):
        assert tl.diverge(store, "good", "honest", noise="noise") is None
    with pytest.warns(UserWarning, match="shows no rounding error"):
        assert tl.diverge(store, "good", "honest", noise="good").step == 1
    run(store, "wild", lambda model, step, is_bad: plain(model, step + 50, is_bad))
    with pytest.warns(UserWarning, match="nothing can stand out"):
        assert tl.diverge(store, "good", "honest", noise="wild") is None
    with pytest.raises(gradstore.InvalidInputError, match="rules out rtol"):
        tl.diverge(store, "good", "honest", noise="noise", rtol=0.1)


def test_a_taped_step_gives_its_batch_back_without_trust(store):
    data, labels, weights = batch(0, 1000), torch.arange(1000) % 2, torch.rand(1000)

    def body(model, step, is_bad):
        model(data[:7])  # an evaluation
        for rows in (slice(step, step + 5), slice(500 + step, 505 + step)):
            (
                functional.cross_entropy(model(x=data[rows]), labels[rows], reduction="none") * weights[rows]
            ).sum().backward()

    run(store, "run", body, codec="tape")
    found = inputs_at(store, "run@2")
    expected = {"x": data, "target": labels, "other": weights}
    assert sorted(found) == sorted([*expected, *(f"{name}#2" for name in expected)])
    for name, whole in expected.items():
        assert torch.equal(found[name], whole[2:7])
        assert torch.equal(found[f"{name}#2"], whole[502:507])
    run(store, "untaped")
    with pytest.raises(gradstore.NoPayloadError, match="has no tape"):
        inputs_at(store, "untaped@2")


def test_a_batch_that_the_tape_computes_needs_trust_and_is_as_the_model_received_it(store):
    batches = []

    def body(model, step, is_bad):
        for _ in range(2):
            batches.append((x := torch.randn(5, 4)).clone())
            model(x).sum().backward()

    def make():
        return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2), nn.Dropout(0.5))

    run(store, "run", body, make, codec="tape")
    with pytest.raises(gradstore.NoPayloadError, match="trust_tapes"):
        inputs_at(store, "run@3")
    with gradstore.open(store.path, "r", trust_tapes=True) as trusted:
        assert torch.equal(torch.stack(list(inputs_at(trusted, "run@3").values())), torch.stack(batches[-2:]))
