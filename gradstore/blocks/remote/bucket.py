"""Named objects in S3, Google Cloud Storage or Azure, through obstore."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from gradstore.blocks.remote import credentials
from gradstore.errors import InvalidInputError, NotFoundError, StorageError
from gradstore.runtime.lazy import lazy
from gradstore.runtime.threads import interruptibly

RETRIES = {
    "max_retries": 5,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 3},
}
TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "60s", "timeout": "15min"}
SMALL_BYTES = 1 << 16

_NO_BUCKET = re.compile("<Code>(NoSuchBucket|ContainerNotFound)<")


@cache
def _first_process() -> int:
    return os.getpid()


class Bucket:
    def __init__(self, address: Any) -> None:
        """`address` is a URL, or an obstore store that the user has set up."""
        try:
            import obstore
        except ImportError:
            raise InvalidInputError("object stores need obstore: pip install 'gradstore[remote]'") from None
        self._obstore, self._errors, self._address = obstore, obstore.exceptions, address
        self.where = address if isinstance(address, str) else f"the {type(address).__name__} given"
        self._client = self._connect(TIMEOUTS)

    @lazy
    def _uploader(self) -> Any:
        """To obstore, a server is silent for as long as a request takes to send, and a pack may take minutes."""
        return self._connect({name: limit for name, limit in TIMEOUTS.items() if name != "read_timeout"})

    def _connect(self, timeouts: dict[str, str]) -> Any:
        if not isinstance(self._address, str):
            return self._address
        options: dict[str, Any] = {
            "client_options": timeouts | credentials.client_options(urlsplit(self._address).scheme),
            "retry_config": RETRIES,
        }
        try:
            return self._obstore.store.from_url(self._address, **options)
        except (self._errors.BaseError, ValueError) as error:
            raise InvalidInputError(f"cannot use {self.where}: {_cause(error)}") from None

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        with self._using("read"):
            try:
                if length is None:
                    return memoryview(interruptibly(lambda: self._client.get(name).bytes()))[start:]
                return memoryview(_ask(self._client.get_range, name, start=start, length=length) if length else b"")
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):
                    raise
                return None
            except self._errors.GenericError as error:
                if re.search("416 Range|InvalidRange|Wanted range starting", str(error)):
                    return memoryview(b"")
                raise

    def size(self, name: str) -> int | None:
        with self._using("read"):
            try:
                return int(_ask(self._client.head, name)["size"])
            except FileNotFoundError:
                return None

    def names(self, folder: str) -> list[str]:
        with self._using("list"):
            found = _ask(self._client.list_with_delimiter, folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def write(self, name: str, data: bytes) -> None:
        self._put(name, data, "overwrite")

    def create(self, name: str, data: bytes) -> bool:
        return self._put(name, data, "create")

    def _put(self, name: str, data: bytes, mode: str) -> bool:
        client = self._client if len(data) <= SMALL_BYTES else self._uploader
        with self._using("write to"):
            try:
                _ask(client.put, name, data, mode=mode, use_multipart=False)
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                if mode == "create":
                    return False
                raise
        return True

    @contextmanager
    def _using(self, verb: str) -> Iterator[None]:
        if _first_process() != os.getpid():  # its threads did not come along, and a request would wait for ever
            raise InvalidInputError(
                f"cannot {verb} {self.where}: obstore does not work in a process that was forked after it was used; "
                "start workers with spawn or forkserver"
            )
        try:
            yield
        except BaseException as error:  # not chained, or a traceback would print it whole
            if isinstance(error, NotImplementedError) or type(error).__name__ == "PanicException":
                raise InvalidInputError(f"cannot {verb} {self.where} as it is set up: {_cause(error)}") from None
            if not isinstance(error, self._errors.BaseError | OSError):
                raise
            if _NO_BUCKET.search(str(error)):
                raise NotFoundError(f"the bucket of {self.where} does not exist; create it first") from None
            raise StorageError(f"cannot {verb} {self.where}: {_cause(error)}") from None


def _ask(method: Callable[..., Any], *arguments: object, **options: object) -> Any:
    return interruptibly(lambda: method(*arguments, **options))


def _cause(error: BaseException) -> str:
    """In one line, with the gist of the server's XML."""
    text = str(error).partition("\n\nDebug source")[0]
    answer = [found[1] for tag in ("Code", "Message") if (found := re.search(f"<{tag}>([^<]*)<", text))]
    return credentials.without_secrets(" ".join([*text.partition("<")[0].split(), *answer]))
