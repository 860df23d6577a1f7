"""What was stored in format 1 opens, whole. The files in format-1 are never written again, by anything."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gradstore
from gradstore import recording
from gradstore.codecs import decode_delta
from tests.released.contents import contents, hashed

FROZEN = Path(__file__).with_name("format-1")
CODECS = {
    *("raw", "fingerprint", "lossless", "lossless:level=max", "cast", "quantize", "qsgd", "sign", "ternary", "natural"),
    *("codebook", "topk", "threshold", "randomk", "powersgd", "sketch", "bounded", "adaptive"),
}


@pytest.fixture(scope="module")
def expected():
    return json.loads((FROZEN / "expected.json").read_text())


@pytest.fixture
def old(tmp_path):
    """A copy, since even a reader writes a lock file."""
    with gradstore.open(shutil.copytree(FROZEN / "store", tmp_path / "old")) as store:
        yield store


def test_the_store_gives_back_what_was_put(old, expected):
    assert contents(old) == expected["histories"]
    assert old.verify(deep=True).problems == []
    labels = {tensor.codec for ref in old.refs for version in old.log(ref) for tensor in version.tensors.values()}
    assert labels | {label.partition(":")[0] for label in labels} >= CODECS


def test_the_store_can_be_added_to_and_collected(old, expected):
    for ref in ("weights", "partial", "thinned"):
        value = old.get(ref)
        old.put(value, ref=ref)
        assert hashed(old.get(ref)) == expected["histories"][ref][0]["value"]
        old.set_ref(ref, f"{ref}~1")
        old.drop(*(head for head in old.heads if str(head) not in expected["histories"]))
    old.gc()
    old.compact()
    assert contents(old) == expected["histories"]


def test_the_car_file_imports(store, expected):
    store.import_car(FROZEN / "everything.car")
    assert contents(store) == expected["histories"]
    assert store.verify(deep=True).problems == []


def test_the_remote_is_read_pulled_and_pushed_to(store, expected, tmp_path):
    remote = shutil.copytree(FROZEN / "remote", tmp_path / "remote")
    wanted = {name: expected["histories"][name] for name in ("partial", "thinned", "Names/ä")}
    with gradstore.open(remote, "r") as there:
        assert contents(there) == wanted
    store.pull(remote)
    assert contents(store) == wanted
    store.put(1, ref="thinned")
    assert store.push(remote).versions == 1


def test_a_recorded_numpy_run_is_restored_and_audited(old, expected):
    def update(state, gradients, settings):
        return {"weights": {"w": state["weights"]["w"] - settings["rate"] * gradients["w"]}}

    assert hashed(recording.restore(old, "numpy-run@3", update).state["weights"]) == expected["numpy-run@3"]
    assert recording.audit(old, "numpy-run", update).ok


def test_recorded_pytorch_runs_are_restored_audited_and_gathered(old, expected):
    torch = pytest.importorskip("torch")
    from gradstore.torch import audit, restore

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    restore(old, "torch-run@2", model, optimizer, extra={"scheduler": scheduler}, rng=False)
    assert hashed({name: each.numpy() for name, each in model.state_dict().items()}) == expected["torch-run@2"]
    assert scheduler.last_epoch == 2
    assert audit(old, "torch-run", tolerance=1e-4, allow_edits=True).ok  # this processor may round otherwise
    assert hashed(gradstore.tensorlogic.gather(old, "sharded@2")) == expected["sharded@2"]


def test_bytes_from_outside_a_store_decode(expected):
    compressed = gradstore.Compressed.from_bytes((FROZEN / "compressed.bin").read_bytes())
    assert hashed(gradstore.Compressor("topk:ratio=0.1").decompress(compressed)) == expected["compressed.bin"]
    base = np.arange(1000, dtype="f4")
    assert np.array_equal(decode_delta(base, (FROZEN / "delta.bin").read_bytes()), base + np.float32(0.25))
