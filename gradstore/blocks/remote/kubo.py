"""A client for the RPC API of Kubo, the IPFS daemon.

Kubo can report a failure after HTTP 200, in a trailer that httpx drops. So the body of every answer is checked too.
"""

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gradstore.blocks.database import BadBlockError, verify_block
from gradstore.errors import CorruptError, InvalidInputError, StorageError
from gradstore.ipld import car
from gradstore.ipld.link import MAX_BLOCK_BYTES, Block, Link

DEFAULT_API = "http://127.0.0.1:5001"
FILES_ROOT = "/gradstore"
PAUSES = (0.2, 0.6, 1.8)  # seconds before each retry
CONNECT_SECONDS = 10
ANSWER_SECONDS = 120
PIN_SECONDS = 3600  # pinning walks the whole history before it answers
SEARCH_SECONDS = 60

_SOCKET = "unix:"


class RefusedError(StorageError):
    """Kubo answered with an error. `args` is the full message, and Kubo's own part of it."""

    def __str__(self) -> str:
        return str(self.args[0])

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.args[1]))


def local_api() -> str:
    """The address in the local daemon's `api` file. The default port, maybe another user's node, is a last resort."""
    file = Path(os.path.expanduser(os.environ.get("IPFS_PATH") or "~/.ipfs"), "api")
    try:
        address = file.read_text(errors="replace").strip()
    except OSError as error:
        if os.environ.get("IPFS_PATH"):
            raise StorageError(f"cannot read {file}: {error.strerror}; is `ipfs daemon` running?") from error
        return DEFAULT_API
    if address.startswith("/unix/"):
        return _SOCKET + address.removeprefix("/unix")
    if not (found := re.fullmatch(r"/(ip4|ip6|dns[46]?)/([^/]+)/tcp/(\d+)(?:/http|(/https|/tls/http))?", address)):
        raise InvalidInputError(f"{file} holds {address!r:.80}; name the node as ipfs+http://HOST:PORT instead")
    return f"{'https' if found[4] else 'http'}://{f'[{found[2]}]' if found[1] == 'ip6' else found[2]}:{found[3]}"


class Kubo:
    def __init__(self, api: str) -> None:
        try:
            import httpx
        except ImportError:
            raise InvalidInputError("IPFS needs httpx: pip install 'gradstore[remote]'") from None
        self.where = f"the Kubo node at {api}"
        self._httpx, self._api = httpx, api
        self._connect()

    def _connect(self) -> None:
        """Proxy variables are ignored for a local node, since a proxy would connect to its own loopback address."""
        url, transport = self._api, None
        if url.startswith(_SOCKET):
            url, transport = "http://localhost", self._httpx.HTTPTransport(uds=url.removeprefix(_SOCKET))
        is_local = re.fullmatch(r"localhost|127\.[0-9.]+|::1?|0\.0\.0\.0", urlsplit(url).hostname or "")
        try:
            self._client = self._httpx.Client(base_url=f"{url}/api/v0/", transport=transport, trust_env=not is_local)
        except (self._httpx.InvalidURL, ImportError, ValueError) as error:  # its text may quote a proxy's password
            raise InvalidInputError(
                f"cannot use {self.where}: its URL or a proxy variable is invalid ({type(error).__name__})"
            ) from None
        self._process = os.getpid()

    def close(self) -> None:
        self._client.close()

    def get(self, link: Link) -> memoryview:
        """Fetch a block from the node, which searches its network if it lacks the block."""
        try:
            data = self.call("block/get", link, timeout=f"{SEARCH_SECONDS}s")
        except RefusedError as error:
            if error.says("not found|could not find|deadline exceeded"):
                raise BadBlockError(link, f"missing from {self.where}") from None
            if error.says("different hash than requested"):
                raise BadBlockError(link, f"damaged in {self.where}") from None
            raise
        return verify_block(link, memoryview(data), self.where)

    def has(self, link: Link) -> bool:
        return self.call_unless("not found|could not find", "block/stat", link, offline=True) is not None

    def add(self, root: Link, blocks: Iterable[Block], seconds: int = ANSWER_SECONDS) -> None:
        """Import blocks, and pin `root` in the same call, so that Kubo's gc cannot run in between."""
        options: dict[str, Any] = {"pin-roots": True, "offline": True, "stats": True, "seconds": seconds}
        answers = self.json_lines(self.call("dag/import", file=b"".join(car.pieces(root, blocks)), **options))
        outcomes = [answer["Root"].get("PinErrorMsg") for answer in answers if isinstance(answer.get("Root"), dict)]
        if any(outcomes) or not outcomes or not any(answer.get("Stats") for answer in answers):
            raise StorageError(f"{self.where} did not take all blocks: {next(filter(None, outcomes), 'no reason')}")

    def pin(self, root: Link, name: str) -> None:
        name = name.encode()[:255].decode(errors="ignore")
        answers = self.json_lines(self.call("pin/add", root, name=name, offline=True, seconds=PIN_SECONDS))
        if not any(answer.get("Pins") for answer in answers):
            raise StorageError(f"{self.where} did not pin {root}")

    def unpin(self, root: Link) -> None:
        self.call_unless("not pinned", "pin/rm", root, seconds=PIN_SECONDS)

    def call_unless(self, refusal: str, command: str, *arguments: object, **options: Any) -> bytes | None:
        """Like `call`, but return None if Kubo's error matches the regular expression `refusal`."""
        try:
            return self.call(command, *arguments, **options)
        except RefusedError as error:
            if error.says(refusal):
                return None
            raise

    def call(
        self, command: str, *arguments: object, file: bytes | None = None, seconds: int = ANSWER_SECONDS, **options: Any
    ) -> bytes:
        """Send an RPC, and retry it after network errors. Every command that gradstore uses is idempotent."""
        if self._process != os.getpid():  # a forked child must not share its parent's connections
            self._connect()
        request: dict[str, Any] = {
            "params": [*(("arg", str(each)) for each in arguments), *options.items()],
            "files": None if file is None else {"file": file},
            "timeout": self._httpx.Timeout(seconds, connect=CONNECT_SECONDS),
        }
        pauses = list(PAUSES)
        while True:
            try:
                return self._post(command, request)
            except self._httpx.HTTPError as error:
                if not pauses:
                    cause = str(error) or type(error).__name__
                    raise StorageError(f"cannot reach {self.where}: {cause}; is `ipfs daemon` running?") from error
                time.sleep(pauses.pop(0))

    def _post(self, command: str, request: dict[str, Any]) -> bytes:
        with self._client.stream("POST", command, **request) as response:
            data = bytearray()
            for part in response.iter_bytes():
                data += part
                if len(data) > 2 * MAX_BLOCK_BYTES and command != "files/ls":
                    raise CorruptError(f"{self.where} answers {command} with more than any block could hold")
        if response.status_code == 200:
            return bytes(data)
        if response.status_code in (502, 503, 504):  # from a proxy in front of the node, which may be back soon
            raise self._httpx.HTTPError(f"HTTP {response.status_code}")
        reason = f"HTTP {response.status_code}; is that the port of its RPC API?"
        if response.status_code in (401, 403):
            reason = f"HTTP {response.status_code}; it needs authorization, so use CAR files with `ipfs --api-auth`"
        with suppress(ValueError, LookupError, TypeError):
            reason = str(json.loads(data)["Message"])
        raise RefusedError(f"{self.where} refuses {command}: {reason:.300}", reason)

    def json_lines(self, data: bytes) -> list[dict[str, Any]]:
        with suppress(ValueError):
            answers = list(map(json.loads, data.splitlines()))
            if all(type(answer) is dict for answer in answers):
                return answers
        raise CorruptError(f"{self.where} gives an answer that is not JSON")


class KuboFiles:
    """Small objects in Kubo's mutable file system (MFS), which its gc does not delete."""

    def __init__(self, kubo: Kubo) -> None:
        self._kubo, self.where = kubo, kubo.where

    def read(self, name: str, start: int = 0, length: int | None = None) -> memoryview | None:
        data = self._kubo.call_unless("does not exist", "files/read", f"{FILES_ROOT}/{name}")
        return None if data is None else memoryview(data)[start:][:length]

    def size(self, name: str) -> int | None:
        return None if (data := self.read(name)) is None else len(data)

    def names(self, folder: str) -> list[str]:
        listing = self._kubo.call_unless("does not exist", "files/ls", f"{FILES_ROOT}/{folder}") or b""
        return [str(file.get("Name")) for part in self._kubo.json_lines(listing) for file in part.get("Entries") or ()]

    def write(self, name: str, data: bytes) -> None:
        """The object is briefly missing, since Kubo cannot replace a file atomically."""
        self._kubo.call_unless("does not exist", "files/rm", f"{FILES_ROOT}/{name}")
        self.create(name, data)

    def create(self, name: str, data: bytes) -> bool:
        """The block is pinned until the file is in place, since Kubo's gc deletes files that are added as it runs."""
        link, path = Link.to_raw(data), f"{FILES_ROOT}/{name}"
        self._kubo.add(link, [(link, data)])
        try:
            self._kubo.call_unless("already", "files/mkdir", path.rpartition("/")[0], parents=True)
            answer = self._kubo.call_unless("already has entry", "files/cp", f"/ipfs/{link}", path, offline=True)
        except RefusedError:
            self._kubo.unpin(link)
            raise
        self._kubo.unpin(link)  # returns only once a running gc has ended
        self._kubo.call("files/stat", "/", hash=True)  # stores the folders again, from Kubo's memory
        return answer is not None
