import enum
from collections import OrderedDict, defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradstore
from tests.helpers import assert_same

ONE = np.ones(2, np.float32)

text = st.text(st.characters(exclude_categories=()), max_size=5)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | text | st.binary()
keys = st.integers() | text | st.text("a/\\#01", max_size=3) | st.integers(0, 1)


def trees(leaves):
    def grow(inner):
        return st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=4)

    return st.recursive(leaves, grow, max_leaves=12)


@given(trees(scalars | st.just(ONE)), st.dictionaries(keys, trees(scalars), max_size=3))
def test_any_tree_and_any_meta_round_trip(store, tree, meta):
    cid = store.put(tree, meta=meta)
    assert_same(store.get(cid), tree)
    assert_same(store.info(cid).meta, meta)


def test_none_leaves_huge_scalars_and_empty_containers(store):
    value = {"frozen": None, "w": ONE, "big": -(7**20000), "blob": b"x" * 3_000_000, "empty": [{}, (), []]}
    assert_same(store.get(store.put(value)), value)
    assert list(store.info(store.put(value)).tensors) == ["w"]


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (ONE, [""]),
        ({"a.b": ONE, "c/d": ONE, 3: ONE}, ["a.b", "c/d", "3"]),
        ({"a": [ONE, {"b": ONE}]}, ["a/0", "a/1/b"]),
        ({"a/b": ONE, "a": {"b": ONE}}, ["a\\/b", "a/b"]),
        ({1: ONE, "1": ONE, "#1": ONE}, ["#1", "1", "\\#1"]),
    ],
)
def test_names_are_paths_and_are_escaped_only_where_they_collide(store, value, names):
    assert list(store.info(store.put(value)).tensors) == names


def test_a_digest_ignores_dict_order_and_codec_and_nothing_else(store):
    def digest(value, **options):
        return store.info(store.put(value, **options)).digest

    assert digest({"a": ONE, "b": 1}) == digest({"b": 1, "a": ONE}, codec="fingerprint", meta={"x": 1}, step=4)
    different = [ONE, [ONE], (ONE,), {0: ONE}, {"0": ONE}, {"": ONE}, ONE.reshape(1, 2), ONE.view("i4"), [ONE, []]]
    different += [1, 1.0, True, "1", b"1", 0.0, -0.0, None, {}, [], {"a": {"b": 1}}, {"a/b": 1}]
    assert len(set(map(digest, different))) == len(different)


class State(NamedTuple):
    count: int
    moments: dict


def test_subclasses_come_back_as_their_base_or_like_a_template(store):
    level = enum.IntEnum("Level", "LOW").LOW
    value = OrderedDict(state=State(level, defaultdict(list, mu=ONE)))
    cid = store.put(value)
    assert_same(store.get(cid), {"state": (1, {"mu": ONE})})
    assert_same(store.get(cid, like=value), OrderedDict(state=State(1, defaultdict(list, mu=ONE))))
    assert value["state"].moments["mu"] is ONE
    with pytest.raises(gradstore.InvalidInputError, match=r"at 'state'.*a list of 1 for a tuple of 2"):
        store.get(cid, like={"state": [0]})


def test_names_pick_exact_names_before_patterns_and_keep_the_structure(store):
    cid = store.put({"w[0]": ONE, "w0": ONE + 1, "enc": {"a": ONE, "n": 3}, "list": [ONE, ONE + 2]})
    assert_same(store.get(cid, names="w[0]"), {"w[0]": ONE})
    assert_same(store.get(cid, names=["w[01]", "enc/*"]), {"w0": ONE + 1, "enc": {"a": ONE, "n": 3}})
    assert_same(store.get(cid, names=iter(["list/1"])), {"list": [None, ONE + 2]})
    assert store.get(cid, names=[]) == {}
    with pytest.raises(gradstore.NotFoundError, match="matches 'enc/b'; did you mean"):
        store.get(cid, names=["w0", "enc/b"])
    with pytest.raises(gradstore.InvalidInputError, match="names must be strings"):
        store.get(cid, names=3)


def test_the_deepest_tree_is_accepted_and_one_deeper_is_not(store):
    tree = {"leaf": 1.5}
    for _ in range(99):
        tree = {"k": tree}
    cid = store.put(tree, meta=tree)
    assert store.get(cid) == store.info(cid).meta == tree
    for options in ({"value": [tree]}, {"value": 0, "meta": {"k": tree}}):
        with pytest.raises(gradstore.LimitError, match="nested more than 100"):
            store.put(**options)
