"""One store, used from threads, processes and DataLoader workers at once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradstore
from tests.helpers import ROOT, assert_same, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def weights(writer, number):
    """Near enough to each other to be coded as deltas, and large enough for the threads."""
    noise = np.random.default_rng([writer, number]).standard_normal((150, 200), np.float32)
    return np.random.default_rng(0).standard_normal((150, 200), np.float32) + noise / 1000


def append(store, writer, count=15):
    for number in range(count):
        cid = store.put(weights(writer, number), ref="run", meta={"id": (writer, number)})
        assert_same(store.get(cid), weights(writer, number))


def open_and_append(folder, writer, barrier):
    barrier.wait()
    for _ in range(100):
        gradstore.open(folder).close()
    with gradstore.open(folder) as store:
        append(store, writer)


def assert_none_lost(store, writers, count=15):
    found = []
    for version, value in store.replay("run"):
        assert_same(value, weights(*version.meta["id"]))
        found.append(version.meta["id"])
    assert sorted(found) == [(writer, number) for writer in range(writers) for number in range(count)]
    assert store.verify(deep=True).ok
    assert not store.heads


def test_threads_append_to_one_ref_through_one_handle(store):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append, [store] * 6, range(6)))
    assert_none_lost(store, 6)


def test_processes_create_one_store_and_append_to_one_ref(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(4)
    processes = [context.Process(target=open_and_append, args=(tmp_path / "new", n, barrier)) for n in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
    assert [process.exitcode for process in processes] == [0] * 4
    assert_none_lost(gradstore.open(tmp_path / "new", "r"), 4)


def test_of_racing_puts_on_one_parent_exactly_one_wins(store):
    root, barrier = store.put(0, ref="run"), threading.Barrier(8)

    def race(writer):
        barrier.wait()
        try:
            return store.put(weights(writer, 0), parent=root, ref="run")
        except gradstore.ConflictError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert [cid for cid in pool.map(race, range(8)) if cid] == [store.refs["run"]]
    assert store.verify().versions == 2


class Steps:
    """A data set that reads from a store, and writes to it too."""

    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 6

    def __getitem__(self, step):
        value = self.store.get(f"first@{step}")
        self.store.put(value, ref="copies")
        return value


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_share_a_store_that_a_thread_is_writing(store, method):
    pytest.importorskip("torch")
    from torch.utils.data import DataLoader

    for step in range(6):
        store.put(weights(9, step), ref="first")
    epochs = 8 if method == "fork" else 1
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(append, store, 0, 150)
        for _ in range(epochs):
            loader = DataLoader(Steps(store), None, num_workers=2, multiprocessing_context=method, timeout=120)
            assert_same([tensor.numpy() for tensor in loader], [weights(9, step) for step in range(6)])
        writing.result()
    assert store.info("copies").step == 6 * epochs - 1
    assert_none_lost(store, 1, 150)


def test_a_child_that_closes_its_handle_leaves_the_parents_replay_whole(store):
    append(store, 0, 4)
    for version, value in store.replay("run"):
        if not (child := os.fork()):
            store.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert_same(value, weights(*version.meta["id"]))


def test_closing_under_readers_gives_them_an_error_and_no_crash(store):
    append(store, 0, 8)

    def read(handle):
        with pytest.raises(gradstore.InvalidInputError, match="closed"):  # noqa: PT012
            while True:
                assert_same(handle.get("run"), weights(0, 7))

    store.close()
    with ThreadPoolExecutor(3) as pool:
        for _ in range(30):
            handle = gradstore.open(store.path, cache_bytes=0)
            readers = [pool.submit(read, handle) for _ in range(3)]
            handle.get("run")
            handle.close()
            for reader in readers:
                reader.result()
    assert not any(each.folder == store.path for each in gradstore.blocks.lmdb.data_file._open_files)


WRITER = """
import itertools, sys, gradstore
from tests.test_concurrency import weights
store = gradstore.open(sys.argv[1])
for n in itertools.count():
    print(store.put([weights(n, k) for k in range(12)], ref="run"), flush=True)
"""


def test_a_killed_writer_loses_no_put_that_had_returned(store):
    for count in (1, 3, 6):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, store.path], stdout=subprocess.PIPE, text=True, cwd=ROOT
        ) as writer:
            acknowledged = [writer.stdout.readline().strip() for _ in range(count)]
            writer.send_signal(signal.SIGKILL)
        assert set(acknowledged) <= set(map(str, store.log("run")))
        store.put(count, ref="run")
    assert store.verify(deep=True).ok


def test_a_put_works_while_the_interpreter_exits(store):
    put = "gradstore.open(sys.argv[1]).put, numpy.arange(2**20), ref='last', codec='raw'"
    python(f"import atexit, sys, numpy, gradstore; atexit.register({put})", store.path)
    assert_same(store.get("last"), np.arange(2**20))


def test_a_worker_can_return_the_cid_that_it_was_given(store):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        cid = pool.apply(store.put, [7])
    assert (cid, str(cid)) == (store.heads[0], str(store.heads[0]))


def test_a_writer_that_always_comes_first_cannot_starve_another(store, monkeypatch):
    from gradstore.tensorlogic import put

    encode, encodings = put._encode_value, []

    def overtaken(context, batch, draft, *rest):
        if draft.flat.tensors:
            encodings.append(store.put(len(encodings), ref="run"))
            assert len(encodings) < 9
        return encode(context, batch, draft, *rest)

    monkeypatch.setattr(put, "_encode_value", overtaken)
    cid = store.put(weights(0, 0), ref="run")
    assert store.info("run").parents == (encodings[-1],)
    assert_same(store.get(cid), weights(0, 0))
    assert store.verify(deep=True).ok


INTERRUPTED = """
import faulthandler, gc, random, signal, sys, threading, numpy, gradstore
from gradstore.ipld import dagcbor
from gradstore.runtime.mutex import Monitor

def interrupt(work, times, within):
    "Returns how many interrupts never arrived. Python itself drops one that comes in a finalizer."
    work()
    lost = 0
    for _ in range(times):
        sent.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(within / 10, within))
            while not sent:
                work()
            lost += 1
        except KeyboardInterrupt:
            pass
    return lost

def press_ctrl_c(*_):
    sent.append(True)
    raise KeyboardInterrupt

def from_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

faulthandler.dump_traceback_later(120, exit=True)
sent = []
signal.signal(signal.SIGALRM, press_ctrl_c)
"""

INTERRUPTED_STORE = """
store = gradstore.open(sys.argv[1])
large = {key: numpy.arange(50_000 + key) for key in range(2)}
cid = store.put(large, codec="raw")
interrupt(lambda: store.get("run~2"), 2000, 1e-3)
interrupt(lambda: store.get(cid), 500, 1e-3)
interrupt(lambda: store.put(large, codec="raw"), 200, 4e-3)
interrupt(store.gc, 300, 2e-3)
interrupt(lambda: (store.compact(), store.info(cid)), 1000, 1e-3)
from_another_thread(lambda: print(store.verify(deep=True).ok))
from_another_thread(store.close)
"""

INTERRUPTED_PARTS = """
monitor, turns = Monitor(), [0]

def take_turn(parity):
    with monitor:
        monitor.notify_all()
    monitor.wait_until(lambda: turns[0] % 2 == parity)
    with monitor:
        turns[0] += 1
        monitor.notify_all()

def play():
    while True:
        take_turn(1)

threading.Thread(target=play, daemon=True).start()
gc.disable()
lost = interrupt(lambda: take_turn(0), 3000, 2e-4)
from_another_thread(lambda: take_turn(0))
print(lost + interrupt(lambda: dagcbor.encode([[]] * 50), 500, 2e-4))
"""


def test_ctrl_c_is_never_taken_for_damage_and_leaves_no_lock_held(store):
    for n in range(3):
        store.put({str(key): np.arange(n + key) for key in range(9)}, ref="run")
    store.close()
    assert python(INTERRUPTED + INTERRUPTED_STORE, store.path) == "True"


def test_ctrl_c_is_never_lost_while_waiting_for_a_thread_or_encoding_a_node():
    assert python(INTERRUPTED + INTERRUPTED_PARTS) == "0"


INTERRUPTED_START = """
from gradstore.runtime.threads import start_thread
interrupt(lambda: start_thread(int, "brief"), 5000, 3e-4)
from_another_thread(lambda: print("started"))
"""


def test_ctrl_c_while_a_thread_starts_leaves_other_threads_able_to_start():
    assert python(INTERRUPTED + INTERRUPTED_START) == "started"


INTERRUPTED_LARGE_PUT = """
import os
store, value = gradstore.open(sys.argv[1]), numpy.zeros(64 << 20, "u1")  # more than the workers may run ahead
for within in (3e-4, 1e-3, 3e-3):
    interrupt(lambda: store.put(value, codec="raw"), 100, within)
if not (child := os.fork()):  # a fork waits for every thread of the pool
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


def test_ctrl_c_early_in_a_large_put_leaves_no_worker_stuck(tmp_path):
    assert python(INTERRUPTED + INTERRUPTED_LARGE_PUT, tmp_path) == "0"
