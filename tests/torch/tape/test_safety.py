"""A tape is data from outside: what it may not do is refused before it runs."""

import json

import pytest
import torch
import zstandard

from gradstore import CorruptError, FormatVersionError, LimitError, ReplayError
from gradstore.torch.tape import allowed, interpreter, parsing

FLOAT, CPU = {"dtype": "float32"}, {"device": "cpu"}


def run(operator="aten.mul.Tensor", args=(["tensor", 0, 1], 3), view=([4], [1], 0), result=([4], [1], 0), **changes):
    """By default, doubles a weight of four values. `changes` replaces constants by their position, as in c3=..."""
    constants = [[CPU, 16, 0], [FLOAT, *view, False, False], "w", 2, [FLOAT, *result, False, False], [CPU, 16, 0]]
    constants = [changes.get(f"c{at}", each) for at, each in enumerate(constants)]
    slots = [["weight", 0, [[2, 1]]]] * any(isinstance(each, list) for each in args) + [["computed", 5, []]]
    calls = [[operator, False, args, {}, [[len(slots) - 1, 4]], None]]
    program = {
        "version": changes.get("version", 1),
        "slots": slots,
        "calls": calls,
        "outputs": {"w": [len(slots) - 1, 4]},
    }
    packed = (zstandard.compress(json.dumps(each).encode()) for each in (program, constants))
    weights = {"w": torch.arange(4.0)}
    return interpreter.run(parsing.parse(*packed), {"weight": weights, "input": {}, "gradient": {}})["w"], weights["w"]


def test_a_tape_that_is_written_by_hand_runs():
    assert run()[0].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "operator",
    ["aten.from_file.default", "aten.save.default", "aten.set_.source_Storage", "aten.as_strided.default",
     "aten._print.default", "c10d.broadcast_.default", "aten.mul.__class__", "aten.mul.op"],
)  # fmt: skip
def test_an_operator_outside_the_allow_list_is_refused(operator):
    with pytest.raises(FormatVersionError, match="the operator"):
        run(operator)


def test_every_allowed_name_is_an_operator_that_takes_no_file_storage_or_object():
    for name in allowed.NAMES:
        packets = [
            each for form in (name, f"{name}_", f"{name}_backward") if (each := getattr(torch.ops.aten, form, None))
        ]
        assert packets, name
        for schema in (str(getattr(each, overload)._schema) for each in packets for overload in each.overloads()):
            assert not any(word in schema for word in ("file", "path", "Storage", "__torch__", "PyObject")), schema


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"view": ([4], [1], 1)}, CorruptError, "reaches to byte 20 of a storage of 16"),
        ({"view": ([4], [-1], 3)}, CorruptError, "expected a count"),
        ({"view": ([1 << 45], [0], 0)}, LimitError, "a tape needs"),
        ({"c5": [CPU, 1 << 60, 0]}, LimitError, "a tape needs"),
        ({"operator": "aten.ones.default", "args": [3], "c3": [1 << 45]}, LimitError, "a tape needs"),
        ({"operator": "aten.ones.default", "args": [3], "c3": [9]}, ReplayError, r"gives torch.float32\[9\]"),
        ({"c2": "other"}, CorruptError, "needs the weight 'other'"),
        ({"c3": {"layout": "load"}}, CorruptError, "malformed"),
        ({"args": [["tensor", 1, 4], 3]}, CorruptError, "used out of order"),
        ({"version": 2}, FormatVersionError, "a newer release"),
    ],
)
def test_a_wrong_tape_is_refused_with_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        run(**changes)


def test_a_tape_is_limited_in_its_length(monkeypatch):
    with pytest.raises(LimitError, match="at most"):
        parsing.parse(zstandard.compress(b" " * (parsing.MAX_JSON_BYTES + 1)), b"")
    monkeypatch.setattr(parsing, "MAX_CALLS", 0)
    with pytest.raises(LimitError, match="has 1 calls"):
        run(c3=5)
