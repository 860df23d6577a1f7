"""Attachments that a user names like those of `record` stay the user's."""

import numpy as np
import pytest

import gradstore
from gradstore import recording
from gradstore import tensorlogic as tl

NAMES = ("marks", "settings", "edits", "buffers", "resume", "environment", "backward", "rank", "local", "snapshot")
VALUES = {
    "tensors": {"x": np.ones(3)},
    "scalars": {"weights": b"", "buffers": b""},
    "chained": gradstore.Attachment({"weights": np.ones(3), "buffers": 1}, chained=True),
    "chained numbers": gradstore.Attachment({"weights": 1, "buffers": 2}, chained=True),
    "chained bytes": gradstore.Attachment({"weights": b"abc", "buffers": b""}, chained=True),
}


@pytest.fixture(params=VALUES.values(), ids=VALUES)
def filled(store, request):
    for ref, last in (("run", 1.0), ("other", 1.5), ("many/rank0", 1.0)):
        for value in (1.0, 1.0, 1.0, last):
            store.put({"w": np.full(4, value)}, ref=ref, attachments=dict.fromkeys(NAMES, request.param))
    return store


def test_the_analyses_ignore_a_users_attachments(filled):
    assert tl.scan(filled, "run") == []
    found = tl.diverge(filled, "run", "other")
    assert (found.step, found.tensors, found.cause) == (3, ["w"], None)
    with pytest.raises(gradstore.InvalidInputError, match="not recorded by"):
        tl.gather(filled, "many")
    with pytest.raises(gradstore.InvalidInputError, match="not recorded by"):
        tl.blame(filled, "run")
    assert "w/backward_norm" not in tl.table(filled, "run")


@pytest.mark.parametrize("part", ["weights", "buffers"])
def test_gather_does_not_take_a_users_snapshot_for_the_recorders(store, part):
    store.put({"w": np.ones(3)}, ref="run", attachments={"snapshot": {part: {"w": np.ones(3)}}})
    with pytest.raises(gradstore.NoPayloadError, match=r"run has no snapshot$"):
        tl.gather(store, "run", part)


def test_diverge_compares_chained_attachments_of_any_name(store):
    for name in NAMES:
        chained = ({name: gradstore.Attachment({"weights": np.full(2, x), "buffers": 1}, chained=True)} for x in (1, 2))
        found = tl.diverge(store, *(store.put(np.ones(2), attachments=each) for each in chained))
        assert (found.tensors, found.cause) == ([f"{name}:weights"], None)


def test_expire_keeps_no_version_for_a_users_attachments(filled):
    filled.drop("other", "many/rank0")
    assert filled.expire("run", keep_last=1).expired == 3


def test_restore_says_that_the_run_was_not_recorded(filled):
    with pytest.raises(gradstore.InvalidInputError, match="was not written by `record`"):
        recording.restore(filled, "run")
