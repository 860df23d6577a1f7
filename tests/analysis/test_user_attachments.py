"""Attachments that a user names like those of `record` stay the user's."""

import numpy as np
import pytest

import gradstore
from gradstore import recording
from gradstore import tensorlogic as tl

NAMES = ("marks", "settings", "edits", "buffers", "resume", "environment", "backward", "rank", "local")
VALUES = {
    "tensors": {"x": np.ones(3)},
    "scalars": {"weights": b"", "buffers": b""},
    "chained": gradstore.Attachment({"weights": np.ones(3), "buffers": 1}, chained=True),
}


@pytest.fixture(params=VALUES.values(), ids=VALUES)
def filled(store, request):
    for ref, last in (("run", 1.0), ("other", 1.5), ("many/rank0", 1.0)):
        for value in (1.0, 1.0, 1.0, last):
            store.put({"w": np.full(4, value)}, ref=ref, attachments=dict.fromkeys(NAMES, request.param))
    return store


def test_the_analyses_do_not_read_them(filled):
    assert tl.scan(filled, "run") == []
    found = tl.diverge(filled, "run", "other")
    assert (found.step, found.tensors, found.cause) == (3, ["w"], None)
    with pytest.raises(gradstore.InvalidInputError, match="not recorded by"):
        tl.gather(filled, "many")


def test_expire_keeps_nothing_for_their_sake(filled):
    filled.drop("other", "many/rank0")
    assert filled.expire("run", keep_last=1).expired == 3


def test_restore_says_that_the_run_was_not_recorded(filled):
    with pytest.raises(gradstore.InvalidInputError, match="was not written by `record`"):
        recording.restore(filled, "run")
