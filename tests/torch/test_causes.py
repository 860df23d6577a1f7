"""What `diverge` and `scan` say of bugs that are planted in real models."""

import warnings

import pytest
import torch

import gradstore
from benchmarks import planted
from benchmarks.planted import BUG_STEP, BUGS, HONEST, NANS, autocast, llama, scale_gradient, train
from gradstore import tensorlogic as tl

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

ATTENTION = "model.layers.0.self_attn"
# The source, module and phase with modules=True, and words of the message.
EXPECTED = {
    "a batch is skipped": ("data", None, None, "the model's input '0' differs"),
    "the labels are shifted": ("data", None, None, "the targets of the loss differ"),
    "another dropout seed": ("random", "transformer.drop", "forward", "torch generator, whose state differs"),
    "another GELU kernel": ("computation", "transformer.h.1.mlp.act", "forward", "gives a different output"),
    "another attention kernel": ("computation", ATTENTION, "forward", "passes a different argument"),
    "bfloat16 autocast": (
        "computation",
        f"{ATTENTION}.q_proj",
        "forward",
        "autocast is None in good and bfloat16 in bad",
    ),
    "a wrong backward, under checkpointing": ("computation", "model.layers.1.self_attn.k_proj", "backward", "norms"),
    "a detached output": ("computation", "model.layers.1.mlp.act_fn", "backward", "detached from the graph"),
    "a missed `zero_grad`": ("computation", None, None, "bad did not clear the gradients"),
    "the loss is not divided under accumulation": ("computation", None, "loss", "the losses are"),
    "a frozen layer": ("computation", "model.layers.1.mlp", "backward", "bad has frozen 3 weights"),
    "`eval()` is left on": ("computation", "resnet.embedder.embedder.normalization", "forward", "training mode"),
}
OPERATORS = {
    "another dropout seed": ("aten.bernoulli_.float", 0.3, 0.6),
    "another GELU kernel": ("aten.gelu.default", 1e-7, 1e-3),
    "another attention kernel": ("aten.bmm.default", 1e-9, 1e-5),
    "a wrong backward, under checkpointing": ("aten.mul.Tensor", 0.2499, 0.2501),
    "`eval()` is left on": ("aten.native_batch_norm.default", 0.5, 1.5),
}


def record_pair(store, case, **options):
    build, variant, bug = case
    for ref, own in (("good", None), ("bad", bug)):
        train(store, ref, build, own, variant=variant, **{"codec": "fingerprint", "check_bytes": 0} | options)


@pytest.mark.parametrize("name", BUGS)
def test_the_source_module_and_phase_of_a_bug_are_named(store, name):
    record_pair(store, BUGS[name], modules=True)
    found, (*place, words) = tl.diverge(store, "good", "bad"), EXPECTED[name]
    assert (found.step, found.cause, found.source, found.module, found.phase) == (BUG_STEP, "gradients", *place)
    assert words in found.message
    assert (found.operator, found.rank) == (None, None)
    swapped = tl.diverge(store, "bad", "good")
    assert [swapped.source, swapped.module, swapped.phase] == place


@pytest.mark.parametrize("name", ["a batch is skipped", "another dropout seed", "another attention kernel"])
def test_by_default_the_source_is_named_and_the_module_is_not_guessed(store, name):
    record_pair(store, BUGS[name])
    found = tl.diverge(store, "good", "bad")
    assert (found.source, found.module, found.phase) == (EXPECTED[name][0], None, None)
    assert ("modules=True" in found.message) == (found.source != "data")


@pytest.mark.parametrize("name", OPERATORS)
def test_two_trusted_tapes_name_the_operator_its_module_and_the_size_of_the_difference(store, name):
    record_pair(store, BUGS[name], codec="tape")
    untrusted = tl.diverge(store, "good", "bad")
    assert (untrusted.operator, untrusted.module) == (None, None)
    assert "trust_tapes=True" in untrusted.message
    with gradstore.open(store.path, "r", trust_tapes=True) as trusted:
        found, (operator, least, most) = tl.diverge(trusted, "good", "bad"), OPERATORS[name]
    assert (found.source, found.module, found.phase, found.operator) == (*EXPECTED[name][:3], operator)
    assert least < found.operator_error < most


@pytest.mark.parametrize(
    ("name", "module", "phase", "words"),
    [
        ("a NaN in the data", None, None, "they came with the data"),
        ("a NaN in the forward pass", "transformer.h.1.mlp.act", "forward", "forward pass of the module"),
        ("a NaN in the loss", None, "loss", "they began in the loss"),
        ("a NaN in the backward pass", "model.layers.1.mlp", "backward", "backward pass of the module"),
    ],
)
def test_scan_names_where_a_nan_began(store, name, module, phase, words):
    build, _, bug = NANS[name]
    train(store, "bad", build, bug, codec="fingerprint", modules=True)
    first = tl.scan(store, "bad")[0]
    assert (first.step, first.kind, first.module, first.phase) == (BUG_STEP, "nonfinite", module, phase)
    assert words in first.message


@pytest.mark.slow
def test_the_one_bad_rank_and_its_module_are_named(tmp_path):
    planted.train_ranks(tmp_path, modules=True, codec="fingerprint")
    with gradstore.open(tmp_path / "store") as store:
        found = tl.diverge(store, "good", "bad")
        assert (found.step, found.rank, found.module) == (BUG_STEP, 1, "model.layers.2.mlp.up_proj")
        assert "on rank 1" in found.message
        store.drop("bad/rank1")
        found = tl.diverge(store, "good", "bad")
        assert (found.step, found.source, found.rank, found.module) == (BUG_STEP, None, None, None)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    with gradstore.open(tmp_path_factory.mktemp("noise")) as store:
        for ref, variant in (("float32", None), ("bfloat16", autocast(torch.bfloat16))):
            train(store, ref, llama, variant=variant, steps=8, codec="raw")
        yield store


@pytest.mark.parametrize("name", HONEST)
def test_rounding_raises_no_alarm(noisy, name):
    train(noisy, ref := f"honest{list(HONEST).index(name)}", llama, variant=HONEST[name], steps=8, codec="raw")
    assert tl.diverge(noisy, "float32", ref) is not None
    with warnings.catch_warnings(action="error"):
        assert tl.diverge(noisy, "float32", ref, noise="bfloat16") is None


@pytest.mark.parametrize("codec", ["raw", "fingerprint"])
def test_a_gradient_that_is_a_quarter_too_large_stands_out(noisy, codec):
    name = "model.layers.1.mlp.up_proj.weight"
    train(noisy, codec, llama, scale_gradient(name, 1.25), 8, autocast(torch.bfloat16), codec=codec)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = tl.diverge(noisy, "float32", codec, noise="bfloat16")
    assert (found.step, found.cause, found.tensors, next(iter(found.ratios))) == (BUG_STEP, "gradients", [name], name)
    assert list(found.ratios.values()) == sorted(found.ratios.values(), reverse=True)
    assert any("no exact payload" in str(each.message) for each in caught) == (codec == "fingerprint")
