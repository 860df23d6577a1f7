"""Describe the steps of a history: the rows of `log`, and the summaries in `show` and `stats`."""

import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

import gradstore
from gradstore.cli.output import cell_text, meta_text
from gradstore.history.version import node_of
from gradstore.retention.restorable import follows_gap, is_replica, kept_as
from gradstore.runs.attachments import LOSS_SCALE
from gradstore.runtime.text import printable

NUMBER_WIDTH = len("-1.234e-05")
SHOWN_RANGES = 6


class LogColumns:
    """The columns of `log`. Their widths are fixed, so that each row can be printed as soon as it is read."""

    def __init__(self, newest: Sequence[gradstore.Version], step_width: int) -> None:
        """The loss column shows `loss` or, if `newest` lack that key, one such as `train_loss`."""
        keys = dict.fromkeys(key for version in newest for key in version.meta if isinstance(key, str))
        losses = (key for key in keys if "loss" in key.lower() and key != LOSS_SCALE and len(key) <= 20)
        self._loss = "loss" if "loss" in keys else next(filter(str.isprintable, losses), "loss")
        self._widths = max(step_width, len("step")), max(NUMBER_WIDTH, len(self._loss))

    def header(self) -> str:
        return self._line("step", self._loss, "grad norm", "kept", "cid", "meta")

    def row(self, version: gradstore.Version) -> str:
        node, meta = node_of(version), dict(version.meta)
        is_number = isinstance(loss := meta.get(self._loss), float) or (isinstance(loss, int) and abs(loss) < 1e10)
        loss = meta.pop(self._loss) if is_number else None
        remarks = "(partial history begins here) " * version.boundary
        try:
            norm, kept, remarks = norm_text(version), kept_as(node), remarks + "(after a gap) " * follows_gap(node)
        except gradstore.CorruptError:
            norm, kept = "-", "damaged"
        return self._line(str(version.step), cell_text(loss), norm, kept, str(version)[-8:], remarks + meta_text(meta))

    def _line(self, step: str, loss: str, norm: str, kept: str, cid: str, meta: str) -> str:
        columns = f"{step:>{self._widths[0]}}  {loss:>{self._widths[1]}}  {norm:>{NUMBER_WIDTH}}  {kept:11}  {cid:8}  "
        return (columns + _fitted(printable(meta), len(columns))).rstrip()


def _fitted(text: str, used: int) -> str:
    """Cut `text` to what is left of the terminal's width, or of $COLUMNS. In a pipe, nothing else limits a line."""
    room = shutil.get_terminal_size((sys.maxsize, 0)).columns - used
    if 2 * len(text) <= room:  # no character is wider than two cells
        return text
    from rich.cells import cell_len, set_cell_size

    return text if cell_len(text) <= room else set_cell_size(text, max(room - 3, 0)) + "..."[: max(room, 0)]


def norm_text(version: gradstore.Version) -> str:
    """The L2 norm of all of a version's tensors together."""
    value = node_of(version).value
    summaries = [value.summaries[tensor.arrays[0]] for tensor in value.schema.tensors.values()]
    if any(summary.nonfinite for summary in summaries):
        return "non-finite"
    return cell_text(math.hypot(*(summary.norm for summary in summaries)) if summaries else None)


def restorable_text(head: gradstore.Version, steps: Sequence[int]) -> str:
    """Such as "0-900 every 100, 950-1000". Of many ranges, only the oldest and the newest ones are shown."""
    if not steps:
        return "see rank 0" if is_replica(node_of(head)) else "none"
    parts: list[str] = []
    for is_single, group in groupby(step_ranges(steps), lambda each: each[0] == each[1]):
        ranges = list(group)
        parts += _strided([first for first, _ in ranges]) if is_single else (f"{a}-{b}" for a, b in ranges)
    if len(parts) > SHOWN_RANGES:
        parts[1 : 2 - SHOWN_RANGES] = ["..."]
    return ", ".join(parts)


def step_ranges(steps: Iterable[int]) -> list[list[int]]:
    """The first and the last step of each stretch of consecutive steps."""
    ranges: list[list[int]] = []
    for step in steps:
        if ranges and ranges[-1][1] == step - 1:
            ranges[-1][1] = step
        else:
            ranges.append([step, step])
    return ranges


def _strided(steps: list[int]) -> Iterable[str]:
    strides, start = [b - a for a, b in pairwise(steps)], 0
    while start < len(steps):
        end = next((at for at in range(start, len(strides)) if strides[at] != strides[start]), len(strides))
        end = end if end - start >= 3 else start
        yield f"{steps[start]}-{steps[end]} every {strides[start]}" if end > start else str(steps[start])
        start = end + 1
