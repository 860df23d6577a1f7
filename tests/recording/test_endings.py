"""A run loses no finished step when a scheduler ends it, and training outlives a store that fails."""

import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import gradstore
from gradstore import recording
from gradstore.cli import main
from gradstore.codecs.compressor import Compressor
from gradstore.store import context_of
from tests.helpers import ROOT
from tests.recording.descent import Descent, descend


@contextmanager
def handling(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def full_disk(store):
    """No file can grow, and the store has no free page."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (store.compact().after_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_program(store, before, after):
    code = f"""
import faulthandler, os, signal, sys, time, gradstore
from tests.recording.descent import Descent
{before}
run = Descent()
run.record(store := gradstore.open(sys.argv[1]), push_to=sys.argv[1] + "-remote")
run.train(50)
{after}
"""
    return subprocess.run([sys.executable, "-c", code, store.path], cwd=ROOT, capture_output=True, timeout=120)


def test_sigterm_writes_every_finished_step_and_then_ends_the_process(store):
    in_a_write = "gradstore.store.context_of(store).database.change(lambda _: signal.raise_signal(signal.SIGTERM))"
    assert run_program(store, "", f"{in_a_write}; time.sleep(100)").returncode == -signal.SIGTERM
    with gradstore.open(f"{store.path}-remote", "r") as remote:
        assert store.restorable("run") == remote.restorable("run") == list(range(51))


@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: print('own')", 1)])
def test_a_worker_that_dies_with_the_process_does_not_cut_the_saving_short(store, handler, status):
    before = f"""
signal.signal(signal.SIGTERM, {handler})
signal.signal(signal.SIGCHLD, lambda *_: sys.exit("worker died"))  # a DataLoader's handler raises too
from gradstore.recording.writer import Writer
def write_draft(*arguments, write=Writer.write_draft):
    os.kill(os.getpid(), signal.SIGCHLD)
    time.sleep(0.3)
    write(*arguments)
Writer.write_draft = write_draft
"""
    done = run_program(store, before, "signal.raise_signal(signal.SIGTERM)")
    assert (done.returncode, store.info("run").step) == (status, 50)
    assert status < 0 or (b"own" in done.stdout and b"worker died" in done.stderr)


def test_a_handler_that_c_code_has_set_stays(store):
    handler = "faulthandler.register(signal.SIGTERM, all_threads=False)"  # it can crash on a running thread's frames
    done = run_program(store, handler, "signal.raise_signal(signal.SIGTERM)")
    assert (done.returncode, b"most recent call first" in done.stderr, store.info("run").step) == (0, True, 50)


@pytest.mark.parametrize("codec", [lambda: "lossless", lambda: Compressor("topk:ratio=0.5", feedback="residual")])
def test_a_handler_finds_every_step_written_and_a_run_that_goes_on_is_unchanged(store, codec):
    seen = []
    for ref in ("calm", "run"):
        with (
            handling(lambda *_: seen.append(store.info("run").step)),
            (run := Descent()).record(store, ref, codec=codec()),
        ):
            for _ in range(2):
                run.train(3)
                for _ in range(2 * (ref == "run")):
                    signal.raise_signal(signal.SIGTERM)
                run.recorder.log(loss=0.5)
    assert seen == [3, 3, 6, 6]
    assert (store.refs["run"], store.heads) == (store.refs["calm"], [])
    assert "resume" in store.info("run").attachments


def test_a_handler_that_is_set_later_may_call_the_one_before_it(store):
    seen = []

    def handler(*arguments):
        seen.append(store.info("run").step)
        earlier(*arguments)  # must not end the process, as the program has taken over

    with handling(signal.SIG_DFL):
        with (run := Descent()).record(store):
            earlier = signal.signal(signal.SIGTERM, handler)
            run.train(2)
            signal.raise_signal(signal.SIGTERM)
        assert (seen, signal.getsignal(signal.SIGTERM)) == ([2], handler)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_and_a_closed_recorder_leave_sigterm_as_it_was(store):
    with handling(signal.SIG_DFL):
        with Descent().record(store):
            if not (child := os.fork()):
                os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
            assert os.waitpid(child, 0)[1] == 0
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_closing_the_store_writes_the_last_steps_and_later_ones_raise(store):
    (run := Descent()).record(handle := gradstore.open(store.path))
    run.train(5)
    handle.close()
    assert (store.info("run").step, "resume" in store.info("run").attachments) == (5, True)
    run.train(1)
    with pytest.raises(gradstore.InvalidInputError, match="closed"):
        run.recorder.close()


def test_training_waits_for_a_step_that_is_overdue(store):
    def hold_the_store(_):
        training.start()
        training.join(0.5)
        assert len(run.states) == 3  # the first step waits for the disk, and the third for room in the queue

    with (run := Descent()).record(store, queue_seconds=0):
        training = threading.Thread(target=run.train, args=(10,))
        context_of(store).database.change(hold_the_store)
        training.join()
    assert store.info("run").step == 10


@pytest.mark.parametrize("codec", ["lossless", "fingerprint"])
def test_recording_resumes_from_a_snapshot_after_a_full_disk(store, codec, capsys):
    run = Descent(4096)
    with pytest.warns(UserWarning, match="recording has") as warned, run.record(store, codec=codec, on_error="warn"):
        run.train(5, run.recorder.flush)
        with full_disk(store):
            run.train(8, run.recorder.flush)
        run.train(7, run.recorder.flush)
    stopped, resumed = (str(each.message) for each in warned)
    assert stopped.startswith("recording has stopped at step 6: cannot use the store")
    assert resumed.endswith("at step 14")
    assert [version.step for version in store.log("run")][::-1] == [*range(6), *range(14, 21)]
    assert store.info("run@14").meta == {"lost_steps": 8}
    run.assert_restores(store, steps := store.restorable("run"))
    assert steps == ([0, 14] if codec == "fingerprint" else [*range(6), *range(14, 21)])
    with pytest.raises(SystemExit):
        main(["-s", str(store.path), "log"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "after a gap" in line] == ["14"]
    if codec == "lossless":
        assert recording.audit(store, "run", descend, allow_edits=True).edited == (14,)


def test_by_default_a_full_disk_raises(store):
    run = Descent(4096)
    with pytest.raises(gradstore.StorageError), run.record(store), full_disk(store):
        run.train(2, run.recorder.flush)
