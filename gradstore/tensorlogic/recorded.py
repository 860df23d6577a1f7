"""What `record` attaches to a version, as far as it can be read without a payload. docs/format.md describes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradstore.errors import typed
from gradstore.history.node import Node
from gradstore.ipld import dagcbor
from gradstore.values import scalars

SETTINGS, MARKS, EDITS, BUFFERS = "settings", "marks", "edits", "buffers"
SNAPSHOT, RESUME, ENVIRONMENT, BACKWARD = "snapshot", "resume", "environment", "backward"

SKIPPED, LOSS_SCALE = "skipped", "loss_scale"
"""Keys of a step's meta."""


def split_marks(data: bytes) -> dict[str, tuple[bytes, bytes]]:
    """Each name's digest and samples."""
    return {name: (mark[:32], mark[32:]) for name, mark in dagcbor.decode(data).items()}


def pack_backward(norms: Mapping[str, float]) -> dict[str, Any]:
    """`norms` is in the order of the backward pass; a norm is infinite where a value was not finite."""
    return {"names": "\0".join(norms), "norms": np.array(list(norms.values()), "<f8").tobytes()}


def backward_list(node: Node) -> Any:
    """The stored bytes of a recorded step's backward statistics, if it has any."""
    attachments = node.fields.get("attachments", {})
    return attachments[BACKWARD]["scalars"] if BACKWARD in attachments and MARKS in attachments else None


def unpack_backward(data: bytes) -> tuple[list[str], bytes]:
    """The names and the packed norms; for use inside `parsing`. It passes the schema by, which is slow to read."""
    joined, norms = dagcbor.decode_own(data)
    names = typed(scalars.decode(joined), str).split("\0")
    if len(typed(norms, bytes)) != 8 * len(names):
        raise ValueError("a backward pass has another number of norms than of names")
    return names, norms
