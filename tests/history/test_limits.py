"""Oversized arguments are refused before any work that grows with their size, and with a short message."""

import time

import pytest

import gradstore
from gradstore import InvalidInputError, LimitError, NotFoundError
from gradstore.history import lists, meta
from gradstore.values import names

HUGE_NAME = "z" + "2" * 20_000_000
HUGE_INTEGER = 10**5000  # more digits than Python prints


def doubled(levels):
    """A small object with 2**levels leaves."""
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return value


CALLS = {
    "revision": (lambda store: store.get(HUGE_NAME), InvalidInputError),
    "modifiers": (lambda store: store.get("run" + "~0" * 1_000_000), InvalidInputError),
    "parent": (lambda store: store.put(1, HUGE_NAME), InvalidInputError),
    "expect": (lambda store: store.set_ref("run", "run", expect=HUGE_NAME), InvalidInputError),
    "drop": (lambda store: store.drop(HUGE_NAME), InvalidInputError),
    "pattern": (lambda store: store.push(store.path.parent / "remote", "[" * 1_000_000), InvalidInputError),
    "new ref": (lambda store: store.put(1, ref=HUGE_NAME), InvalidInputError),
    "ref lookup": (lambda store: store.refs[HUGE_NAME], NotFoundError),
    "attachment": (lambda store: store.get("run", attachment=HUGE_NAME), NotFoundError),
    "integer revision": (lambda store: store.get(HUGE_INTEGER), InvalidInputError),
    "step": (lambda store: store.put(1, step=HUGE_INTEGER), LimitError),
    "negative step": (lambda store: store.put(1, step=-HUGE_INTEGER), InvalidInputError),
    "keep_last": (lambda store: store.expire("run", keep_last=HUGE_INTEGER), InvalidInputError),
    "depth": (lambda store: store.pull(store.path, depth=-HUGE_INTEGER), InvalidInputError),
    "long meta": (lambda store: store.put(1, meta={"losses": [0.5] * 20_000_000}), LimitError),
    "shared meta": (lambda store: store.put(1, meta={"tree": doubled(60)}), LimitError),
    "integers in meta": (lambda store: store.put(1, meta={"seeds": [1 << 800_000] * 100_000}), LimitError),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_huge_argument_is_refused_at_once(store, monkeypatch, case):
    monkeypatch.setattr(meta, "MAX_META_BYTES", 1000)  # the time to refuse a meta is proportional to the limit
    call, error = CALLS[case]
    store.put(1, ref="run", attachments={"weights": 1})
    start = time.process_time()
    with pytest.raises(error) as raised:
        call(store)
    assert time.process_time() - start < 1
    assert len(str(raised.value)) < 500


def test_no_close_match_is_sought_for_a_huge_name(monkeypatch):
    monkeypatch.setattr(names, "get_close_matches", pytest.fail)
    assert names.suggestion(HUGE_NAME, ["weights"]) == ""


def test_meta_is_accepted_up_to_its_exact_limit(store):
    overhead = len(gradstore.ipld.dagcbor.encode(meta.encode_meta({"log": "x" * 70_000}))) - 70_000
    largest = {"log": "x" * (meta.MAX_META_BYTES - overhead)}
    assert store.info(store.put(1, meta=largest)).meta == largest
    with pytest.raises(LimitError):
        store.put(1, meta={"log": largest["log"] + "x"})


def test_a_list_that_is_too_long_to_read_is_not_written(store, monkeypatch):
    monkeypatch.setattr(lists, "MAX_ITEMS", 50)
    with pytest.raises(LimitError, match="over the limit of 50"):
        store.put(dict.fromkeys(range(99)))
    assert store.heads == []
