"""Classify paths and URLs as local stores, remotes or CAR files, without connecting to anything."""

import os
import re
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import unquote

from gradstore.blocks.lmdb.folder import DATA_FILE, LOCK_FILE, contents
from gradstore.errors import InvalidInputError
from gradstore.history.arguments import brief

Address = Any
"""A path, a URL, or an obstore store."""
File = str | os.PathLike[str] | BinaryIO

# Paths such as s3:/runs or me@host:runs, which were almost certainly meant to name another machine.
_MISTYPED_URL = re.compile(r"[a-z][a-z0-9+.-]+:([/~]|$)|[\w.-]+@[a-z][a-z0-9.-]*:")
_PACK = re.compile(r"[0-9a-f]{32}\.car")


def absolute(address: Address) -> Any:
    """An absolute `Path` for a local address; any other address unchanged."""
    return as_path(address) or address


def store_folder(address: Address, writable: bool) -> Path | None:
    """The folder of a local store; None for a remote or a CAR file, which must be opened read-only."""
    path = as_path(address)
    if path and not _is_car_or_remote(path):
        if str(path).encode(errors="ignore").decode() != str(path):
            raise InvalidInputError(f"LMDB needs a path in valid UTF-8, which {str(path)!r} is not")
        return path
    if writable:
        what = f"{path} is {'a CAR file' if path.is_file() else 'a remote'}" if path else "a URL names a remote"
        raise InvalidInputError(f"{what}, which can only be read in place (mode='r'); write to a local store, and push")
    return None


def as_path(address: Address) -> Path | None:
    """The absolute path, with `~` expanded, of a path or a file:// URL; None for any other URL or an obstore store."""
    if is_obstore(address):
        return None
    text = os.fspath(address) if isinstance(address, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInputError(f"expected a path or a URL, not {brief(address, 80)}")
    if text.startswith("file://"):
        if not (found := re.fullmatch(r"file://(?:localhost)?(/[^?#]*)", text)) or "%00" in text:
            raise InvalidInputError("a file:// URL has three slashes, and then an absolute path with ? and # escaped")
        return Path(unquote(found[1]))
    if "://" in text:
        return None
    if found := _MISTYPED_URL.match(text):
        raise InvalidInputError(
            f"a path that begins with {found[0]!r} names a folder on this machine; give a URL as a "
            "string with both slashes (a Path drops one), or such a folder by its absolute path"
        )
    return Path(os.path.expanduser(text)).absolute()


def path_or_stream(file: Any, method: str) -> str | BinaryIO:
    """Check the `file` argument of an export or import: a path, whose `~` is expanded, or a stream with `method`."""
    if isinstance(file, str | os.PathLike):
        if not (path := os.fsdecode(file)) or "://" in path or "\0" in path:
            raise InvalidInputError("a CAR file needs the path of a local file; for a URL, use push or pull")
        return os.path.expanduser(path)
    if not hasattr(file, method) or hasattr(file, "encoding") or getattr(file, "closed", False):
        raise InvalidInputError(f"a CAR file is a path, or a file that is open in binary mode, not {brief(file, 80)}")
    return cast("BinaryIO", file)


def _is_car_or_remote(path: Path) -> bool:
    try:
        if path.is_file():
            return path.suffix.lower() == ".car"
        return not is_store(path) and is_remote(path)
    except OSError:  # opening the path as a store will report the cause
        return False


def is_store(path: Path) -> bool:
    return (path / DATA_FILE).exists() or (path / LOCK_FILE).exists()


def is_remote(path: Path) -> bool:
    """Whether a folder has been pushed to, even if its first push is unfinished.

    A push starts by creating `packs`, which is briefly empty. But unrelated folders can have a `packs` or a `log` too.
    """
    if all((path / name).is_dir() for name in ("refs", "log", "index")):
        return True
    if not (path / "packs").is_dir():
        return False
    if (path / "gc" / "1").is_file():  # a gc has deleted the packs of an unfinished first push
        return True
    is_only_empty_packs = contents(path) == ["packs"]  # check this first, since a push may be adding files
    with os.scandir(path / "packs") as files:
        for file in files:
            if _PACK.fullmatch(file.name):
                return True
            is_only_empty_packs &= file.name.startswith(".")
    return is_only_empty_packs


def is_obstore(address: object) -> bool:
    return any(kind.__module__ == "obstore.store" for kind in type(address).__mro__)
