"""The `Store` facade. Each method calls one layer down. The transfer code is imported only when it is used."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import EllipsisType
from typing import Any, Literal

from multiformats import CID

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.compaction import CompactReport, compact
from gradstore.blocks.lmdb.local import LocalDatabase, local
from gradstore.blocks.remote.objects import Storage
from gradstore.codecs.compressor import Compressor
from gradstore.codecs.registry import CodecLike
from gradstore.errors import InvalidInputError, NotFoundError
from gradstore.history import commit, refs
from gradstore.history.ancestry import line, oldest_where
from gradstore.history.arguments import check_step_range
from gradstore.history.following import follow
from gradstore.history.revisions import Revision, Revisions, find_root, label, locate, resolve
from gradstore.history.usage import Stats, count_usage
from gradstore.history.version import Version, loaded_version
from gradstore.history.walk import Progress
from gradstore.retention.drop import DropReport, drop
from gradstore.retention.expire import ExpireReport, expire
from gradstore.retention.gc import GcReport, gc
from gradstore.retention.rescue import RescueReport, rescue
from gradstore.retention.restorable import restorable_steps
from gradstore.runtime.cache import Cache
from gradstore.runtime.forks import no_fork
from gradstore.runtime.lazy import Once, lazy
from gradstore.runtime.threads import default_threads
from gradstore.tensorlogic.context import Context, Resolver
from gradstore.tensorlogic.get import Request, get, replay
from gradstore.tensorlogic.put import put
from gradstore.tensorlogic.recompress import recompress
from gradstore.tensorlogic.verify import VerifyReport, verify
from gradstore.transfer.addresses import Address, File, absolute, store_folder
from gradstore.transfer.report import TransferReport
from gradstore.values.frameworks import Framework, builder

DEFAULT_CACHE_BYTES = 1 << 30

Mode = Literal["r", "r+", "a"]


class Store:
    """A folder of versions. One handle may be shared by threads, and passed to forked or spawned processes.

    A `revision` is a CID, a `Version`, a ref's name, "run@STEP" or "run~N". A call raises NotFoundError for an unknown
    revision, InvalidInputError for a bad argument, CorruptError for damaged data, and StorageError if the disk or the
    network fails. `progress` is called with the work done and its total. With `dry_run`, a call only reports.
    """

    def __init__(
        self,
        path: Address,
        mode: Mode = "a",
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        threads: int | None = None,
        trust_tapes: bool = False,
        optimizer: Any = None,
    ) -> None:
        _check_options(mode, cache_bytes, threads, trust_tapes)
        self._set_up(absolute(path), mode, cache_bytes, threads, trust_tapes, optimizer)
        self._context = self._open(may_create=True)

    def _set_up(
        self, path: Address, mode: Mode, cache_bytes: int, threads: int | None, trust_tapes: bool, optimizer: Any
    ) -> None:
        self.path, self.mode = path, mode
        self._cache_bytes, self._threads, self._trusts_tapes = cache_bytes, threads, trust_tapes
        self._optimizer, self._resolver = optimizer, Once[Resolver]()
        self._before_close: list[Callable[[BaseException | None], None]] = []

    def _open(self, may_create: bool) -> Context:
        database = _open_database(self.path, self.mode, may_create)
        threads = self._threads or default_threads(database.waits)
        return Context(database, Cache(self._cache_bytes), threads, self._resolve if self._trusts_tapes else None)

    @lazy
    def _context(self) -> Context:
        """Only an unpickled handle gets here. It must not make an empty store on a machine that lacks the folder."""
        try:
            return self._open(may_create=False)
        except NotFoundError as error:
            raise NotFoundError(f"a pickled handle reopens its store by path, but {error}") from None

    @property
    def _database(self) -> Database:
        return self._context.database

    def _resolve(self, *arguments: Any) -> dict[str, Any]:
        """The resolver belongs to a layer above this one, and needs PyTorch, so it is imported on first use."""
        builder("torch")  # raises a clear error if PyTorch is not installed
        new_resolver = import_module("gradstore.torch.restoring").new_resolver
        return self._resolver(lambda: new_resolver(self, self._optimizer))(*arguments)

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
        """Store an array, or a tree of arrays and scalars, as a new version. Returns its CID once it is on disk.

        `ref` alone appends to that ref. With `parent` too, the ref must be at a parent or not exist, or ConflictError
        is raised. `step` defaults to the first parent's plus one. `codec` is a codec, its text, a dict of those by name
        pattern, or a `Compressor`. With `feedback="ef21"`, a lossy codec codes the difference from the first parent.
        `meta` holds plain values, and `attachments` holds further trees by name. Too large a value raises LimitError.

        Example: `cid = store.put({"w": gradient}, ref="run", meta={"loss": 1.9})`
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
        approximate: bool = False,
    ) -> Any:
        """Return the value that was put, or one of its attachments, as fresh "numpy", "torch" or "jax" arrays.

        `names` picks tensors by name or `fnmatch` pattern. `like` is a template for the container types, such as
        NamedTuples. Raises NoPayloadError if the version has expired or holds only fingerprints.

        A taped step needs `trust_tapes`. It raises ReplayError if this machine gives other bits, unless `approximate`.

        Example: `store.get("run@100", names="encoder.*", framework="torch")`
        """
        with no_fork():
            request = Request(names, attachment, framework, like, approximate)
            return get(self._context, resolve(self._database, revision), label(revision), request)

    def info(self, revision: Revision) -> Version:
        """Describe a version and its tensors without decoding them, as in `store.info("run").tensors["w"].norm`."""
        return loaded_version(resolve(self._database, revision))

    def log(self, revision: Revision) -> Iterator[Version]:
        """Iterate lazily over a version and its first parents, newest first."""
        return map(Version, line(resolve(self._database, revision)))

    def follow(self, ref: str, *, last: int = 0, interval: float = 1.0) -> Iterator[Version]:
        """Yield the `last` newest versions of a ref, oldest first, and then each new one as it is written, without end.

        The ref is read every `interval` seconds. If it moves to another history, as when a run resumes from an earlier
        step, this warns and goes on from where the histories part. Raises NotFoundError if the ref is dropped.

        Example: `for version in store.follow("run"): print(version.step, version.meta)`
        """
        return follow(self._database, ref, last, interval)

    def restorable(self, revision: Revision, *, start: int | None = None) -> list[int]:
        """List the steps of a history, from `start` on, for which the store holds all that an exact result needs.

        That is a `restore` in a recorded run, and a `get` in any other history. No payload is read, so `verify` and
        `audit` may still find a fault. The list is empty for a DDP rank other than 0, which has no weights of its own.

        Example: `restore(store, f"run@{store.restorable('run')[-1]}", model, optimizer)`
        """
        check_step_range(start, None)
        with no_fork():
            if (head := resolve(self._database, revision)).step < (start or 0):
                return []
            return restorable_steps(head, oldest_where(head, lambda node: node.step >= start) if start else None)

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
        approximate: bool = False,
    ) -> Iterator[tuple[Version, Any]]:
        """Yield `(version, value)` for each step in `start <= step < stop`, oldest first, decoding each once.

        The options are those of `get`. With `attachment`, versions that lack that attachment are skipped.

        Example: `for version, gradients in store.replay("run", 100, 200): ...`
        """
        with no_fork():
            request = Request(names, attachment, framework, like, approximate)
            return replay(self._context, resolve(self._database, revision), label(revision), request, start, stop)

    def verify(
        self, revision: Revision | None = None, *, deep: bool = False, progress: Progress | None = None
    ) -> VerifyReport:
        """Check every block of a history, or of the whole store. `deep` also decodes each tensor and checks its digest.

        Damage is not raised, but listed in the report. Example: `assert store.verify("run", deep=True).ok`
        """
        return verify(self._context, None if revision is None else locate(self._database, revision), deep, progress)

    def stats(self, revision: Revision | None = None, *, progress: Progress | None = None) -> Stats:
        """Count raw and stored bytes by run, tensor and codec, for one history or the whole store."""
        runs = None if revision is None else {label(revision): locate(self._database, revision)}
        return count_usage(self._database, runs, progress)

    @property
    def refs(self) -> Mapping[str, CID]:
        """A read-only mapping from each ref's name to its version's CID."""
        return refs.Refs(self._database)

    @property
    def heads(self) -> list[CID]:
        """The unnamed heads: versions that were put without a ref or left behind by `set_ref`."""
        return [link.cid() for link in self._database.records(refs.read_heads)]

    def set_ref(self, name: str, revision: Revision, *, expect: Revision | EllipsisType | None = ...) -> None:
        """Point a ref at a version. A version that it leaves behind becomes an unnamed head.

        With `expect`, raises ConflictError unless the ref is at that revision or, for `expect=None`, does not exist.
        """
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
        """Copy a history under another codec to the ref `to`, with the same steps, meta and digests. Returns its CID.

        A later call with the same codec resumes or extends the copy. If `to` holds anything else, raises ConflictError.
        The copy has no tapes: a taped step gets its gradients' values or, with "fingerprint", only their digests.

        Example: `store.recompress("run", "archive", codec="lossless:level=max")`
        """
        head = resolve(self._database, revision)
        return recompress(self._context, head, label(revision), to, codec, feedback, progress).cid()

    def drop(self, *names: Revision, heads: bool = False, dry_run: bool = False) -> DropReport:
        """Remove refs by name, unnamed heads by CID, or with `heads=True` all heads. `gc` frees their blocks.

        `drop`, `expire` and `gc` also work on a remote in a folder or a bucket, if it was opened with mode "r+".

        Example: `gradstore.open("s3://bucket/runs", "r+").drop("old-run")`
        """
        if not names and not heads:
            raise InvalidInputError("name a ref or an unnamed head to drop, or ask for all unnamed heads")
        if objects := self._remote_objects(dry_run):
            from gradstore.retention.remote.drop import drop as drop_on_remote

            return drop_on_remote(objects, [self._ref_name(name, "drop") for name in names], dry_run)
        return drop(local(self._database), names, heads, dry_run)

    def expire(
        self, name: Revision, *, keep_last: int | None = None, keep_every: int | None = None, dry_run: bool = False
    ) -> ExpireReport:
        """Give up old payloads of a ref or unnamed head, for `gc` to free. Nodes, digests, statistics and meta stay.

        These keep their payloads: the newest `keep_last` versions (by default one), the steps that are multiples of
        `keep_every`, the steps needed to restore those in a recorded run, and whatever other refs and heads need.

        Example: `store.expire("run", keep_last=100, keep_every=1000)`
        """
        if objects := self._remote_objects(dry_run):
            from gradstore.retention.remote.expire import expire as expire_on_remote

            return expire_on_remote(objects, self._ref_name(name, "expire"), keep_last, keep_every, dry_run)
        return expire(local(self._database), name, keep_last, keep_every, dry_run)

    def gc(self, *, grace: float | None = None, dry_run: bool = False, progress: Progress | None = None) -> GcReport:
        """Delete the blocks of dropped versions, expired payloads and failed puts. Writers can run meanwhile.

        On a remote, objects that were written in the last `grace` seconds (by default 3600) stay, so that a running
        push need not upload them again. Even 0 is safe. Raises ConflictError if another gc of the remote starts.

        Example: `gradstore.open("s3://bucket/runs", "r+").gc(grace=0).freed_bytes`
        """
        if objects := self._remote_objects(dry_run):
            from gradstore.retention.remote.gc import gc as gc_on_remote

            return gc_on_remote(objects, grace, dry_run, progress)
        if grace:
            raise InvalidInputError("grace is for remotes; a local store keeps no times, and its gc deletes at once")
        return gc(local(self._database), dry_run, progress)

    def _remote_objects(self, dry_run: bool) -> Storage | None:
        """The objects of a remote, after checking that this handle may shrink it; None for a local store."""
        if isinstance(self._database, LocalDatabase):
            return None
        from gradstore.transfer.connect import objects_to_shrink

        return objects_to_shrink(self._database, may_write=dry_run or self.mode == "r+")

    def _ref_name(self, revision: Revision, verb: str) -> str:
        return refs.root_name(find_root(self._database, revision, verb))

    def compact(self, *, dry_run: bool = False) -> CompactReport:
        """Shrink the data file after a `gc`. Raises ConflictError if another process has the store open."""
        return compact(local(self._database), dry_run)

    def rescue(self) -> RescueReport:
        """Rebuild damaged refs and other records, and keep each unreachable version as an unnamed head."""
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

        `since` leaves out the blocks that a store with those revisions already has. `depth` exports only that many of
        the newest versions, with the bases that they need.

        Example: `store.export_car("run", "run.car", since="run@1000")`
        """
        from gradstore.transfer.export_car import export_car

        return export_car(self._database, revisions, file, since, depth, progress)

    def import_car(
        self, file: File, *, to: str | None = None, force: bool = False, progress: Progress | None = None
    ) -> TransferReport:
        """Check every block of a CAR file, and add all of its histories or none.

        Raises ConflictError if an existing ref would not move forward, unless `force` is set. `to` renames the history,
        if the file has only one.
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
        """Send refs, and the blocks that the remote lacks, to a folder, a bucket or a Kubo node. A second call resumes.

        `revisions` may hold patterns; None means all refs. `to` gives a single ref another name on the remote. Raises
        ConflictError if the remote's ref would not move forward, unless `force` is set.

        Example: `store.push("s3://bucket/runs", "run/*")`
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

        With `repair`, only replace the damaged and missing blocks of the local histories in `revisions`, or of all.

        Example: `store.pull("s3://bucket/runs", "run", depth=100)`
        """
        from gradstore.transfer.pull import pull

        return pull(self._database, remote, revisions, to, depth, force, repair, progress)

    def close(self) -> None:
        """Write the pending steps of this handle's recorders, and close the files. Closing twice is harmless."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        """`error` is the exception that ended the `with` block, which the recorders need to know."""
        with ExitStack() as closing:
            closing.callback(self._close_files)
            while self._before_close:
                closing.callback(self._before_close.pop(0), error)

    def _close_files(self) -> None:
        try:
            self._database.close()
        except NotFoundError:  # an unpickled handle whose store is missing
            return
        with no_fork():
            self._context.cache.clear()
            self._resolver = Once()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self._close(next((each for each in _ if isinstance(each, BaseException)), None))

    def __getstate__(self) -> dict[str, Any]:
        options: dict[str, Any] = {"cache_bytes": self._cache_bytes, "threads": self._threads}
        options |= {"trust_tapes": self._trusts_tapes, "optimizer": self._optimizer}
        return {"path": self.path, "mode": self.mode, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The store is reopened on first use. An error here would kill a pool's worker, and the pool would hang."""
        self._set_up(**state)

    def __repr__(self) -> str:
        return f"<Store {str(self.path)!r}, mode {self.mode!r}>"


def open(
    path: Address,
    mode: Mode = "a",
    *,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    threads: int | None = None,
    trust_tapes: bool = False,
    optimizer: Any = None,
) -> Store:
    """Open the store in the folder `path`. Mode "a" reads and adds, and creates the store if needed; "r" only reads.

    Mode "r" also opens a remote or a CAR file, and fetches blocks as they are needed. Mode "r+" changes a store that
    must exist, and on a remote allows `drop`, `expire` and `gc`. `cache_bytes` bounds the decoded bases that are kept
    between calls. `threads` defaults to one per core, up to 16. Raises NotFoundError if mode "r" or "r+" finds no
    store, and FormatVersionError if a newer release wrote it.

    `trust_tapes` lets reads rebuild taped steps, which runs the tensor operators that the store lists. If such a run
    has an optimizer from outside `torch.optim`, pass its class as `optimizer`, or a list of them.

    Example: `with gradstore.open("runs.gs") as store: ...`
    """
    return Store(path, mode, cache_bytes=cache_bytes, threads=threads, trust_tapes=trust_tapes, optimizer=optimizer)


def context_of(store: Store) -> Context:
    """The database, cache and thread count of a store, for the layers above it."""
    if not isinstance(store, Store):
        raise InvalidInputError(f"expected a store, as `gradstore.open` gives it, not {store!r:.80}")
    return store._context


@contextmanager
def before_close(store: Store, callback: Callable[[BaseException | None], None]) -> Iterator[None]:
    """Within the block, closing `store` first calls `callback`, with the exception that ended the store's `with`."""
    store._before_close.append(callback)
    try:
        yield
    finally:
        store._before_close = [each for each in store._before_close if each is not callback]


def optimizer_of(store: Store) -> Any:
    """The option `optimizer` of `open`."""
    context_of(store)  # raises if `store` is not a Store
    return store._optimizer


def _open_database(address: Address, mode: Mode, may_create: bool) -> Database:
    if folder := store_folder(address, writable=mode == "a"):
        return LocalDatabase(folder, writable=mode != "r", may_create=may_create and mode == "a")
    from gradstore.transfer.connect import open_in_place

    return open_in_place(address)


def _check_options(mode: object, cache_bytes: object, threads: object, trust_tapes: object) -> None:
    if not isinstance(trust_tapes, bool):
        raise InvalidInputError(f"trust_tapes must be True or False, not {trust_tapes!r}")
    if mode not in ("r", "r+", "a"):
        raise InvalidInputError(f"mode must be 'r' (read), 'r+' (change) or 'a' (change or create), not {mode!r}")
    if not isinstance(cache_bytes, int) or cache_bytes < 0:
        raise InvalidInputError(f"cache_bytes must be an integer from 0 up, not {cache_bytes!r}")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InvalidInputError(f"threads must be an integer from 1 up, not {threads!r}")
