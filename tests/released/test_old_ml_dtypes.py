"""Under an ml_dtypes that lacks the newest dtypes, those are refused by name and all else of format 1 is read."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import pytest

import gradstore
from gradstore.values import dtypes
from tests.released.contents import contents

FROZEN = Path(__file__).with_name("format-1")
NEWEST = ("bcomplex32", "complex32", "float8_e5m3fnu", "int1", "uint1")


def test_a_dtype_that_ml_dtypes_lacks_is_refused_and_never_given_as_integers(tmp_path, monkeypatch):
    for name in NEWEST:
        monkeypatch.delattr(ml_dtypes, name, raising=False)
    dtypes._numpy_dtype.cache_clear()
    expected = json.loads((FROZEN / "expected.json").read_text())["histories"]
    with gradstore.open(shutil.copytree(FROZEN / "store", tmp_path / "old")) as store:
        refused = 0
        for name, tensor in store.info("Names/ä").tensors.items():
            if tensor.dtype in NEWEST:
                with pytest.raises(gradstore.InvalidInputError, match=f"{tensor.dtype} needs ml_dtypes 0.7"):
                    store.get("Names/ä", names=name)
                refused += 1
            else:
                store.get("Names/ä", names=name)
        assert refused
        assert store.verify(deep=True).problems == []
        store.drop("Names/ä")
        assert contents(store) == {name: each for name, each in expected.items() if name != "Names/ä"}
