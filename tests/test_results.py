"""Results print briefly, and results, errors and handles travel between processes."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

import gradstore
from gradstore import tensorlogic as tl
from gradstore.blocks.database import BadBlockError
from gradstore.ipld.link import Link


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def results(store, tmp_path):
    value = {f"layer{number}": np.full(3, 2.0) for number in range(200)}
    for ref in ["run", "run", *(f"other{number}" for number in range(20))]:
        store.put(value, ref=ref, meta={"loss": 0.25}, attachments={"note": value})
    version = store.info("run")
    described = version, version.tensors, version.tensors["layer0"], version.attachments["note"].tensors
    changes = store.push(tmp_path / "remote"), store.expire("run", keep_last=1), store.drop("other1", "other2")
    return [*described, store.stats(), *changes, store.rescue(), store.gc(), store.compact()]


def test_results_have_short_reprs_and_survive_pickling(results):
    for result in results:
        assert len(repr(result)) < 500
        assert copied(result) == result
    assert repr(results[0]) == f"<Version {str(results[0])[-8:]} at step 1, loss 0.25>"
    assert repr(results[1]).endswith("and 197 more}")
    assert repr(results[2]).startswith("<TensorInfo name='layer0', dtype='float64', shape=[3], norm=3.464, ")
    assert repr(gradstore.GcReport(1, 2, 3000)) == "<GcReport versions=1, blocks=2, freed_bytes=3.0 kB>"
    with pytest.raises(TypeError, match="read-only"):
        results[1]["layer0"] = None


def test_a_pickled_version_needs_no_store_and_still_names_its_version(store):
    first = store.put({"w": np.ones(4)}, ref="run")
    store.put({"w": np.full(4, 2)}, ref="run", meta={"loss": 1.5}, attachments={"note": np.zeros(2)})
    original, refs = next(store.log("run")), copied(store.refs)
    version = copied(copied(original))
    assert store.get(version)["w"][0] == 2
    store.close()
    assert (version.step, version.meta, version.parents, version.expired) == (1, {"loss": 1.5}, (first,), False)
    assert (version.tensors["w"].norm, version.attachments["note"].tensors[""].zeros, version.taped) == (4, 2, False)
    assert (version.digest, version.history_digest) == (original.digest, original.history_digest)
    assert refs == {"run": version.cid}


def test_every_error_survives_pickling():
    kinds = [gradstore.GradStoreError]
    for kind in kinds:
        kinds += kind.__subclasses__()
        error = kind(Link.to_raw(b""), "missing") if kind is BadBlockError else kind("what happened", "why")
        assert (type(copied(error)), str(copied(error))) == (kind, str(error))


def test_a_handle_reopens_in_a_worker_or_says_why_not(store):
    store.put(np.ones(4), ref="run")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(gradstore.Store.info, (store, "run")).get(120).tensors[""].norm == 2
        shutil.rmtree(store.path)
        with pytest.raises(
            gradstore.NotFoundError, match="a pickled handle reopens its store by path, but there is no"
        ):
            pool.apply_async(gradstore.Store.info, (store, "run")).get(120)
    copied(store).close()
    assert not store.path.exists()


def test_a_lazy_array_says_why_it_cannot_be_pickled(store):
    store.put(np.ones(4), ref="run")
    with pytest.raises(TypeError, match=r"reads from the store at .* on demand"):
        pickle.dumps(tl.history(store, "run"))
