"""`Store.gc` on a remote: copy the live blocks out of wasteful packs, and delete the objects that no ref names.

Its safety rests on no lock and no clock. Before it deletes, it starts a new generation and adds a record to every ref's
log, called a *fence*. A push that began earlier has either moved its ref before the fence, and then its objects are
spared, or it fails to move its ref and starts over. `grace` only keeps a running push from having to upload again.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache

from gradstore.blocks.remote import packs
from gradstore.blocks.remote.generations import current_generation, start_generation
from gradstore.blocks.remote.index import Index, Location, Segment
from gradstore.blocks.remote.objects import RangeReader, Storage
from gradstore.blocks.remote.ref_state import RefState, expired_path
from gradstore.blocks.remote.reflog import RefLog, RefUpdate
from gradstore.errors import CorruptError
from gradstore.history.arguments import check_seconds
from gradstore.history.walk import Progress, check_progress
from gradstore.ipld.link import Link
from gradstore.retention.gc import GcReport
from gradstore.retention.remote.contents import RefContents, gc_as_conflict, overtaken
from gradstore.runtime.threads import overlapped

DEFAULT_GRACE = 3600
WASTE_SHARE = 0.05  # a pack with less dead data than this is not worth copying

_FOLDERS = ("packs", "index", "expired")
_OBJECT = re.compile(r"packs/[0-9a-f]{32}\.car|(index|expired)/[0-9a-f]{32,48}")
_UNFINISHED = re.compile(r"\w+/\.gradstore-[0-9a-f]{16}\.partial")


def gc(objects: Storage, grace: float | None, dry_run: bool, progress: Progress | None) -> GcReport:
    check_seconds("grace", grace := DEFAULT_GRACE if grace is None else grace)
    progress = check_progress(progress)
    try:
        with gc_as_conflict(objects):
            collector = _Collector(objects, grace, progress)
            return collector.estimate() if dry_run else collector.sweep()
    except CorruptError as error:
        raise CorruptError(f"gc does not sweep a damaged remote; run `verify` for details: {error}") from error


class _Collector:
    """The constructor lists the objects, finds the blocks that the refs need, and chooses the packs to replace."""

    def __init__(self, objects: Storage, grace: float, progress: Progress) -> None:
        self._objects, self._progress = objects, progress
        self._log, self._reader = RefLog(objects), RangeReader(objects)
        self._packs_of = cache(self._read_packs_of)
        self._list(grace)  # first: each listed object must be older than the generation that this gc starts
        self._log.check()
        updates = [update for update in map(self._log.read, self._log.names()) if update]
        self._refs = [RefContents(self._reader, update) for update in updates]
        self._generation = max([current_generation(objects), *(ref.state.generation for ref in self._refs)])
        self._named = self._named_by(updates)
        live: dict[tuple[bytes, int], tuple[Link, Location]] = {}
        self._row_counts: dict[RefContents, int] = {}
        for done, ref in enumerate(self._refs, 1):
            self._row_counts[ref] = len(needed := ref.needed())
            live |= {(location.pack, location.offset): (link, location) for link, location in needed.items()}
            self._report_progress(0, done, len(self._refs))
        used = Counter[str]()
        for link, location in live.values():
            used[packs.path_of(location.pack)] += packs.section_bytes(link, location.length)
        self._waste = {
            path: waste
            for path, size in self._sizes.items()
            if path.startswith("packs/")
            and (waste := size - (used[path] and used[path] + packs.HEADER_BYTES)) > WASTE_SHARE * size
        }
        self._replaced = self._old.intersection(self._waste)
        self._moving = {link: at for link, at in live.values() if packs.path_of(at.pack) in self._replaced}

    def estimate(self) -> GcReport:
        garbage = self._replaced | (self._old - self._named)
        written = sum(packs.section_bytes(link, location.length) for link, location in self._moving.items())
        rewritten = self._refs_to_rewrite()
        kept = {segment.path for ref in self._refs if ref not in rewritten for segment in ref.state.segments}
        for ref in rewritten:
            garbage |= self._old.intersection(segment.path for segment in ref.state.segments) - kept
            written += Segment(b"", self._row_counts[ref]).nbytes
        return self._report(garbage, written, self._named)

    def sweep(self) -> GcReport:
        written = self._replace_packs()
        named = self._named_by(map(self._log.read, self._log.names()))
        if garbage := self._old - named:
            garbage -= self._fence(garbage)
        for done, _ in enumerate(overlapped(self._objects.delete, sorted(garbage | self._unfinished)), 1):
            self._report_progress(2, done, len(garbage) + len(self._unfinished))
        return self._report(garbage, written, named)

    def _list(self, grace: float) -> None:
        now, self._sizes = time.time(), dict[str, int]()
        self._old, self._unfinished = set[str](), set[str]()
        for path, size, modified in (each for folder in _FOLDERS for each in self._objects.listing(folder)):
            self._sizes[path] = size
            if _OBJECT.fullmatch(path) and (not grace or now - modified >= grace):
                self._old.add(path)
            elif _UNFINISHED.fullmatch(path) and now - modified >= max(grace, DEFAULT_GRACE):
                self._unfinished.add(path)  # deleting a file that is still being written would fail its push
            elif not _OBJECT.fullmatch(path):
                del self._sizes[path]

    def _refs_to_rewrite(self) -> list[RefContents]:
        return [ref for ref in self._refs if not self._replaced.isdisjoint(map(packs.path_of, ref.packs))]

    def _replace_packs(self) -> int:
        """Copy the live blocks of the wasteful packs, and point the refs at the copies. Return the bytes written."""
        versions = {link for ref in self._refs for link in ref.versions}
        kinds: list[dict[Link, int]] = [{}, {}, {}]  # versions, other nodes and chunks, as in a push
        for link, location in sorted(self._moving.items(), key=lambda item: item[1]):
            kinds[0 if link in versions else 1 if link.is_node else 2][link] = location.length
        moved, written = dict[Link, Location](), 0
        for pack, _ in packs.upload(self._objects, self._borrow_moving, kinds, self._generation):
            moved |= pack
            if packs.path_of((last := max(pack.values())).pack) not in self._sizes:
                written += last.offset + last.length
            self._report_progress(1, len(moved), len(self._moving))
        for ref in self._refs_to_rewrite():  # a ref that cannot be rewritten keeps its packs until the next gc
            segments = ref.rewrite(self._log, moved) or []
            written += sum(segment.nbytes for segment in segments if segment.path not in self._sizes)
        return written

    def _borrow_moving(self, links: Sequence[Link], use: Callable[[list[memoryview]], bytes]) -> bytes:
        blocks = dict(packs.download(self._reader, ((link, self._moving[link]) for link in links)))
        return use([memoryview(blocks[link]) for link in links])

    def _fence(self, garbage: Collection[str]) -> set[str]:
        """Start a generation and fence every ref, even a dropped or new one. Return the objects that they name."""
        generation = self._generation + 1
        condemned = (bytes.fromhex(path[6:-4]) for path in garbage if path.startswith("packs/"))
        if not start_generation(self._objects, generation, condemned):
            raise overtaken(self._objects)

        def fence(name: str) -> RefUpdate | None:
            while True:
                update, value = self._log.newest(name), None
                if update and update.value is not None:
                    if (state := RefState.of(update, self._objects.where)).generation > generation:
                        raise overtaken(self._objects)
                    value = state._replace(generation=generation).to_value()
                if self._log.swap(name, update, value):
                    return update if value else None

        named = self._named_by(list(overlapped(fence, self._log.names(with_dropped=True))))
        if current_generation(self._objects) != generation:
            raise overtaken(self._objects)
        return named

    def _named_by(self, updates: Iterable[RefUpdate | None]) -> set[str]:
        paths: set[str] = set()
        for state in (RefState.of(update, self._objects.where) for update in updates if update):
            paths.add(expired_path(state.expired))
            for segment in state.segments:
                paths |= {segment.path, *self._packs_of(segment)}
        return paths

    def _read_packs_of(self, segment: Segment) -> list[str]:
        return list(map(packs.path_of, {location.pack for _, location in Index(self._reader).rows(segment)}))

    def _report(self, garbage: set[str], written: int, named: set[str]) -> GcReport:
        young = self._sizes.keys() - self._old - self._unfinished
        spared = sum(self._waste.get(path, 0) if path in named else self._sizes[path] for path in young)
        deleted = garbage | self._unfinished
        return GcReport(0, len(deleted), max(sum(map(self._sizes.__getitem__, deleted)) - written, 0), spared)

    def _report_progress(self, stage: int, done: int, total: int) -> None:
        """Marking, copying and deleting each count as a third of the work."""
        self._progress(1000 * stage + 1000 * done // total, 3000)
