"""Compare a numbered folder with the version that a ref already has at its step, when a run is put again."""

import warnings
from dataclasses import replace
from typing import Any

from gradstore.errors import ConflictError
from gradstore.files.checkpoints import read_checkpoint
from gradstore.files.inputs import Checkpoint
from gradstore.files.layout import ATTACHMENT, INDEX, piece_name
from gradstore.history.ancestry import newest_before
from gradstore.history.content import Content
from gradstore.history.node import Node
from gradstore.runtime.text import listed
from gradstore.values import words
from gradstore.values.forms import Source
from gradstore.values.schema import Schema
from gradstore.values.tree import flatten

_WAY_OUT = "put it under another ref, or name only the later folders"


def check_stored(checkpoint: Checkpoint, head: Node, ref: str) -> bool:
    """Whether the ref holds every file of the folder. Raises ConflictError if it lacks the step, or if a file differs.

    This compares content, because a user who is told that a folder is stored may well delete it. Files may have been
    deleted since, such as an old optimizer state, or added, such as the results of an evaluation.
    """
    node = newest_before(head, (checkpoint.step or 0) + 1)
    if not node or node.step != checkpoint.step:
        raise ConflictError(
            f"{checkpoint.path} cannot be added to {ref!r}, which is already at step {head.step}; {_WAY_OUT}"
        )
    layout = node.contents.get(ATTACHMENT)
    pieces = layout.schema.tensors if layout else {}
    shared = {name: file for name, file in checkpoint.files.items() if piece_name(0, name) in pieces}
    value, attachments, _ = read_checkpoint(replace(checkpoint, files=shared))
    del attachments[ATTACHMENT][INDEX]  # it changes with the set of files
    values = [value, *({name: value} for name in shared)]  # the only tensor file left has lost its name in `value`
    has_same_bytes = layout and shared and _holds(layout, attachments[ATTACHMENT])
    if not (has_same_bytes and any(_holds(node.value, each) for each in values)):
        raise ConflictError(f"{checkpoint.path} differs from {ref}@{node.step}; {_WAY_OUT}")
    if added := [name for name, file in checkpoint.files.items() if name not in shared and file.size]:
        warnings.warn(
            f"{checkpoint.path} has gained {listed(added, 8)} since {ref}@{node.step} was stored, and a version never "
            "changes; to store the folder as it is now, put it under another ref",
            stacklevel=1,
        )
    return not added


def _holds(content: Content, tree: Any) -> bool:
    """Whether `content` has each tensor of `tree`, under the same name and with the same digest."""
    flat = flatten(tree)
    for name, tensor in zip(Schema(flat.tokens).tensors, flat.tensors, strict=True):
        if not (stored := content.schema.tensors.get(name)):
            return False
        if _digests(tensor) != [content.summaries[array].digest for array in stored.arrays]:
            return False
    return True


def _digests(tensor: Source) -> list[bytes]:
    arrays = zip(tensor.load(), tensor.form.arrays, strict=True)
    return [words.digest(words.as_words(array, spec), spec) for array, spec in arrays]
