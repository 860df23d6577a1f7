"""Export the logged values and gradient statistics of runs as TensorBoard event files."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradstore.analysis.arguments import Names, span_of
from gradstore.analysis.series import Series, fits_int64, read_series
from gradstore.analysis.table import STATISTICS
from gradstore.errors import InvalidInputError, StorageError
from gradstore.history.arguments import brief, checked_count
from gradstore.history.revisions import Revisions, label, resolve
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.disk import replacing
from gradstore.runtime.text import as_text, printable
from gradstore.store import Store, context_of
from gradstore.transfer.selection import expand
from gradstore.values.dtypes import Array

__all__ = ["write"]

_FILE_NAME = "events.out.tfevents.{}.gradstore"

_Values = Iterator[tuple[str, float | str]]


def write(
    store: Store,
    revisions: Revisions,
    folder: str | os.PathLike[str],
    *,
    names: Names = None,
    every: int = 1,
    progress: Progress | None = None,
) -> dict[str, Path]:
    """Write each run as an event file in a subfolder of `folder`, and return each file's path by the run's name.

    `revisions` may hold patterns such as "run/*"; None means all refs. Logged values keep their keys as tags. The tags
    `norm` and `nonfinite` cover the tensors that `names` selects, and each of those also gets `TENSOR/STATISTIC` at the
    steps that are multiples of `every`. An earlier export of the run is replaced, and no other file is touched.

    Raises NotFoundError for an unknown revision or name, InvalidInputError if the package `tensorboard` is missing, and
    StorageError if a file cannot be written.

        gradstore.tensorboard.write(store, ["good", "bad"], "logs")
    """
    try:
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise InvalidInputError("event files need TensorBoard: pip install 'gradstore[tensorboard]'") from None
    if not isinstance(folder, str | os.PathLike) or "://" in (path := os.fsdecode(folder)) or not path or "\0" in path:
        raise InvalidInputError(f"event files need the path of a local folder, not {brief(folder, 80)}")
    database, progress, stride = context_of(store).database, check_progress(progress), checked_count("every", every, 1)
    runs = {label(revision): resolve(database, revision) for revision in expand(database, revisions)}
    names = names if names is None or isinstance(names, str) else list(names)
    written = {}
    for run in runs:
        series = read_series(span_of(store, run), STATISTICS, names)
        # A running TensorBoard reads a file only once, so each export needs a new name.
        written[run] = file = Path(os.path.expanduser(path), run, _FILE_NAME.format(f"{time.time():.6f}"))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as temp, open(temp, "wb") as stream:
                records = RecordWriter(stream)
                for event in _events(series, stride or 1, progress):
                    records.write(event.SerializeToString())
            for earlier in set(file.parent.glob(_FILE_NAME.format("*"))) - {file}:
                if earlier.stat().st_size:  # emptied first, because a reader stalls if its current file is deleted
                    earlier.write_bytes(b"")
                else:
                    earlier.unlink()
        except OSError as error:
            raise StorageError(f"cannot write to {file.parent}: {error.strerror or error}") from error
    return written


def _events(series: Series, every: int, progress: Progress) -> Iterator[Any]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.plugins.text.summary_v2 import text_pb

    now = time.time()  # a store keeps no times
    yield Event(wall_time=now, file_version="brain.Event:2")
    yield Event(wall_time=now, session_log=SessionLog(status=SessionLog.START))  # discards an earlier export's points
    logged = {(tag, type(value)) for meta in series.metas for tag, value in _logged(meta)}
    logged_tags = {tag for tag, _ in logged}
    totals, by_tensor = _statistics(series)
    texts: dict[str, str] = {}
    for column, (step, meta) in enumerate(zip(series.steps.tolist(), series.metas, strict=True)):
        event = Event(wall_time=now, step=step)
        for tag, value in _logged(meta):
            if isinstance(value, float):
                event.summary.value.add(tag=tag, simple_value=value)
            elif texts.get(tag) != value:
                texts[tag] = value
                # TensorBoard gives a tag one type, and renders text as Markdown unless it is indented.
                event.summary.MergeFrom(text_pb(f"{tag}/text" if (tag, float) in logged else tag, f"    {value}"))
        for tag, values in (totals if step % every else totals | by_tensor).items():
            if not math.isnan(number := values[column]):  # NaN means that the version lacks the tensor
                event.summary.value.add(tag=f"gradstore/{tag}" if tag in logged_tags else tag, simple_value=number)
        yield event
        progress(column + 1, len(series.steps))


def _statistics(series: Series) -> tuple[dict[str, Array], dict[str, Array]]:
    """By tag, the values at each step: of all tensors together, and of each tensor."""
    norm = series.tensors.total_norm()
    nonfinite = np.where(np.isnan(norm), np.nan, np.nansum(series.tensors["nonfinite"], axis=0))
    by_tensor: dict[str, Array] = {}
    for name, row in series.tensors.rows.items():
        by_tensor |= {f"{printable(name)}/{each}": series.tensors[each][row] for each in STATISTICS}
        if name in series.backward.rows:
            by_tensor[f"{printable(name)}/backward_norm"] = series.backward["norm"][series.backward.rows[name]]
    return {"norm": norm, "nonfinite": nonfinite}, by_tensor


def _logged(value: Any, *keys: object) -> _Values:
    """The leaves of a version's meta as numbers or text. A tag is the keys that lead to the leaf, joined by slashes."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _logged(item, *keys, key)
    elif value is not None:
        is_number = isinstance(value, float) or fits_int64(value)
        yield printable("/".join(map(as_text, keys))), float(value) if is_number else printable(as_text(value))
