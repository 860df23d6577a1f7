"""Objects in S3, Google Cloud Storage or Azure, through obstore, configured by environment variables."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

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

# By URL scheme, the prefix of the environment variables that configure it.
VARIABLE_PREFIXES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"}
VARIABLE_PREFIXES |= dict.fromkeys(("az", "azure", "abfs", "abfss"), "AZURE_")

_CLIENT_OPTION = re.compile(
    r"ALLOW_(HTTP|INVALID_CERTIFICATES)|(CONNECT_|READ_|POOL_IDLE_)?TIMEOUT|HTTP[12]_ONLY|USER_AGENT"
    r"|PROXY_(URL|CA_CERTIFICATE|EXCLUDES)|POOL_MAX_IDLE_PER_HOST|RANDOMIZE_ADDRESSES"
)
_ENDPOINT = re.compile(r"AWS_ENDPOINT(_URL(_S3)?)?|AZURE_(STORAGE_)?ENDPOINT|GOOGLE_BASE_URL")
_ONE_WORD = re.compile(r"(SECRET_)?ACCESS_KEY(_ID)?|(SESSION_|STORAGE_|BEARER_)?TOKEN|(DEFAULT_)?REGION")
_SECRET = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN|PASSWORD|SERVICE_ACCOUNT).*", re.IGNORECASE)
_FILE = re.compile(
    r"(WEB_IDENTITY|CONTAINER_AUTHORIZATION|FEDERATED)_TOKEN_FILE|SERVICE_ACCOUNT(_PATH)?|APPLICATION_CREDENTIALS"
)
_NO_BUCKET = re.compile("<Code>(NoSuchBucket|ContainerNotFound)<")


@cache
def _first_process() -> int:
    """The id of the process that first used obstore. A forked child inherits the cached value."""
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
        """A client without a read timeout, which in obstore includes sending. A pack may take minutes to send."""
        return self._connect({name: limit for name, limit in TIMEOUTS.items() if name != "read_timeout"})

    def _connect(self, timeouts: dict[str, str]) -> Any:
        if not isinstance(self._address, str):
            return self._address
        client, config = _read_variables(urlsplit(self._address).scheme)
        options: dict[str, Any] = {"client_options": timeouts | client, "config": config, "retry_config": RETRIES}
        try:
            return self._obstore.store.from_url(self._address, **options)
        except (self._errors.BaseError, ValueError) as error:
            raise InvalidInputError(f"cannot use {self.where}: {_cause(error)}") from None

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        with self._translating_errors("read"):
            try:
                if length is None:
                    return memoryview(interruptibly(lambda: self._client.get(name).bytes()))[start:]
                return memoryview(_call(self._client.get_range, name, start=start, length=length) if length else b"")
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):
                    raise
                return None
            except self._errors.GenericError as error:
                if re.search("416 Range|InvalidRange|Wanted range starting", str(error)):
                    return memoryview(b"")
                raise

    def size(self, name: str) -> int | None:
        with self._translating_errors("read"):
            try:
                return int(_call(self._client.head, name)["size"])
            except FileNotFoundError:
                return None

    def names(self, folder: str) -> list[str]:
        with self._translating_errors("list"):
            found = _call(self._client.list_with_delimiter, folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def listing(self, folder: str) -> list[tuple[str, int, float]]:
        with self._translating_errors("list"):
            found = _call(self._client.list_with_delimiter, folder)["objects"]
        return [
            (f"{folder}/{each['path'].rpartition('/')[2]}", each["size"], each["last_modified"].timestamp())
            for each in found
        ]

    def delete(self, name: str) -> None:
        with self._translating_errors("delete from"), suppress(FileNotFoundError):
            _call(self._client.delete, name)

    def write(self, name: str, data: bytes) -> None:
        self._put(name, data, "overwrite")

    def create(self, name: str, data: bytes) -> bool:
        return self._put(name, data, "create")

    def _put(self, name: str, data: bytes, mode: str) -> bool:
        client = self._client if len(data) <= SMALL_BYTES else self._uploader
        with self._translating_errors("write to"):
            try:
                _call(client.put, name, data, mode=mode, use_multipart=False)
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                if mode == "create":
                    return False
                raise
        return True

    @contextmanager
    def _translating_errors(self, verb: str) -> Iterator[None]:
        if _first_process() != os.getpid():  # obstore's threads do not survive a fork, so a request would hang
            raise InvalidInputError(
                f"cannot {verb} {self.where}: obstore does not work in a process that was forked after it was used; "
                "start workers with spawn or forkserver"
            )
        try:
            yield
        except BaseException as error:  # the cause is never chained, since its text may hold credentials
            if isinstance(error, NotImplementedError) or type(error).__name__ == "PanicException":
                raise InvalidInputError(f"cannot {verb} {self.where} as it is set up: {_cause(error)}") from None
            if not isinstance(error, self._errors.BaseError | OSError):
                raise
            if _NO_BUCKET.search(str(error)):
                raise NotFoundError(f"the bucket of {self.where} does not exist; create it first") from None
            raise StorageError(f"cannot {verb} {self.where}: {_cause(error)}") from None


def _call(method: Callable[..., Any], *arguments: object, **options: object) -> Any:
    return interruptibly(lambda: method(*arguments, **options))


def _cause(error: BaseException) -> str:
    """An obstore error on one line, with the code and message from the server's XML answer."""
    text = str(error).partition("\n\nDebug source")[0]
    answer = [found[1] for tag in ("Code", "Message") if (found := re.search(f"<{tag}>([^<]*)<", text))]
    return _without_secrets(" ".join([*text.partition("<")[0].split(), *answer]))


def _without_secrets(text: str) -> str:
    """Remove credentials from a message. A server's answer may quote the key, and a URL may carry a signature."""
    text = re.sub(r"(://)[^/\s]*@|\?\S+", lambda found: found[1] or "", text)
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET.fullmatch(name):
            text = re.sub(rf"(?<![\w/.-]){re.escape(value)}(?![\w/-])", "***", text)
    return text


def _read_variables(scheme: str) -> tuple[dict[str, str], dict[str, str]]:
    """Validate the environment variables for a URL scheme, and return obstore's `client_options` and `config`.

    obstore reads the variables itself, but it ignores those for client options once it is given any, does not expand
    `~` in the paths of credential files, and panics on the values that are refused here.
    """
    prefix, options, config = VARIABLE_PREFIXES[scheme], {}, {}
    for name, value in os.environ.items():
        if (key := name.removeprefix(prefix)) == name:
            continue
        if _CLIENT_OPTION.fullmatch(key):
            options[key.lower()] = value
        elif _FILE.fullmatch(key) and value.startswith("~"):
            config[name.lower()] = os.path.expanduser(value)
        elif _ENDPOINT.fullmatch(name):
            if not (url := re.fullmatch(r"(https?)://\S+", value, re.IGNORECASE)):
                raise InvalidInputError(f"{name} must be a URL that begins with https:// or http://, or else be unset")
            if url[1].lower() == "http":
                options.setdefault("allow_http", "true")
        elif _ONE_WORD.fullmatch(key) and not value.isprintable():
            raise InvalidInputError(f"{name} holds a line break or another control character; set it without that")
    return options, config
