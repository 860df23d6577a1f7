"""What `record` attaches to a version, as far as it can be read without a payload. docs/format.md describes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradstore.errors import parsing, typed
from gradstore.history.lists import StoredList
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


def read_backward(node: Node) -> tuple[list[str], bytes] | None:
    """The names and packed norms of a recorded step. It passes the schema by, which would double the time."""
    with parsing("the backward statistics of version", node.link):
        attachments = node.fields.get("attachments", {})
        if BACKWARD not in attachments or MARKS not in attachments:
            return None
        joined, norms = dagcbor.decode_own(StoredList(node.database, attachments[BACKWARD]["scalars"]).joined())
        names = typed(scalars.decode(joined), str).split("\0")
        if len(typed(norms, bytes)) != 8 * len(names):
            raise ValueError("it has another number of norms than of names")
        return names, norms
