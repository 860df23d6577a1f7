"""Tell what an address names, without connecting to it."""

import os
import re
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from gradstore.blocks.lmdb.folder import DATA_FILE, LOCK_FILE, contents
from gradstore.errors import InvalidInputError

Address = Any
"""A path, a URL, or an obstore store."""
File = str | os.PathLike[str] | BinaryIO

_MEANT_ELSEWHERE = re.compile(r"[a-z][a-z0-9+.-]+:([/~]|$)|[\w.-]+@[a-z][a-z0-9.-]*:")  # s3:/runs, me@host:runs
_PACK = re.compile(r"[0-9a-f]{32}\.car")


def absolute(address: Address) -> Any:
    """A `Path`, unless it names something on another machine."""
    return as_path(address) or address


def store_folder(address: Address, writable: bool) -> Path | None:
    """The folder of a local store; None for a remote or a CAR file, which must be opened read-only."""
    path = as_path(address)
    if path and not _is_foreign(path):
        if str(path).encode(errors="ignore").decode() != str(path):
            raise InvalidInputError(f"LMDB needs a path in valid UTF-8, which {str(path)!r} is not")
        return path
    if writable:
        what = f"{path} is {'a CAR file' if path.is_file() else 'a remote'}" if path else "a URL names a remote"
        raise InvalidInputError(f"{what}, which can only be read in place (mode='r'); write to a local store, and push")
    return None


def as_path(address: Address) -> Path | None:
    if is_client(address):
        return None
    text = os.fspath(address) if isinstance(address, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInputError(f"expected a path or a URL, not {address!r:.80}")
    if text.startswith("file://"):
        if not (found := re.fullmatch(r"file://(?:localhost)?(/[^?#]*)", text)) or "%00" in text:
            raise InvalidInputError("a file:// URL has three slashes, and then an absolute path with ? and # escaped")
        return Path(unquote(found[1]))
    if "://" in text:
        return None
    if found := _MEANT_ELSEWHERE.match(text):
        raise InvalidInputError(
            f"a path that begins with {found[0]!r} names a folder on this machine; give a URL as a "
            "string with both slashes (a Path drops one), or such a folder by its absolute path"
        )
    return Path(os.path.expanduser(text)).absolute()


def check_file(file: Any, method: str) -> None:
    if isinstance(file, str | os.PathLike):
        if not str(file) or "://" in str(file) or "\0" in str(file):
            raise InvalidInputError("a CAR file needs the path of a local file; for a URL, use push or pull")
    elif not hasattr(file, method) or hasattr(file, "encoding") or getattr(file, "closed", False):
        raise InvalidInputError(f"a CAR file is a path, or a file that is open in binary mode, not {file!r:.80}")


def _is_foreign(path: Path) -> bool:
    """Whether it is a CAR file, or a folder that has been pushed to."""
    try:
        if path.is_file():
            return path.suffix.lower() == ".car"
        return not is_store(path) and is_remote(path)
    except OSError:  # opening it as a store will say why
        return False


def is_store(path: Path) -> bool:
    return (path / DATA_FILE).exists() or (path / LOCK_FILE).exists()


def is_remote(path: Path) -> bool:
    """A push begins with `packs`, which is empty for a moment. Many a folder of other things has one, or a `log`."""
    if all((path / name).is_dir() for name in ("refs", "log", "index")):
        return True
    if not (path / "packs").is_dir():
        return False
    is_alone = contents(path) == ["packs"]  # asked first, since a push may be under way
    with os.scandir(path / "packs") as entries:
        for entry in entries:
            if _PACK.fullmatch(entry.name):
                return True
            is_alone &= entry.name.startswith(".")
    return is_alone


def is_client(thing: object) -> bool:
    return any(kind.__module__ == "obstore.store" for kind in type(thing).__mro__)
