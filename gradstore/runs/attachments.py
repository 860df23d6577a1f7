"""The attachments that `record` adds to a version, and readers for those that never expire."""

import re
from collections.abc import Container, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gradstore.errors import natural, parsing, typed
from gradstore.history.node import TAPE as TAPE
from gradstore.history.node import TAPE_SHARED as TAPE_SHARED
from gradstore.history.node import Node
from gradstore.ipld import dagcbor
from gradstore.values import scalars

SETTINGS, WEIGHT_DIGESTS, EDITS, BUFFERS = "settings", "marks", "edits", "buffers"
SNAPSHOT, RESUME, ENVIRONMENT, BACKWARD = "snapshot", "resume", "environment", "backward"
RANK, LOCAL, OBSERVATIONS, BUDGET = "rank", "local", "observations", "budget"
OPTIMIZER, OPTIMIZER_EDITS, UNSELECTED_EDITS = "optimizer", "optimizer_edits", "unselected_edits"
DRAWS, ARGUMENTS, GRADIENTS, WRAPPERS = "draws", "arguments", "gradients", "wrappers"

STATE_PARTS = ("weights", "buffers")
"""The parts of a state whose tensors have weight digests."""

SKIPPED, LOSS_SCALE, LOST_STEPS = "skipped", "loss_scale", "lost_steps"
"""Keys of a step's meta."""


def numbered(name: str, number: int) -> str:
    """The name of one of several, such as the settings of each update of a step: "settings", "settings.1" and so on."""
    return f"{name}.{number}" if number else name


def entry_name(optimizer: int, name: str) -> str:
    """The name in a snapshot of one entry of an optimizer's state, such as "fc.weight" or "1:fc.bias"."""
    return f"{optimizer}:{name}" if optimizer else name


def call_count(attachments: Container[str]) -> int:
    return next(call for call in count() if numbered(SETTINGS, call) not in attachments)


def is_recorded(node: Node) -> bool:
    """Whether `record` wrote this version. On any other version, every attachment is the user's."""
    content = node.attachments.get(WEIGHT_DIGESTS)
    if not content or not node.fields["attachments"][WEIGHT_DIGESTS].get("chained"):
        return False
    if not set(content.schema.names) == set(content.schema.scalars) == set(STATE_PARTS):
        return False
    return all(type(each) is bytes and b"\xa0" <= each < b"\xbc" for each in content.scalars)  # each begins a CBOR map


class BudgetMark(NamedTuple):
    """The attachment of every step that was recorded with `max_bytes`."""

    ref: str
    max_bytes: int
    launch: str
    """A random token, so that no other recording has the same versions."""


def budget_of(node: Node) -> BudgetMark | None:
    if BUDGET not in node.attachments or not is_recorded(node):
        return None
    with parsing("the budget of step", node.step):
        ref, max_bytes, launch = node.attachments[BUDGET].scalars
        return BudgetMark(typed(ref, str), natural(max_bytes), typed(launch, str))


def is_own_branch(run: str, ref: str) -> bool:
    """Whether `ref` is one that the recorder of `run` makes itself, for a window or an abandoned attempt."""
    return bool(re.fullmatch(rf"{re.escape(run)}/(window|attempt)-\d+(/rank\d+)?", ref))


def is_standalone(node: Node) -> bool:
    """Whether the step has a snapshot, and has no tape that needs the state of the step before."""
    tapes = (node.attachments[name] for name in node.tape_attachments if name.partition(".")[0] == TAPE)
    return SNAPSHOT in node.attachments and all(each.scalars == [True] for each in tapes)


def stored_weight_digests(node: Node) -> dict[str, dict[str, tuple[bytes, bytes]]]:
    """For "weights" and "buffers", each tensor's digest and sampled values after the step's update."""
    content = node.attachments[WEIGHT_DIGESTS]
    with parsing("the list of weight digests of step", node.step):
        return {
            part: {name: (data[:32], data[32:]) for name, data in dagcbor.decode(typed(packed, bytes)).items()}
            for part, packed in zip(content.schema.scalars, content.scalars, strict=True)
        }


def pack_backward(norms: Mapping[str, float]) -> dict[str, Any]:
    """`norms` is in the order of the backward pass; a norm is infinite where a value was not finite."""
    return {"names": "\0".join(norms), "norms": np.array(list(norms.values()), "<f8").tobytes()}


def backward_list(node: Node) -> Any:
    """The stored bytes of a recorded step's backward statistics, if it has any."""
    attachments = node.fields.get("attachments", {})
    if BACKWARD not in attachments or not is_recorded(node):
        return None
    field = attachments[BACKWARD]
    return [node.attachments[BACKWARD].scalar_bytes()] if "patches" in field else field["scalars"]


def unpack_backward(data: bytes) -> tuple[list[str], bytes]:
    """The tensor names and their packed norms. Call this inside `parsing`. For speed, the schema is not read."""
    joined, norms = dagcbor.decode_own(data)
    names = typed(scalars.decode(joined), str).split("\0")
    if len(typed(norms, bytes)) != 8 * len(names):
        raise ValueError("a backward pass does not have one norm for each name")
    return names, norms
