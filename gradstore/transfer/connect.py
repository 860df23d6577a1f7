"""Connect to a store, a remote in a folder, a bucket or IPFS, or a CAR file."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.folder import contents
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.blocks.remote.bucket import Bucket
from gradstore.blocks.remote.credentials import PREFIXES
from gradstore.blocks.remote.kubo import Kubo, local_api
from gradstore.blocks.remote.objects import Folder
from gradstore.errors import InvalidInputError, NotFoundError, StorageError
from gradstore.ipld.link import Link
from gradstore.transfer.addresses import Address, as_path, is_client, is_remote, is_store
from gradstore.transfer.car_file import CarFile
from gradstore.transfer.ipfs import Ipfs
from gradstore.transfer.packed import SEEKING_NODES, Packed

PULLING_NODES = 16
_FORMS = "a folder, s3://, gs://, az://, ipfs:// or ipfs+http://"


def open_in_place(address: Address) -> Database:
    database = connect(address)
    if isinstance(database, Packed) and not database.exists():
        raise NotFoundError(f"nothing has been pushed to {database.where}")
    return database


def connect(address: Address, to_push: bool = False, to_pull: bool = False) -> Database:
    """The caller closes it."""
    seeking = PULLING_NODES if to_pull else SEEKING_NODES
    if is_client(address):
        return Packed(Bucket(address), seeking)
    if not (path := as_path(address)):
        return _at_url(os.fspath(address), seeking)
    try:
        if is_store(path):
            return LocalDatabase(path, writable=to_push)
        if path.is_file() and not to_push:
            return CarFile(path)
        _check_folder(path, to_push)
    except OSError as error:
        raise StorageError(f"cannot use {path}: {error.strerror or error}") from error
    return Packed(Folder(path), seeking)


def _check_folder(path: Path, to_push: bool) -> None:
    if to_push and (path.is_file() or path.suffix.lower() == ".car"):
        raise InvalidInputError(f"{path} names a file, and a push needs {_FORMS}; `export` writes CAR files")
    names = contents(path)
    if not is_remote(path):
        if not to_push:
            raise NotFoundError(f"there is no remote, store or CAR file at {path}")
        if names:
            raise InvalidInputError(f"{path} is not a remote and is not empty (it holds {names[0]}); name a new folder")


def _at_url(address: str, seeking: int) -> Database:
    try:
        url = urlsplit(address)
        _ = url.port
    except ValueError:
        raise InvalidInputError(f"that URL is malformed; a remote is {_FORMS}") from None
    has_user = "@" in url.netloc and not url.scheme.startswith("abfs")
    is_key = url.scheme not in PREFIXES or ":" in url.netloc  # a secret may hold a slash
    if "?" in address or "#" in address or has_user or (is_key and "@" in address):  # and so is not repeated
        raise InvalidInputError("a remote's URL takes no credentials or options; set them in the environment")
    if url.scheme in PREFIXES and url.netloc:
        if ":" in url.netloc:
            raise InvalidInputError(
                f"{address} names a server where its bucket belongs; set the server in the environment, "
                "as AWS_ENDPOINT_URL does for S3"
            )
        return Packed(Bucket(address.rstrip("/")), seeking)
    if url.scheme == "ipfs":
        api, root = local_api(), (url.netloc + url.path).strip("/")
    elif url.scheme in ("ipfs+http", "ipfs+https") and url.netloc:
        api, root = f"{url.scheme.removeprefix('ipfs+')}://{url.netloc}", url.path.strip("/")
    else:
        hint = f"; for a Kubo node write ipfs+{address}" if url.scheme in ("http", "https") else ""
        raise InvalidInputError(f"{address} names no remote, which is {_FORMS}{hint}")
    if not (link := Link.parse(root)) and root:
        raise InvalidInputError(f"{root!r:.80} in {address:.200} is no CID")
    return Ipfs(Kubo(api), link)
