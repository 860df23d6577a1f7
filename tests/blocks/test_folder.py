"""Opening what is, and is not, a sound store; and a disk that fails."""

import gc
import os
import shutil
import subprocess
import sys

import lmdb
import numpy as np
import pytest

import gradstore
from gradstore import CorruptError, FormatVersionError, InvalidInputError, NotFoundError, StorageError
from gradstore.blocks.lmdb import data_file
from gradstore.blocks.lmdb import folder as store_folder
from gradstore.blocks.lmdb.local import LocalDatabase
from gradstore.blocks.records import seal
from tests.helpers import assert_same, first_block, gradient, overwrite, python


def test_reading_never_creates_a_store(tmp_path):
    for folder in (tmp_path / "new", tmp_path):
        with pytest.raises(NotFoundError, match="no store at"):
            gradstore.open(folder, mode="r")
    assert not os.listdir(tmp_path)


def test_other_peoples_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InvalidInputError, match=r"not a store.*notes\.txt"):
        gradstore.open(tmp_path)
    with pytest.raises(InvalidInputError, match="is a file"):
        gradstore.open(tmp_path / "notes.txt")
    assert os.listdir(tmp_path) == ["notes.txt"]
    lmdb.open(str(tmp_path / "other"), lib_version=0).close()
    with pytest.raises(CorruptError, match="another program's"):
        gradstore.open(tmp_path / "other")


@pytest.mark.parametrize(
    "options",
    [{"mode": "w"}, {"threads": 0}, {"cache_bytes": -1}, {"path": None}, {"path": "caf\udce9"}, {"path": "s3://b/x"}],
)
def test_bad_options_create_nothing(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError):
        gradstore.open(**{"path": "store", **options})
    assert not os.listdir()


@pytest.mark.parametrize("length", [0, 100, 4096, 8192, 40_000, None])
def test_a_cut_or_lost_data_file_is_corrupt_and_not_a_new_store(store, rng, length):
    store.put(gradient(rng, (300, 300)))
    store.close()
    if length is None:
        os.remove(store.path / "data.mdb")
    else:
        os.truncate(store.path / "data.mdb", length)
    with pytest.raises(CorruptError, match=r"data\.mdb"):
        gradstore.open(store.path)


def test_a_newer_format_asks_for_an_upgrade(store):
    overwrite(store, b"format", seal(b"format", b"gradstore 3"))
    with pytest.raises(FormatVersionError, match=r"format 3.*upgrade"):
        gradstore.open(store.path)


def test_a_store_may_be_opened_twice_by_any_path_and_closed_in_any_order(store, tmp_path):
    (tmp_path / "alias").symlink_to(store.path)
    store.close()
    reader, writer = gradstore.open(store.path, "r"), gradstore.open(tmp_path / "alias")
    writer.put(1, ref="run")
    writer.close()
    writer.close()
    assert reader.get("run") == 1


def test_a_store_that_is_removed_and_made_again_is_another_store(store):
    store.put(1, ref="old")
    shutil.rmtree(store.path)
    with gradstore.open(store.path) as new:
        assert not new.refs


def test_handles_that_are_never_closed_do_not_pile_up(tmp_path):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for n in range(50):
        gradstore.open(tmp_path / str(n)).put(n)
    assert len(os.listdir("/dev/fd")) < before + 10


UNPRIVILEGED = """
import os, sys, gradstore
os.chdir(sys.argv[1])
gradstore.open(".", "r").close()
if os.geteuid() == 0:
    os.setuid(65534)
print(gradstore.open(sys.argv[1], "r").get("run"))
try:
    gradstore.open(sys.argv[1])
except gradstore.StorageError as error:
    print(error)
"""


def test_a_read_only_folder_can_be_read_and_says_why_it_cannot_be_written():
    import tempfile

    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        with gradstore.open(folder) as store:
            store.put("kept", ref="run")
        for name, mode in (("data.mdb", 0o444), ("lock.mdb", 0o444), (".", 0o555)):
            os.chmod(os.path.join(folder, name), mode)
        assert python(UNPRIVILEGED, folder).splitlines() == [
            "kept",
            f"the store at {folder} is read-only; open it with mode='r'",
        ]


def test_the_map_grows_for_this_process_and_for_others(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(data_file, "MAP_BYTES", 1 << 17)
    value = gradient(rng, (1500, 1500))
    with gradstore.open(tmp_path) as store:
        assert_same(store.get(store.put(value)), value)
        python(
            "import sys, gradstore as g, numpy as n; g.open(sys.argv[1]).put(n.arange(2**22), ref='b', codec='raw')",
            tmp_path,
        )
        assert store.get("b")[-1] == 2**22 - 1


def test_the_store_stays_usable_after_its_map_could_not_grow(tmp_path, rng, monkeypatch):
    def open_small(path, map_size, **options):
        if map_size > 1 << 20:
            raise lmdb.MemoryError("Cannot allocate memory")
        return real_open(path, map_size=map_size, **options)

    real_open = lmdb.open
    monkeypatch.setattr(data_file, "MAP_BYTES", 1 << 17)
    with gradstore.open(tmp_path) as store:
        store.put(1, ref="run")
        monkeypatch.setattr(lmdb, "open", open_small)
        with pytest.raises(StorageError, match="Cannot allocate memory"):
            store.put(gradient(rng, (1000, 1000)), ref="run")
        assert store.get("run") == 1


def test_a_reader_keeps_its_slot_after_its_process_has_copied_the_lock_file(store):
    code = "import sys, lmdb; env = lmdb.open(sys.argv[1]); env.reader_check(); print(env.readers())"

    def read(_):
        (store.path / "lock.mdb").read_bytes()
        return python(code, store.path)

    assert str(os.getpid()) in store._database.transact(read).split()


def test_a_killed_reader_does_not_make_the_file_grow_for_long(store):
    code = "import os, sys, gradstore; gradstore.open(sys.argv[1], 'r')._database.transact(lambda _: os._exit(0))"
    store.put(0, ref="run")
    python(code, store.path)
    for n in range(300):
        store.put(n, ref="run")
    assert (store.path / "data.mdb").stat().st_size < 2 << 20


SAME_PROCESS_ID = """
import fcntl, os, sys
file = open(sys.argv[1], "r+b")
fcntl.lockf(file, fcntl.LOCK_EX, 1, os.getppid())
print(flush=True)
input()
"""


def test_a_clash_with_the_process_id_of_another_container_is_named(store):
    store.close()
    command = [sys.executable, "-c", SAME_PROCESS_ID, store.path / "lock.mdb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(StorageError, match="same process id"):
            gradstore.open(store.path)
        other.communicate(b"\n")
    gradstore.open(store.path).close()


LIMITED = """
import resource, sys, numpy, gradstore
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
store, noise = gradstore.open(sys.argv[1]), numpy.random.default_rng(0).integers(256, size=30 << 20, dtype="u1")
store.put(1, ref="run")
resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, resource.RLIM_INFINITY))
try:
    store.put(noise, ref="run")
except gradstore.StorageError:
    print(store.get("run"))
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print((store.get(store.put(noise, ref="run")) == noise).all(), store.verify(deep=True).ok)
"""


def test_a_put_that_runs_out_of_room_fails_cleanly_and_writing_resumes(tmp_path):
    assert python(LIMITED, tmp_path).split() == ["1", "True", "True"]


@pytest.mark.parametrize("error", [StorageError("no room"), KeyboardInterrupt()], ids=repr)
def test_whichever_write_fails_the_put_leaves_no_visible_trace(store, rng, monkeypatch, error):
    root, value, write = store.put(0, ref="run"), gradient(rng, (2000, 2000)), LocalDatabase.write
    for failing in (0, 1, "last"):
        calls = []

        def flaky(self, blocks, update=None, failing=failing, calls=calls):
            calls.append(1)
            if failing == len(calls) - 1 or update:
                raise error
            write(self, blocks)

        with monkeypatch.context() as patch:
            patch.setattr(LocalDatabase, "write", flaky)
            with pytest.raises(type(error)):
                store.put(value, ref="run")
        assert (dict(store.refs), store.heads, store.verify().versions) == ({"run": root}, [], 1)
    assert_same(store.get(store.put(value, ref="run")), value)


def test_a_file_cut_anywhere_is_refused_or_has_lost_only_free_pages(store, rng):
    values = [gradient(rng) for _ in range(3)]
    for value in values:
        store.put(value, ref="run")
    store.close()
    data, refused = (store.path / "data.mdb").read_bytes(), 0
    for length in range(1000, len(data), 4096):
        (store.path / "data.mdb").write_bytes(data[:length])
        try:
            opened = gradstore.open(store.path)
        except CorruptError as error:
            refused += "cut short" in str(error)
        else:
            with opened:
                assert_same([value for _, value in opened.replay("run")], values)
    assert refused >= len(data) // 4096 - 3


def test_a_file_truncated_while_open_is_refused_by_the_next_open(store, rng):
    store.put(gradient(rng))
    os.truncate(store.path / "data.mdb", 12288)
    with pytest.raises(CorruptError, match="cut short"):
        gradstore.open(store.path, "r")


def test_a_lost_data_file_is_damage_to_a_reader_too(store):
    store.close()
    os.remove(store.path / "data.mdb")
    with pytest.raises(CorruptError, match=r"has lost its data\.mdb"):
        gradstore.open(store.path, "r")


@pytest.mark.parametrize("page", [0, 1])
def test_a_header_that_would_bring_back_an_older_state_is_refused(store, page):
    for n in range(5):
        store.put(n, ref="run")
    store.close()
    with open(store.path / "data.mdb", "r+b") as file:
        os.pwrite(file.fileno(), b"\x01", page * 4096 + 147)  # in the number of its transaction
    with pytest.raises(CorruptError, match="which state is the latest"):
        gradstore.open(store.path)


@pytest.mark.parametrize(("kind", "name"), [("nfs4", "NFS"), ("lustre", "Lustre"), ("ext4", None)])
def test_a_network_file_system_gets_a_warning_that_says_what_to_do(tmp_path, monkeypatch, recwarn, kind, name):
    device, table = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    table.write_text(
        "25 1 0:9999 / /home rw,relatime shared:1 - nfs server:/home rw\n"
        f"26 1 {os.major(device)}:{os.minor(device)} / /my\\040scratch rw shared:2 master:1 - {kind} server:/x rw\n"
    )
    monkeypatch.setattr(store_folder, "MOUNTS", table)
    monkeypatch.setattr(store_folder, "_network_kind", store_folder._network_kind.__wrapped__)
    gradstore.open(tmp_path / "store").put(1)
    found = [each for each in recwarn if "network file system" in str(each.message)]
    assert [each.filename for each in found] == ([__file__] if name else [])
    assert all(f"is on {name}," in str(each.message) and "local disk" in str(each.message) for each in found)


def test_a_reader_without_the_lock_file_checks_and_uses_a_copy_of_a_block(store, monkeypatch):
    link = first_block(store, store.put(np.arange(50_000), codec="raw"))
    store.close()
    monkeypatch.setattr(data_file.DataFile, "_lockable", lambda self: False)
    data = store.path / "data.mdb"

    def use(blocks):
        with open(data, "r+b") as file:  # as a writer would, once a gc had freed the block
            os.pwrite(file.fileno(), b"other", data.read_bytes().index(bytes(blocks[0])))
        return link.matches(blocks[0])

    with gradstore.open(store.path, "r") as reader:
        assert reader._database.borrow([link], use)
