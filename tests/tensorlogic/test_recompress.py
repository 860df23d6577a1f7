import json

import numpy as np
import pytest
import torch

import gradstore
from gradstore import tensorlogic as tl
from gradstore.cli import main
from gradstore.torch import audit, record, restore
from tests.helpers import assert_same, gradient, low_rank, trajectory
from tests.torch.loops import assert_equal_bits, plain_step, state_of

MAX = "lossless:level=max"


def described(store, ref):
    return [
        (each.step, each.meta, each.digest, each.history_digest, each.parents[1:], *map(str, each.attachments.items()))
        for each in store.log(ref)
    ]


def test_a_recorded_run_at_level_max_is_smaller_has_the_same_digests_and_passes_its_audit(store):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(8, 150), torch.nn.Linear(150, 200), torch.nn.Linear(200, 3))
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = make()
    with record(store, "run", model, optimizer, snapshot_every=10) as recorder:
        for step in range(24):
            plain_step(model, optimizer)
            recorder.log(loss=1 / (step + 1))
    assert store.recompress("run", "small", codec=MAX) == store.refs["small"] != store.refs["run"]
    assert described(store, "small") == described(store, "run")
    assert store.stats("small").total.stored_bytes < 0.6 * store.stats("run").total.stored_bytes
    assert store.info("small@20").attachments["snapshot"].tensors["weights/1.weight"].delta
    assert tl.diverge(store, "run", "small") is None

    store.drop("run")
    store.gc()
    assert audit(store, "small").ok
    restore(store, "small", *(fresh := make()))
    assert_equal_bits(state_of(*fresh), state_of(model, optimizer))


@pytest.mark.parametrize("codec", [MAX, "raw", "fingerprint", "topk:ratio=0.1", {"w": "sign"}], ids=str)
def test_every_kind_of_version_keeps_its_digests(store, rng, codec):
    sparse, side = torch.rand(9, 9).round().to_sparse(), store.put(1.5)
    codecs = {"bare": "fingerprint", "lossy": "quantize"}
    for step, weights in enumerate(trajectory(rng, 4)):
        value = {"w": weights, "bare": gradient(rng), "lossy": gradient(rng), "rest": [sparse, None, np.zeros(0)]}
        parents = ["run", side] if step == 2 else None
        options = {"step": 3 * step, "meta": {"loss": -step}, "attachments": {"a": {"x": weights + 1, "n": step}}}
        store.put(value, parents, ref="run", codec=codecs, feedback="ef21", **options)
    store.expire("run", keep_last=3)
    lossy = store.get("run", names="lossy")
    store.recompress("run", "new", codec=codec)
    assert described(store, "new") == described(store, "run")
    assert_same(store.get("new", attachment="a"), store.get("run", attachment="a"))
    assert {tensor.codec for tensor in store.info("new@0").tensors.values()} == {"fingerprint"}
    assert store.info("new").tensors["w"].codec.partition(":")[0] in str(codec)

    store.drop("run")
    store.gc()
    assert store.verify(deep=True).ok
    if codec != "fingerprint":
        assert_same(store.get("new", names="lossy"), lossy)


def test_it_goes_on_where_it_stopped_and_never_writes_onto_another_history(store, rng):
    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    for weights in trajectory(rng, 5):
        store.put(weights, ref="run", codec="raw")
    with pytest.raises(KeyboardInterrupt):
        store.recompress("run", "new", codec="lossless", progress=interrupt)
    assert store.info("new").step == 1
    whole = store.recompress("run", "at-once", codec="lossless")
    assert store.recompress("run", "new", codec="lossless") == store.recompress("run", "new", codec="lossless") == whole

    store.put(1.0, ref="other")
    store.set_ref("behind", "run~2")
    for ref in ("run", "other", "behind"):
        with pytest.raises(gradstore.ConflictError, match="name a new one"):
            store.recompress("run", ref, codec="lossless")
    with pytest.raises(gradstore.InvalidInputError, match="unknown codec"):
        store.recompress("run", "never", codec="zip")
    assert "never" not in store.refs


def test_the_command_tells_what_it_saved_and_creates_no_store(store, rng, capsys, tmp_path):
    def run(folder, line):
        with pytest.raises(SystemExit) as exit_:
            main(["-s", str(folder), *line.split()])
        return exit_.value.code, capsys.readouterr().out

    store.put(low_rank(rng), ref="run")
    status, printed = run(store.path, "recompress run --to small --json")
    report = json.loads(printed)
    assert (status, report["cid"]) == (0, str(store.refs["small"]))
    assert report["bytes_after"] < 0.9 * report["bytes_before"]
    assert run(store.path, "recompress run --codec sign --to tiny")[1].startswith("tiny takes 2.")
    assert run(tmp_path / "none", "recompress run --to small")[0] == 2
    assert not (tmp_path / "none").exists()


CODINGS = [
    {"codec": "lossless"},
    {"codec": "raw"},
    {"codec": "fingerprint"},
    {"codec": "sign"},
    {"codec": "topk:ratio=0.1"},
    {"codec": "topk:ratio=0.2"},
    {"codec": "topk:ratio=0.2", "feedback": "ef21"},
    {"codec": {"b": "sign"}},
]


@pytest.mark.parametrize("first", CODINGS, ids=str)
def test_a_copy_is_repeated_or_extended_only_under_its_own_codec(store, rng, first):
    def grow():
        value = {"w": gradient(rng), "b": gradient(rng), "count": np.arange(3)}
        store.put(value, ref="run", attachments={"state": gradient(rng)})

    grow(), grow()
    copy = store.recompress("run", "copy", **first)
    assert store.recompress("run", "copy", **first) == copy
    grow()
    for other in CODINGS:
        if other != first:
            with pytest.raises(gradstore.ConflictError, match="not a copy of run under this codec"):
                store.recompress("run", "copy", **other)
    assert store.refs["copy"] == copy
    assert store.recompress("run", "copy", **first) == store.recompress("run", "at-once", **first)


def test_a_lossy_version_anywhere_in_a_ref_keeps_it_from_passing_for_an_exact_copy(store, rng):
    for step in range(3):
        store.put(value := gradient(rng), ref="run")
        store.put(value, ref="twin", codec="lossless" if step else "sign")
    for ref in ("twin", "run"):
        with pytest.raises(gradstore.ConflictError, match="name a new one"):
            store.recompress("run", ref, codec="lossless")


def test_a_copy_goes_on_after_a_compressors_warm_up_and_after_the_original_expired(store, rng):
    compressor = gradstore.Compressor("sign", "residual", warmup=1)
    for step in range(4):
        store.put(gradient(rng), ref="run")
        store.recompress("run", "copy", codec=compressor)
        store.expire("run", keep_last=2)
        assert store.info("copy").step == step


@pytest.mark.parametrize("first", ["sign", "raw"])
def test_a_copy_keeps_its_codec_after_its_original_has_expired(store, rng, first):
    for _ in range(4):
        store.put(gradient(rng), ref="run")
    store.recompress("run@2", "copy", codec=first)
    assert store.expire("run", keep_last=1).expired == 3
    with pytest.raises(gradstore.ConflictError, match="not a copy of run under this codec"):
        store.recompress("run", "copy", codec="lossless")
    for ref in ("copy", "after-expiry"):
        assert store.recompress("run", ref, codec=first) == store.recompress("run", ref, codec=first)


@pytest.mark.parametrize("stop", [0, 1, 2])
@pytest.mark.parametrize("feedback", [None, "ef21", "residual"])
def test_a_new_compressor_continues_a_copy_as_if_it_had_never_stopped_or_refuses(store, rng, feedback, stop):
    def compressor():
        return gradstore.Compressor("topk:ratio=0.1", feedback, warmup=2)

    for _ in range(5):
        store.put(gradient(rng), ref="run")
    whole = store.recompress("run", "whole", codec=compressor())
    store.recompress(f"run@{stop}", "copy", codec=(first := compressor()))
    second = compressor()
    if feedback == "residual" and stop == 2:
        with pytest.raises(gradstore.ConflictError, match="lacks the residuals of the 3 versions in 'copy'"):
            store.recompress("run", "copy", codec=second)
        second.load_state_dict(first.state_dict())
    assert store.recompress("run", "copy", codec=second) == whole
    assert store.recompress("run", "copy", codec=compressor()) == whole


def test_a_codec_its_text_and_a_compressor_of_it_make_the_same_copy(store, rng):
    store.put(gradient(rng), ref="run", attachments={"state": gradient(rng)})
    forms = ["raw", gradstore.codecs.Raw(), gradstore.Compressor("raw")]
    assert len({store.recompress("run", f"copy-{n}", codec=codec) for n, codec in enumerate(forms)}) == 1
