"""What a tape holds, when it is checked, and when a step falls back."""

import copy
import gc
import itertools
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import gradstore
from gradstore.torch import audit, compat, record, record_all, restore, weights_at
from gradstore.torch.tape import interpreter
from tests.helpers import hiding_the_heap
from tests.torch.loops import assert_equal_bits, loss_of, mlp, network, plain_step
from tests.torch.tape.runs import adam, assert_same_run, letters, record_both

pytestmark = pytest.mark.filterwarnings("error::UserWarning:gradstore")


def step_with(loss=loss_of, before_update=lambda model: None, after_update=lambda model: None):
    def step(model, optimizer):
        optimizer.zero_grad()
        loss(model).backward()
        before_update(model)
        optimizer.step()
        after_update(model)

    return step


def input_bytes(store, revision, attachment="tape"):
    tensors = store.info(revision).attachments[attachment].tensors
    return sum(each.raw_bytes for name, each in tensors.items() if name.startswith("inputs/"))


def own_generator(model):
    model.generator = vars(model).get("generator") or torch.Generator().manual_seed(1)
    return model(torch.randn(16, 8, generator=model.generator)).square().mean()


def reused_numpy_buffer(model):
    batch, total = torch.from_numpy(buffer := np.empty((16, 8), "f4")), 0
    for _ in range(2):
        buffer[:] = torch.randn(16, 8)
        total = total + model(batch * 1).square().mean()
    return total


def batch_filled_through_numpy(model):
    (batch := torch.empty(16, 8)).numpy()[:] = np.arange(128).reshape(16, 8) % 7 * torch.rand(()).item()
    return model(batch).square().mean()


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.cosine = np.cos(x.detach().numpy())
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.from_numpy(context.cosine)


def counting_flops(model):
    with FlopCounterMode(display=False):
        return loss_of(model)


def evaluate(model):
    with torch.inference_mode():
        loss_of(model.eval())
    model.train()


def clamp(model):
    for each in model.parameters():
        each.data.clamp_(-0.2, 0.2)


def perturbed(model):
    weight, before = model[0].weight, model[0].weight.detach().clone()
    weight.data.add_(0.1)
    loss_of(model).backward()
    weight.data.copy_(before)
    return loss_of(model)


LOOPS = {
    "a generator of its own": step_with(own_generator),
    "a reused NumPy buffer": step_with(reused_numpy_buffer),
    "a batch filled through NumPy": step_with(batch_filled_through_numpy),
    "a Function in NumPy": step_with(lambda model: NumpySine.apply(loss_of(model).reshape(1)).sum()),
    "another dispatch mode": step_with(counting_flops),
    "evaluation": step_with(before_update=evaluate, after_update=evaluate),
    "clamping": step_with(after_update=clamp),
    "clamping through NumPy": step_with(after_update=lambda model: model[0].bias.data.numpy().fill(0.1)),
    "perturbed weights": step_with(perturbed),
    "gradient noise": step_with(before_update=lambda model: model[0].bias.grad.add_(torch.randn(24))),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_taped_and_has_the_history_of_a_lossless_one(store, name):
    assert record_both(store, step=LOOPS[name]) == "TTTTTTT"
    assert_same_run(store, allow_edits=True)


def test_a_scaler_may_skip_a_taped_step(store):
    def make():
        model, optimizer = adam()
        model.scaler, model.factors = torch.amp.GradScaler("cpu"), iter([1, 1, torch.inf, 1, 1, 1, 1])
        return model, optimizer

    model, optimizer = make()
    with record(store, "run", model, optimizer, codec="tape", scaler=model.scaler):
        for factor in model.factors:
            optimizer.zero_grad()
            model.scaler.scale(loss_of(model) * factor).backward()
            model.scaler.step(optimizer)
            model.scaler.update()
    assert (letters(store), store.info("run@3").meta["skipped"]) == ("TTTTTTT", True)
    assert not np.isfinite(store.get("run@3")["0.weight"]).any()
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


def test_the_gradients_of_a_second_optimizer_are_taped_although_the_first_has_changed_the_weights(store):
    def make():
        model = network()
        matrices, rest = ([each for each in model.parameters() if each.ndim == n] for n in (2, 1))
        return model, [optim.Muon(matrices), optim.SGD(rest, 0.1, 0.9, nesterov=True, foreach=True)]

    def step(model, optimizers):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
            optimizer.step()

    assert record_both(store, make, step) == "TTTTTTT"
    assert_same_run(store)
    assert input_bytes(store, "run@3", "tape.1") == 0


def test_a_gan(store):
    def make():
        model = nn.ModuleList([mlp(), mlp()])
        return model, [optim.Adam(each.parameters()) for each in reversed(model)]

    def step(model, optimizers):
        fake = model[0](torch.randn(4, 64))
        for optimizer, sample in zip(optimizers, (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            model[1](sample).square().mean().backward()
            optimizer.step()

    assert record_both(store, make, step) == "TTTTTTT"
    assert_same_run(store)


def test_weights_that_share_a_storage_with_frozen_or_foreign_values(store):
    def make():
        model, flat = nn.Module(), torch.randn(12)
        model.trained, model.frozen = nn.Parameter(flat[:4]), nn.Parameter(flat[4:8], requires_grad=False)
        model.rest = flat[8:]
        return model, optim.SGD([model.trained], 0.1)

    step = step_with(lambda model: (model.trained * model.frozen * model.rest).square().sum())
    assert record_both(store, make, step) == "TTTTTTT"
    assert_same_run(store)


def test_a_closure(store):
    def step(model, optimizer):
        optimizer.step(lambda: [optimizer.zero_grad(), loss := loss_of(model), loss.backward()][1])

    assert record_both(store, lambda: (model := network(), optim.LBFGS(model.parameters(), 0.1, 2)), step) == "TTTTTTT"
    assert_same_run(store)


def test_a_teacher_is_stored_once_and_only_the_batch_of_a_data_set_at_all(store):
    torch.manual_seed(1)
    teacher, data = nn.Linear(64, 2048).requires_grad_(False), torch.randn(5000, 64)

    def loss(model):
        batch = torch.cat([data[torch.randint(5000, (4,))], data[(at := int(torch.randint(4000, ()))) : at + 4]])
        return functional.mse_loss(model(batch), teacher(batch)[:, :64])

    make = lambda: (model := mlp(), optim.SGD(model.parameters(), 0.1))  # noqa: E731
    assert record_both(store, make, step_with(loss), steps=20, snapshot_every=100) == "T" * 20
    assert_same_run(store)
    assert input_bytes(store, "run@9") == 8 * 64 * 4
    assert store.stats("run").total.stored_bytes < 1.5 * teacher.weight.nbytes
    assert set(store.stats("run").codecs) == {"lossless", "tape"}


def test_frozen_weights_are_not_stored_again_and_names_may_leave_them_out(store):
    def make():
        (model := mlp())[0].requires_grad_(False)
        return model, optim.Adam(model[2].parameters())

    step = step_with(lambda model: model(torch.ones(64)).square().sum())
    assert record_both(store, make, step, names="2.*") == "TTTTTTT"
    assert_same_run(store)
    assert [input_bytes(store, f"run@{each}", "tape_shared") for each in (4, 5)] == [0, 65 * 64 * 4]


def test_a_data_loaders_workers_are_not_traced(store):
    model, optimizer = adam()
    loader = DataLoader(torch.randn(32, 8), 8, shuffle=True, num_workers=1, collate_fn=collate, timeout=60)
    with record(store, "run", model, optimizer, codec="tape"), warnings.catch_warnings(action="ignore"):
        for batch, modes in loader:
            assert modes == 0
            step_with(lambda model: model(batch).square().mean())(model, optimizer)  # noqa: B023
    assert (letters(store), compat._modes(), audit(store, "run").ok) == ("TTTT", [], True)


def collate(rows):
    return torch.stack(rows), len(compat._modes())


@pytest.fixture
def checks(monkeypatch):
    """Gains an item for each tape that is run."""
    runs, run = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda *arguments: runs.append(None) or run(*arguments))
    return runs


def test_a_tape_is_checked_when_it_has_a_new_operator_and_after_each_snapshot(store, checks):
    (model, optimizer), checked = adam(), []
    with record(store, "run", model, optimizer, codec="tape", snapshot_every=6):
        for step in range(1, 10):
            step_with(lambda model: loss_of(model).exp() if step == 4 else loss_of(model))(model, optimizer)  # noqa: B023
            checked += [step] * len(checks)
            checks.clear()
    assert checked == [1, 4, 6, 7]


def test_a_long_evaluation_does_not_fill_the_memory(store, monkeypatch):
    monkeypatch.setattr("gradstore.torch.tape.tracing.MAX_INPUT_BYTES", 1 << 16)
    (model, optimizer), total = adam(), 0
    gc.collect()  # the inputs of earlier tests
    with record(store, "run", model, optimizer, codec="tape"):
        for _ in range(100):
            total += model(torch.from_numpy(np.random.randn(256, 8).astype("f4"))).detach().sum()
        assert sum(type(each).__name__ == "Input" for each in gc.get_objects()) < 20
        plain_step(model, optimizer)
    assert letters(store) == "T"


def writing_through_numpy(at):
    steps = itertools.cycle(range(1, 8))
    return step_with(before_update=lambda model: next(steps) in at and model[0].bias.grad.numpy().fill(1))


def ctc(model):
    scores = model(torch.randn(16, 8)).log_softmax(1)[:, None]
    return functional.ctc_loss(scores, torch.tensor([[1, 2]]), [16], [2])


@pytest.mark.parametrize(
    ("step", "expected", "cause"),
    [
        (writing_through_numpy({3}), "TT.TTTT", "step 3 cannot be taped: a tensor is written through NumPy"),
        (writing_through_numpy({1, 2, 3}), ".....TT", "step 1 cannot be taped: a tensor is written through NumPy"),
        (step_with(ctc), ".......", "a tensor is written outside PyTorch's operators"),
        (lambda model, optimizer: [loss_of(model).backward(), optimizer.step()], "T......", "kept accumulating"),
    ],
)
def test_a_step_that_cannot_be_taped_is_kept_losslessly_with_one_warning(store, step, expected, cause):
    with pytest.warns(UserWarning, match=cause) as caught:
        assert record_both(store, step=step) == expected
    assert len(caught) == 1
    assert_same_run(store)


def test_later_writes_through_numpy_and_passing_backend_flags_are_noticed(store):
    teacher, model = nn.Linear(3, 3).requires_grad_(False), nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 3, 3))
    optimizer, gradients = optim.SGD(model.parameters(), 0.01), []
    with pytest.warns(UserWarning, match="step"), record(store, "run", model, optimizer, codec="tape"):
        for step in range(1, 10):
            optimizer.zero_grad(set_to_none=step > 4)
            with torch.backends.mkldnn.flags(enabled=step != 8):
                teacher(model(torch.randn(8, 3, 7, 7))).square().mean().backward()
            if step <= 4:
                model[0].bias.grad.numpy()[...] *= 2 if step == 3 else 1
            if step in (5, 6):
                teacher.weight.numpy()[...] *= 0.9
            gradients.append({name: each.grad.clone() for name, each in model.named_parameters()})
            optimizer.step()
    assert letters(store)[:7] == "TT.T..T"
    assert_equal_bits([each for _, each in store.replay("run", 1, framework="torch")], gradients)


def test_a_fallback_that_loses_bits_gets_a_snapshot_so_that_later_tapes_work(store):
    with pytest.warns(UserWarning, match="fallback='fingerprint'"):
        assert record_both(store, step=writing_through_numpy({2}), fallback="fingerprint") == "T.TTTTT"
    assert_equal_bits(store.get("run@4"), store.get("kept@4"))
    with pytest.raises(gradstore.NoPayloadError, match="only a fingerprint"):
        store.get("run@2")


def test_a_sparse_gradient_falls_back_alone(store):
    def make():
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))
        return model, optim.SGD(model.parameters(), 0.1)

    with pytest.warns(UserWarning, match=r"the gradient of '0\.weight' cannot be taped"):
        assert record_both(store, make, step_with(lambda model: model(torch.randint(9, (3,))).sum())) == "TTTTTTT"
    assert_same_run(store)
    assert [each.codec for each in store.info("run").tensors.values()] == ["lossless", "fingerprint", "fingerprint"]


def test_the_taped_gradients_of_a_step_can_be_read_although_another_is_only_a_fingerprint(store):
    def replace(model):
        model[0].bias.grad = torch.from_numpy(np.ones(24, "f4"))

    with pytest.warns(UserWarning, match="the gradient of '0.bias'"):
        assert record_both(store, step=step_with(before_update=replace), fallback="fingerprint") == "TT...T."
    store.recompress("run", "copy")
    assert_equal_bits(*(store.get(f"{ref}@2", names="4.*") for ref in ("copy", "kept")))


def test_threads_that_add_in_no_fixed_order_never_give_a_wrong_tape(store):
    model, gradients = nn.ParameterDict({"table": torch.randn(4, 64)}), []
    optimizer = optim.SGD(model.parameters(), 1e-6)
    with record(store, "run", model, optimizer, codec="tape"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(6):
            step_with(lambda model: model["table"][torch.randint(4, (20000,))].square().sum())(model, optimizer)
            gradients.append({"table": model["table"].grad})
    assert_equal_bits([each for _, each in store.replay("run", 1, framework="torch")], gradients)
    assert ("." in letters(store)) == any("is not deterministic" in str(each.message) for each in caught)


def test_compiled_code_stays_compiled_and_falls_back(store):
    calls = []

    def make():
        model, optimizer = adam()
        backend = lambda graph, _: lambda *inputs: calls.append(None) or graph(*inputs)  # noqa: E731
        return torch.compile(model, backend=backend), optimizer

    with pytest.warns(UserWarning, match=r"runs code under torch\.compile") as caught:
        assert record_both(store, make) == "......."
    assert (len(calls), len(caught)) == (14, 1)
    assert_same_run(store)


def test_inputs_that_outweigh_the_gradients_are_not_taped(store, monkeypatch):
    monkeypatch.setattr("gradstore.torch.collectors.tape.SMALL_INPUT_BYTES", 0)
    step = step_with(lambda model: model(torch.from_numpy(torch.randn(999, 8).numpy())).square().mean())
    with pytest.warns(UserWarning, match="its inputs take"):
        assert record_both(store, step=step, snapshot_every=100) == "T......"
    assert_same_run(store)


def test_an_update_that_cannot_be_replayed_ends_the_taping(store):
    class Noisy(optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data += np.random.default_rng().random()

    optimizer = Noisy((model := network()).parameters())
    with pytest.warns(UserWarning, match="cannot be") as caught, record(store, "run", model, optimizer, codec="tape"):
        for _ in range(3):
            plain_step(model, optimizer)
    assert (letters(store), len(caught)) == ("T..", 2)
    assert_equal_bits(store.get("run@3", framework="torch")["0.bias"], model[0].bias.grad)


@pytest.mark.parametrize(
    ("loss", "operator"),
    [
        (lambda model: model(torch.randn(2, 8)).prod(), "prod"),
        (lambda model: loss_of(model) / torch.linalg.matrix_norm(model[0].weight.detach(), 2), "svd"),
    ],
)
def test_an_operator_that_a_tape_may_change_is_warned_of(store, loss, operator):
    with pytest.warns(UserWarning, match=f"may round aten.*{operator}"):
        record_both(store, step=step_with(loss))


def test_a_scripted_model(store):
    def make():
        return (model := torch.jit.script(mlp())), optim.SGD(model.parameters(), 0.1)

    with torch.jit.optimized_execution(False):  # otherwise the second run gets the graph that the first has optimized
        assert record_both(store, make, step_with(lambda model: model(torch.randn(64)).sum())) == "TTTTTTT"
    assert_same_run(store)


@pytest.mark.parametrize("trusts", [False, True])
def test_a_taped_run_can_be_resumed(store, untrusting, trusts):
    record_both(store, steps=9)
    store.set_ref("resumed", "run@5")
    model, optimizer = adam()
    restore(untrusting, "resumed", model, optimizer)
    for steps in (2, 2):
        with record(store if trusts else untrusting, "resumed", model, optimizer, codec="tape"):
            for _ in range(steps):
                plain_step(model, optimizer)
    assert letters(store, "resumed") == "T" * 9
    assert_equal_bits([store.get(f"resumed@{each}") for each in (8, 9)], [store.get(f"kept@{each}") for each in (8, 9)])


def test_an_automatic_recording_tapes_its_first_step_too(store):
    with hiding_the_heap(), record_all(store, "run", codec="tape", notify=lambda line: None):
        model, optimizer = adam()
        for _ in range(3):
            plain_step(model, optimizer)
    assert (letters(store), compat._modes()) == ("TTT", [])
    assert_equal_bits(weights_at(store, "run"), copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "tape", "every": 2}, "rules out every="),
        ({"codec": "tape", "fallback": "tape"}, "must be the whole codec="),
        ({"codec": {"0.*": "tape"}}, "must be the whole codec="),
        ({"fallback": "raw"}, 'needs codec="tape"'),
    ],
)
def test_options_that_do_not_fit_a_tape_are_refused(store, options, message):
    with pytest.raises(gradstore.InvalidInputError, match=message):
        record(store, "run", *adam(), **options)
