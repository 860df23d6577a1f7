"""Open the database behind an address: a local store, a CAR file, or a remote in a folder, a bucket or IPFS."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from gradstore.blocks.database import Database
from gradstore.blocks.lmdb.folder import contents
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.blocks.remote.bucket import VARIABLE_PREFIXES, Bucket
from gradstore.blocks.remote.kubo import Kubo, local_api
from gradstore.blocks.remote.objects import Folder, Storage
from gradstore.errors import InvalidInputError, NotFoundError, StorageError
from gradstore.ipld.link import Link
from gradstore.transfer.addresses import Address, as_path, is_obstore, is_remote, is_store
from gradstore.transfer.car_file import CarFile
from gradstore.transfer.ipfs import IpfsRemote
from gradstore.transfer.object_store import EXACT_NODE_READS, ObjectStoreRemote

PULL_EXACT_NODE_READS = 16  # a pull usually walks a whole history, so it starts reading ahead sooner
_FORMS = "a folder, s3://, gs://, az://, ipfs:// or ipfs+http://"


def open_in_place(address: Address) -> Database:
    database = connect(address)
    if isinstance(database, ObjectStoreRemote) and not database.exists():
        raise NotFoundError(f"nothing has been pushed to {database.where}")
    return database


def objects_to_shrink(database: Database, may_write: bool) -> Storage:
    """The objects of a database that was opened in place, for `drop`, `expire` and `gc`."""
    database.records(lambda _: None)  # raises if the handle is closed
    if not isinstance(database, ObjectStoreRemote):
        raise InvalidInputError(
            f"{database.where} can only be read in place; drop, expire and gc need a store, a folder or a bucket"
        )
    if not may_write:
        raise InvalidInputError(f"with mode='r', {database.where} can only be read in place; open it with mode='r+'")
    return database.objects


def connect(address: Address, to_push: bool = False, to_pull: bool = False) -> Database:
    """The caller must close the result."""
    exact_reads = PULL_EXACT_NODE_READS if to_pull else EXACT_NODE_READS
    if is_obstore(address):
        return ObjectStoreRemote(Bucket(address), exact_reads)
    if not (path := as_path(address)):
        return _connect_url(os.fspath(address), exact_reads)
    try:
        if is_store(path):
            return LocalDatabase(path, writable=to_push)
        if path.is_file() and not to_push:
            return CarFile(path)
        _check_folder(path, to_push)
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror or error}") from error
    return ObjectStoreRemote(Folder(path), exact_reads)


def _check_folder(path: Path, to_push: bool) -> None:
    if to_push and (path.is_file() or path.suffix.lower() == ".car"):
        raise InvalidInputError(f"{path} names a file, and a push needs {_FORMS}; `export` writes CAR files")
    names = contents(path)
    if not is_remote(path):
        if not to_push:
            raise NotFoundError(f"there is no remote, store or CAR file at {path}")
        if names:
            raise InvalidInputError(f"{path} is not a remote and is not empty (it holds {names[0]}); name a new folder")


def _connect_url(address: str, exact_reads: int) -> Database:
    try:
        url = urlsplit(address)
        _ = url.port
    except ValueError:
        raise InvalidInputError(f"that URL is malformed; a remote is {_FORMS}") from None
    has_user = "@" in url.netloc and not url.scheme.startswith("abfs")
    # A secret key can contain a slash, which moves its "@" into the path. The message must not quote such a URL.
    may_have_secret = "@" in address and (url.scheme not in VARIABLE_PREFIXES or ":" in url.netloc)
    if "?" in address or "#" in address or has_user or may_have_secret:
        raise InvalidInputError("a remote's URL takes no credentials or options; set them in environment variables")
    if url.scheme in VARIABLE_PREFIXES and url.netloc:
        if ":" in url.netloc:
            raise InvalidInputError(
                f"{address} names a server where its bucket belongs; set the server in an environment variable, "
                "such as AWS_ENDPOINT_URL for S3"
            )
        return ObjectStoreRemote(Bucket(address.rstrip("/")), exact_reads)
    if url.scheme == "ipfs":
        api, root = local_api(), (url.netloc + url.path).strip("/")
    elif url.scheme in ("ipfs+http", "ipfs+https") and url.netloc:
        api, root = f"{url.scheme.removeprefix('ipfs+')}://{url.netloc}", url.path.strip("/")
    else:
        hint = f"; for a Kubo node write ipfs+{address}" if url.scheme in ("http", "https") else ""
        raise InvalidInputError(f"{address} names no remote; a remote is {_FORMS}{hint}")
    if not (link := Link.parse(root)) and root:
        raise InvalidInputError(f"{root!r:.80} in {address:.200} is not a CID")
    return IpfsRemote(Kubo(api), link)
