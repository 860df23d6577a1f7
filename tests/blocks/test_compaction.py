import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradstore
from gradstore import ConflictError, CorruptError
from tests.helpers import ROOT, assert_same, cold, gradient, python, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


@pytest.fixture
def value(store, rng):
    """Fill a store, free most of its pages, and return the data that remains."""
    store.drop(store.put(gradient(rng, (1000, 1000))))
    store.put(kept := gradient(rng), ref="run")
    store.gc()
    return kept


def test_compact_shrinks_the_file_as_promised_and_all_handles_go_on(store, value):
    data, reader, before = store.path / "data.mdb", cold(store), snapshot(store)
    data.chmod(0o640)
    size, promised = data.stat().st_size, reader.compact(dry_run=True)
    assert data.stat().st_size == size == promised.before_bytes
    assert store.compact() == promised
    assert data.stat().st_size == size - promised.freed_bytes < size / 20
    assert (snapshot(store), data.stat().st_mode & 0o777, store.compact().freed_bytes) == (before, 0o640, 0)
    store.put(value + 1, ref="run")
    assert_same([each for _, each in reader.replay("run")], [value, value + 1])
    assert python("import sys, gradstore; print(gradstore.open(sys.argv[1]).info('run').step)", store.path) == "1"


def test_compact_names_the_process_that_has_the_store_open(store, value):
    code = "import sys, gradstore; s = gradstore.open(sys.argv[1], 'r'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, store.path], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ConflictError, match=f"process {other.pid} .*has the store open"):
            store.compact()
        assert_same(store.get("run"), value)
        other.communicate(b"\n")
    assert store.compact().freed_bytes


def test_a_process_that_has_copied_its_stores_files_still_counts_as_using_it(store, value, tmp_path):
    store.get("run")
    shutil.copytree(store.path, tmp_path / "backup")
    with pytest.raises(AssertionError, match="has the store open"):
        python("import sys, gradstore; gradstore.open(sys.argv[1]).compact()", store.path)
    store.put(value + 1, ref="run")
    assert python("import sys, gradstore; print(gradstore.open(sys.argv[1]).info('run').step)", store.path) == "1"


def test_a_handle_that_a_fork_has_closed_reopens_the_compacted_file(store, value):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert python("import sys, gradstore; print(gradstore.open(sys.argv[1]).compact().freed_bytes)", store.path) != "0"
    second = gradstore.open(store.path)
    cid = store.put(value + 1, ref="run")
    assert second.refs["run"] == cid
    assert python("import sys, gradstore; print(gradstore.open(sys.argv[1]).refs['run'])", store.path) == str(cid)


OPENER = """
import sys, gradstore
for n in range(40):
    with gradstore.open(sys.argv[1]) as store:
        store.put(n, ref="opener")
"""


def test_compaction_loses_no_put_of_another_thread_or_a_short_lived_process(store, value):
    with ThreadPoolExecutor(2) as pool:
        work = [
            pool.submit(python, OPENER, store.path),
            pool.submit(lambda: [store.put(n, ref="a") for n in range(99)]),
        ]
        while not all(each.done() for each in work):
            try:
                store.compact()
            except ConflictError:
                continue
        for each in work:
            each.result()
    assert (store.info("opener").step, store.info("a").step, store.verify().problems) == (39, 98, [])


def test_compaction_keeps_a_symlinked_data_file_a_symlink(store, value, tmp_path):
    store.close()
    (store.path / "data.mdb").symlink_to((store.path / "data.mdb").rename(tmp_path / "elsewhere"))
    with gradstore.open(store.path) as linked:
        assert linked.compact().after_bytes == (tmp_path / "elsewhere").stat().st_size
        assert_same(linked.get("run"), value)
    assert (store.path / "data.mdb").is_symlink()


def test_a_file_with_a_damaged_page_is_left_as_it_is(store, value):
    store.compact()
    store.put(1)
    data = store.path / "data.mdb"
    with open(data, "r+b") as file:
        at = next(at for at in range(8192, 10**6, 4096) if os.pread(file.fileno(), 2, at + 10) == b"\x04\x00")
        os.pwrite(file.fileno(), b"\x7f", at + 12)  # how many pages a large value takes
    before = data.read_bytes()
    with pytest.raises(CorruptError, match="is damaged"):
        store.compact()
    assert data.read_bytes() == before
