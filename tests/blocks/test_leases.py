"""Leases under the rules of Windows, which has no `flock` and refuses to delete a file that is open."""

import os
from pathlib import Path

import pytest

from gradstore.blocks.lmdb import leases, locks
from gradstore.ipld.link import Link

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="the imitation of Windows reads /proc")


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    unlink = os.unlink

    def unlink_unless_open(path, **options):
        if os.path.realpath(path) in map(os.path.realpath, Path("/proc/self/fd").iterdir()):
            raise PermissionError("the file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    monkeypatch.setattr(locks, "POSIX", False)


def test_a_lease_holds_while_its_put_runs_and_leaves_no_file(tmp_path):
    lease = leases.Lease(tmp_path)
    lease.add([link := Link.to_raw(b"block")])
    leases.remove_abandoned(tmp_path)
    assert leases.leased(tmp_path) == {link}
    lease.end()
    assert os.listdir(tmp_path) == []


def test_the_lease_of_a_killed_put_is_removed(tmp_path):
    (tmp_path / ".put-killed").write_bytes(Link.to_raw(b"block").binary)
    leases.remove_abandoned(tmp_path)
    assert os.listdir(tmp_path) == []
