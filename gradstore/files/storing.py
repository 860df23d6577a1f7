"""Store files and folders as versions, a tensor at a time."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from multiformats import CID

from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import CorruptError, InvalidInputError
from gradstore.files.checkpoints import read_checkpoint
from gradstore.files.finding import find_checkpoints
from gradstore.files.inputs import Checkpoint, FilePath
from gradstore.files.repeating import check_stored
from gradstore.history.commit import Parents
from gradstore.history.node import Node
from gradstore.history.payload import Chunk
from gradstore.history.revisions import resolve
from gradstore.history.walk import BlockSet, Progress, check_progress
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.store import Store, context_of
from gradstore.tensorlogic.put import put as put_version

CACHE_BYTES = 128 << 20  # for decoded bases; the store's own cache could take far more memory


@dataclass(frozen=True, slots=True)
class PutReport:
    """The result of `files.put`."""

    versions: tuple[CID, ...]
    """The new versions, oldest first."""
    skipped: tuple[int, ...]
    """The steps of the folders whose files the ref already had."""
    file_bytes: int
    """The size of the files of the new versions."""
    stored_bytes: int
    """The size of the new versions' nodes and chunks, without those that they share with their parents."""


def put(
    store: Store,
    paths: FilePath | Iterable[FilePath],
    parent: Parents = None,
    *,
    ref: str | None = None,
    step: int | None = None,
    codec: CodecLike | Compressor = "lossless",
    feedback: Literal["ef21"] | None = None,
    meta: Mapping[Any, Any] | None = None,
    progress: Progress | None = None,
) -> PutReport:
    """Store checkpoints as a chain of versions, from which `files.get` writes the same files again.

    Each of `paths` is a tensor file, the folder of one checkpoint, or a folder of `checkpoint-N` folders. The shards
    of one model make one version, and so do files of one folder with a JSON file among them. A folder named
    `checkpoint-N` gets the step N, and is skipped if `ref` has it.

    `parent` and `step` apply to the first version, and `step` takes the place of the folders' numbers. The other
    options are those of `Store.put`. `progress` gets the bytes read and their total, from any thread. Returns a
    `PutReport`.

    Raises the errors of `load` for a file that is named directly; in a folder, such a file is kept as bytes. Raises
    ConflictError if a file changes while it is read, or if a numbered folder does not fit the steps that `ref` has.
    Versions that were stored before an error remain.

        report = files.put(store, "out", ref="run")
    """
    context_of(store)  # raises if `store` is not a Store
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    checkpoints = find_checkpoints(paths if is_many else [paths], store.path)  # type: ignore[arg-type,list-item]
    return put_checkpoints(store, checkpoints, parent, ref, step, codec, feedback, meta, progress, lambda cid: None)


def put_checkpoints(
    store: Store,
    checkpoints: list[Checkpoint],
    parent: Parents,
    ref: str | None,
    step: int | None,
    codec: CodecLike | Compressor,
    feedback: Literal["ef21"] | None,
    meta: Mapping[Any, Any] | None,
    progress: Progress | None,
    on_version: Callable[[CID], None],
) -> PutReport:
    context = context_of(store)
    fits_cache = all(each.size <= CACHE_BYTES for each in checkpoints)  # or each base is evicted before its next use
    context = replace(context, cache=Cache(min(context.cache.limit, CACHE_BYTES) if fits_cache else 0))
    meter = _Meter(checkpoints, check_progress(progress))
    if not isinstance(meta, Mapping | None):
        raise InvalidInputError(f"meta must be a dict, not {type(meta).__name__}")
    if step is not None:  # it takes the place of the folders' numbers
        checkpoints = [replace(each, step=None) for each in checkpoints]
    head = resolve(context.database, ref) if ref is not None and ref in store.refs else None
    new, skipped = [], []
    for checkpoint in checkpoints:
        if ref and head and checkpoint.step is not None and checkpoint.step <= head.step:
            if check_stored(checkpoint, head, ref):
                skipped.append(checkpoint.step)
            parent = None  # it applied to the first checkpoint
            meter.finish(checkpoint)
        else:
            new.append(checkpoint)
    versions, stored_bytes = [], 0
    for checkpoint in new:
        value, attachments, file_meta = read_checkpoint(checkpoint)
        step = checkpoint.step if step is None else step
        with no_fork():
            link = put_version(
                context, value, parent, ref, step, codec, feedback, {**(meta or {}), **file_meta}, attachments
            )
            stored_bytes += _added_bytes(Node(context.database, link))
        versions.append(cid := link.cid())
        parent, step = None if ref else cid, None
        on_version(cid)
        meter.finish(checkpoint)
    return PutReport(tuple(versions), tuple(skipped), sum(each.size for each in new), stored_bytes)


class _Meter:
    """Reports the bytes read. Some are read twice or not at all, so the count is corrected after each checkpoint."""

    def __init__(self, checkpoints: list[Checkpoint], progress: Progress) -> None:
        self._progress, self._total = progress, sum(each.size for each in checkpoints)
        self._finished = self._read = 0
        for checkpoint in checkpoints:
            for file in checkpoint.files.values():
                file.on_read = partial(self._add, checkpoint.size)

    def _add(self, most: int, size: int) -> None:
        self._read = min(self._read + size, most)
        self._progress(self._finished + self._read, self._total)

    def finish(self, checkpoint: Checkpoint) -> None:
        self._finished, self._read = self._finished + checkpoint.size, 0
        self._progress(self._finished, self._total)


def _added_bytes(node: Node) -> int:
    """Takes the chunks' sizes from the payload entries: asking LMDB for a block's size reads the whole block."""
    blocks, shared = BlockSet(), set()
    with suppress(CorruptError):  # a damaged parent only makes the count larger
        if (parent := node.parent()) and parent.has_payload():
            blocks.add(parent, with_payload=False)
            shared = _chunks(parent)
    nodes = [node.link, *blocks.add(node, with_payload=False)]
    return sum(node.database.size(link) or 0 for link in nodes) + sum(each.length for each in _chunks(node) - shared)


def _chunks(node: Node) -> set[Chunk]:
    entries = (content.entry(array) for content in node.contents.values() for array in range(len(content.payload)))
    return {chunk for entry in entries for chunk in entry.read_chunks(node.database)}
