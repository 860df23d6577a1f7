"""How each step of a history is kept, and which steps can be restored. Only nodes are read, and no payload."""

from collections.abc import Container
from typing import Any

from gradstore.history.ancestry import first_height, line, onward
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.history.version import Version
from gradstore.runs import attachments as names
from gradstore.runs.ranks import rank_of

_REPLAYED_ATTACHMENTS = (names.SETTINGS, names.EDITS, names.GRADIENTS)
_NAMES_COVER_GRADIENTS = "names cover gradients"


def kept_as(node: Node) -> str:
    """One of "expired", "snapshot", "taped", "fingerprint", "lossy" and "lossless".

    A step whose tensors are kept in different ways gets the word for the least complete one.
    """
    if node.is_expired():
        return "expired"
    if _has_snapshot(node):
        return "snapshot"
    taped = node.taped_names
    return _shortfall(node.value, taped) or ("taped" if taped else "lossless")


def is_replica(node: Node) -> bool:
    """Whether a DDP rank other than 0 recorded the step. Its weights are restored from the ref of rank 0."""
    return bool((rank := rank_of(Version(node))) and rank.is_replica)


def follows_gap(node: Node) -> bool:
    """Whether recording started again at this step, after steps that were not recorded."""
    if not node.parents or not _has_snapshot(node):
        return False
    return names.SETTINGS not in node.attachments or names.LOST_STEPS in Version(node).meta


def restorable_steps(head: Node, oldest: Node | None = None) -> list[int]:
    """The steps from `oldest` to `head` that come back exactly: by `restore` in a recorded run, or else by `get`."""
    height = first_height(head)
    if oldest:
        starts = (node for node in line(oldest) if _has_snapshot(node) or not names.is_recorded(node))
        height = next((node.height for node in starts), height)
    steps, names_cover_gradients = [], False
    restored: Node | None = None  # the previous version, if it is a recorded step that can be restored
    for node in onward(head, height):
        if is_recorded := names.is_recorded(node):
            if environment := node.attachments.get(names.ENVIRONMENT):
                names_cover_gradients = bool(_scalar(environment, _NAMES_COVER_GRADIENTS))
            if names.SNAPSHOT in node.attachments:
                is_exact = not is_replica(node)
            else:
                is_exact = restored is not None and _can_replay(restored, node, names_cover_gradients)
        else:
            is_exact = not _shortfall(node.value)
        is_exact = is_exact and not node.is_expired()
        restored = node if is_exact and is_recorded else None
        if is_exact and (not oldest or node.step >= oldest.step):
            steps.append(node.step)
    return steps


def _has_snapshot(node: Node) -> bool:
    return names.SNAPSHOT in node.attachments and names.is_recorded(node)


def _can_replay(parent: Node, node: Node, names_cover_gradients: bool) -> bool:
    """Whether `node` holds everything that leads from the state after `parent` to its own."""
    attachments = node.attachments
    if node.step != parent.step + 1 or names.SETTINGS not in attachments:
        return False
    if not names_cover_gradients and not _scalar(attachments[names.SETTINGS], "whole"):
        return False
    replayed = (content for name, content in attachments.items() if name.partition(".")[0] in _REPLAYED_ATTACHMENTS)
    if _shortfall(node.value, node.taped_names) or any(map(_shortfall, replayed)):
        return False
    if names.BUFFERS in attachments:
        return True
    before, after = (names.stored_weight_digests(each)["buffers"] for each in (parent, node))
    return after.items() <= before.items()


def _shortfall(content: Content, taped: Container[str] = ()) -> str | None:
    """The word "fingerprint" if a tensor has no payload, or else "lossy" if one decodes to other bits."""
    found = None
    for name, tensor in content.schema.tensors.items():
        if name not in taped:
            entry = content.entry(array := tensor.arrays[0])
            if entry.chunks is None:
                return "fingerprint"
            if entry.loss and entry.loss.digest != content.summaries[array].digest:
                found = "lossy"
    return found


def _scalar(content: Content, name: str) -> Any:
    return dict(zip(content.schema.scalars, content.scalars, strict=True)).get(name)
