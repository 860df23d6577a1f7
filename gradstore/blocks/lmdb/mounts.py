"""Warn of network file systems. LMDB's lock table and map are shared memory, which those do not keep in step."""

import os
import sys
import traceback
import warnings
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")

_KINDS = {
    "NFS": "nfs nfs4",
    "Lustre": "lustre",
    "GPFS": "gpfs",
    "BeeGFS": "beegfs",
    "CephFS": "ceph fuse.ceph fuse.ceph-fuse",
    "WekaFS": "wekafs",
    "PanFS": "panfs",
    "GlusterFS": "fuse.glusterfs",
    "SMB": "cifs smb3",
    "AFS": "afs",
    "9P": "9p",
    "SSHFS": "fuse.sshfs",
    "a mounted bucket": "fuse.s3fs fuse.gcsfuse fuse.rclone fuse.juicefs fuse.blobfuse2",
}


def warn_if_remote(folder: Path) -> None:
    if kind := _network_kind(folder.stat().st_dev):
        warnings.warn(
            f"the store at {folder} lies on {kind}, a network file system, where using it from two machines can "
            "destroy it; keep it on a local disk, and push to a folder there",
            stacklevel=_callers_level(),
        )


def _callers_level() -> int:
    """Of the first frame outside the package, for a store may be opened by any of several calls."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in takewhile(lambda module: module.partition(".")[0] == "gradstore", modules))


@cache
def _network_kind(device: int) -> str | None:
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            mount, _, source = line.partition(" - ")
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return next((kind for kind, types in _KINDS.items() if source.split()[0] in types.split()), None)
    return None
