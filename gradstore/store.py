"""The store: the whole product, in methods that each call one layer down. Transfers are imported when used."""

from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Literal

from multiformats import CID

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.compaction import CompactReport, compact
from gradstore.blocks.lmdb.local import LocalDatabase, local
from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError
from gradstore.history import commit, refs
from gradstore.history.ancestry import line
from gradstore.history.revisions import Revision, Revisions, label, locate, resolve
from gradstore.history.usage import Stats, count_usage
from gradstore.history.version import Version, loaded_version
from gradstore.history.walk import Progress
from gradstore.retention.drop import DropReport, drop
from gradstore.retention.expire import ExpireReport, expire
from gradstore.retention.gc import GcReport, gc
from gradstore.retention.rescue import RescueReport, rescue
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.runtime.threads import default_threads
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.get import Request, get, replay
from gradstore.tensorlogic.put import put
from gradstore.tensorlogic.recompress import recompress
from gradstore.tensorlogic.verify import VerifyReport, verify
from gradstore.transfer.addresses import Address, File, absolute, store_folder
from gradstore.transfer.report import TransferReport
from gradstore.values.frameworks import Framework

DEFAULT_CACHE_BYTES = 1 << 30


class Store:
    """A folder of versions. One handle may be shared by threads, and passed to forked or spawned processes."""

    def __init__(
        self,
        path: Address,
        mode: Literal["r", "a"] = "a",
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        threads: int | None = None,
    ) -> None:
        _check_options(mode, cache_bytes, threads)
        self.path, self.mode = absolute(path), mode
        self._database: Database = _open_database(self.path, writable=mode == "a")
        self._context = Context(self._database, Cache(cache_bytes), threads or default_threads(self._database.waits))

    def put(
        self,
        value: Any,
        parent: commit.Parents = None,
        *,
        ref: str | None = None,
        step: int | None = None,
        codec: CodecLike | Compressor = "lossless",
        feedback: Literal["ef21"] | None = None,
        meta: Mapping[Any, Any] | None = None,
        attachments: Mapping[str, Any] | None = None,
    ) -> CID:
        """Store an array, or a tree of arrays and scalars, as a new version. It is on disk when this returns.

        `ref` alone appends to that ref. With `parent` too, the ref must be at a parent or not exist yet.
        With `feedback="ef21"`, a lossy codec codes the difference from what the first parent decodes to.
        """
        with no_fork():
            return put(self._context, value, parent, ref, step, codec, feedback, meta, attachments).cid()

    def get(
        self,
        revision: Revision,
        *,
        names: str | Iterable[str] | None = None,
        attachment: str | None = None,
        framework: Framework = "numpy",
        like: Any = None,
    ) -> Any:
        """The value that was put, or one of its attachments, as fresh arrays.

        `names` picks tensors by name or `fnmatch` pattern. `like` lends its container types, such as NamedTuples.
        """
        with no_fork():
            request = Request(names, attachment, framework, like)
            return get(self._context, resolve(self._database, revision), label(revision), request)

    def info(self, revision: Revision) -> Version:
        """Describe a version and its tensors, without decoding any."""
        return loaded_version(resolve(self._database, revision))

    def log(self, revision: Revision) -> Iterator[Version]:
        """A version and its first parents, newest first, read as they are asked for."""
        return map(Version, line(resolve(self._database, revision)))

    def replay(
        self,
        revision: Revision,
        start: int | None = None,
        stop: int | None = None,
        *,
        names: str | Iterable[str] | None = None,
        attachment: str | None = None,
        framework: Framework = "numpy",
        like: Any = None,
    ) -> Iterator[tuple[Version, Any]]:
        """Each version with `start <= step < stop` and its value, oldest first, decoding each once.

        With `attachment`, it yields just the versions that have one of that name.
        """
        with no_fork():
            request = Request(names, attachment, framework, like)
            return replay(self._context, resolve(self._database, revision), label(revision), request, start, stop)

    def verify(
        self, revision: Revision | None = None, *, deep: bool = False, progress: Progress | None = None
    ) -> VerifyReport:
        """Check every block of a history, or of the whole store. `deep` also decodes and checks each tensor."""
        return verify(self._context, None if revision is None else locate(self._database, revision), deep, progress)

    def stats(self, revision: Revision | None = None, *, progress: Progress | None = None) -> Stats:
        """Raw and stored bytes by run, tensor and codec, for one history or the whole store."""
        runs = None if revision is None else {label(revision): locate(self._database, revision)}
        return count_usage(self._database, runs, progress)

    @property
    def refs(self) -> Mapping[str, CID]:
        """Each ref's name and version; read-only."""
        return refs.Refs(self._database)

    @property
    def heads(self) -> list[CID]:
        """The unnamed heads: versions that were put without a ref or left behind by `set_ref`."""
        return [link.cid() for link in self._database.records(refs.read_heads)]

    def set_ref(self, name: str, revision: Revision, *, expect: Revision | EllipsisType | None = ...) -> None:
        """Point a ref at a version. With `expect`, only if it is there now; `expect=None` means it must be new."""
        commit.set_ref(local(self._database), name, resolve(self._database, revision), expect)

    def recompress(
        self,
        revision: Revision,
        to: str,
        *,
        codec: CodecLike | Compressor = "lossless:level=max",
        feedback: Literal["ef21"] | None = None,
        progress: Progress | None = None,
    ) -> CID:
        """Rewrite a history under another codec as the new ref `to`, with the same steps, meta and digests.

        Called again, it goes on from where it stopped.
        """
        head = resolve(self._database, revision)
        return recompress(self._context, head, label(revision), to, codec, feedback, progress).cid()

    def drop(self, *names: Revision, heads: bool = False, dry_run: bool = False) -> DropReport:
        """Remove refs, or unnamed heads by CID, or with `heads` all of those. `gc` then frees what only they kept."""
        return drop(local(self._database), names, heads, dry_run)

    def expire(
        self, name: Revision, *, keep_last: int | None = None, keep_every: int | None = None, dry_run: bool = False
    ) -> ExpireReport:
        """Let the payloads of a ref or unnamed head go. Nodes, digests, statistics and meta stay.

        It keeps the newest `keep_last` versions (by default one), the steps that are multiples of `keep_every`, what
        restoring those needs in a recorded run, and what other refs and heads need. `gc` then frees the rest.
        """
        return expire(local(self._database), name, keep_last, keep_every, dry_run)

    def gc(self, *, dry_run: bool = False, progress: Progress | None = None) -> GcReport:
        """Delete what was dropped or has expired, and what failed puts left behind. Writers may go on meanwhile."""
        return gc(local(self._database), dry_run, progress)

    def compact(self, *, dry_run: bool = False) -> CompactReport:
        """Give the room that `gc` has made back to the file system. No other process may have the store open."""
        return compact(local(self._database), dry_run)

    def rescue(self) -> RescueReport:
        """Rebuild damaged records, and keep each version to which nothing leads as an unnamed head."""
        return rescue(local(self._database))

    def export_car(
        self,
        revisions: Revisions,
        file: File,
        *,
        since: Revisions = None,
        depth: int | None = None,
        progress: Progress | None = None,
    ) -> TransferReport:
        """Write histories to a CAR file, given as a path or a binary stream. None means all refs and unnamed heads.

        `since` leaves out what a store with that history has. `depth` takes only the newest so many versions, with
        the bases that they need.
        """
        from gradstore.transfer.export_car import export_car

        return export_car(self._database, revisions, file, since, depth, progress)

    def import_car(
        self, file: File, *, to: str | None = None, force: bool = False, progress: Progress | None = None
    ) -> TransferReport:
        """Add the histories of a CAR file, all or none, once every block has been checked.

        A ref that exists moves only forward, unless forced. `to` gives the file's one history another name.
        """
        from gradstore.transfer.import_car import import_car

        return import_car(self._database, file, to, force, progress)

    def push(
        self,
        remote: Address,
        revisions: Revisions = None,
        *,
        to: str | None = None,
        force: bool = False,
        progress: Progress | None = None,
    ) -> TransferReport:
        """Send refs to a folder, a bucket or a Kubo node: just what it lacks. Called again, it goes on from there.

        `revisions` may hold patterns, such as "run/*"; None means all refs. The remote's ref moves only forward,
        unless forced.
        """
        from gradstore.transfer.push import push

        return push(self._database, remote, revisions, to, force, progress)

    def pull(
        self,
        remote: Address,
        revisions: Revisions = None,
        *,
        to: str | None = None,
        depth: int | None = None,
        force: bool = False,
        repair: bool = False,
        progress: Progress | None = None,
    ) -> TransferReport:
        """Fetch histories from a remote, a CAR file or another store, with options as in `push` and `export_car`.

        With `repair`, it only replaces the damaged and missing blocks of these local histories, or of all.
        """
        from gradstore.transfer.pull import pull

        return pull(self._database, remote, revisions, to, depth, force, repair, progress)

    def close(self) -> None:
        """Let go of the files and the cache; harmless to repeat."""
        self._database.close()
        with no_fork():
            self._context.cache.clear()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        options = {"cache_bytes": self._context.cache.limit, "threads": self._context.threads}
        return {"path": self.path, "mode": self.mode, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Store.__init__(self, **state)

    def __repr__(self) -> str:
        return f"<Store {str(self.path)!r}, mode {self.mode!r}>"


def open(
    path: Address,
    mode: Literal["r", "a"] = "a",
    *,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    threads: int | None = None,
) -> Store:
    """Open the store in the folder `path`. Mode "a" adds to it, creating it if need be; "r" only reads.

    Mode "r" also reads a remote or a CAR file in place, fetching just the blocks that are needed.
    `cache_bytes` bounds the decoded bases that are kept between calls. `threads` defaults to one a core, up to 16.
    """
    return Store(path, mode, cache_bytes=cache_bytes, threads=threads)


def context_of(store: Store) -> Context:
    """The database, cache and thread count of a store, for the layers above it."""
    if not isinstance(store, Store):
        raise InvalidInputError(f"expected a store, as `gradstore.open` gives it, not {store!r:.80}")
    return store._context


def _open_database(address: Address, writable: bool) -> Database:
    if folder := store_folder(address, writable):
        return LocalDatabase(folder, writable)
    from gradstore.transfer.connect import open_in_place

    return open_in_place(address)


def _check_options(mode: object, cache_bytes: object, threads: object) -> None:
    if mode not in ("r", "a"):
        raise InvalidInputError(f"mode must be 'r' (read) or 'a' (read and add), not {mode!r}")
    if not isinstance(cache_bytes, int) or cache_bytes < 0:
        raise InvalidInputError(f"cache_bytes must be an integer from 0 up, not {cache_bytes!r}")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InvalidInputError(f"threads must be an integer from 1 up, not {threads!r}")
