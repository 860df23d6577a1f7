"""Named objects in S3, Google Cloud Storage or Azure, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from gradstore.errors import InvalidInputError, NotFoundError, StorageError
from gradstore.runtime.overlap import interruptibly

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")

RETRIES = {
    "max_retries": 5,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 3},
}
TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "60s", "timeout": "5min"}

_SECRET_NAME = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN|PASSWORD|SERVICE_ACCOUNT).*", re.IGNORECASE)
_ENDPOINTS = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AZURE_STORAGE_ENDPOINT")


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
        self._errors = obstore.exceptions
        if not isinstance(address, str):
            self.where, self._client = f"the {type(address).__name__} given", address
            return
        self.where = address
        is_plain_http = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS)
        options: dict[str, Any] = {
            "client_options": TIMEOUTS | ({"allow_http": True} if is_plain_http else {}),
            "retry_config": RETRIES,
        }
        try:
            self._client = obstore.store.from_url(address, **options)
        except (self._errors.BaseError, ValueError) as error:
            raise InvalidInputError(f"cannot use {address}: {_without_secrets(error)}") from None

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        with self._using("read"):
            try:
                if length is None:
                    return memoryview(interruptibly(lambda: self._client.get(name).bytes()))[start:]
                return memoryview(self._ask("get_range", name, start=start, length=length) if length else b"")
            except (FileNotFoundError, self._errors.NotFoundError) as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None
            except self._errors.GenericError as error:
                if re.search("416 Range|InvalidRange|Wanted range starting", str(error)):
                    return memoryview(b"")
                raise

    def size(self, name: str) -> int | None:
        with self._using("read"):
            try:
                return int(self._ask("head", name)["size"])
            except (FileNotFoundError, self._errors.NotFoundError):
                return None

    def names(self, folder: str) -> list[str]:
        with self._using("list"):
            found = self._ask("list_with_delimiter", folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def write(self, name: str, data: bytes) -> None:
        with self._using("write to"):
            self._ask("put", name, data, use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        with self._using("write to"):
            try:
                self._ask("put", name, data, mode="create", use_multipart=False)
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                return False
        return True

    def _ask(self, method: str, *arguments: object, **options: object) -> Any:
        return interruptibly(lambda: getattr(self._client, method)(*arguments, **options))

    @contextmanager
    def _using(self, verb: str) -> Iterator[None]:
        if _first_process() != os.getpid():  # its threads did not come along, and a request would wait for ever
            raise InvalidInputError(
                f"cannot {verb} {self.where}: obstore does not work in a process that was forked after it was used; "
                "start workers with spawn or forkserver"
            )
        try:
            yield
        except (self._errors.BaseError, OSError) as error:  # not chained, or a traceback would print it whole
            if "NoSuchBucket" in str(error):
                raise NotFoundError(f"the bucket of {self.where} does not exist; create it first") from None
            raise StorageError(f"cannot {verb} {self.where}: {_without_secrets(error)}") from None


def _without_secrets(error: Exception) -> str:
    """A server's answer may quote the key, and a URL may carry a signature."""
    text = str(error).partition("\n\nDebug source")[0]
    answer = [found[1] for tag in ("Code", "Message") if (found := re.search(f"<{tag}>([^<]*)<", text))]
    text = " ".join([*text.partition("<")[0].split(), *answer])
    text = re.sub(r"(://)[^/\s]*@|\?\S+", lambda found: found[1] or "", text)
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET_NAME.fullmatch(name):
            text = re.sub(rf"(?<![\w/.-]){re.escape(value)}(?![\w/-])", "***", text)
    return text
