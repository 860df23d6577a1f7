"""`push_to` sends a run while it grows. A slow remote loses nothing, and an outage only what the warning names."""

import re
import threading
import time

import pytest

import gradstore
from gradstore.blocks.remote.objects import Folder
from gradstore.recording import pusher
from tests.recording.descent import Descent
from tests.recording.test_budget import BUDGET, SIZE, check_run, disk_bytes


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr(pusher, "RETRY_SECONDS", (0.01, 0.05))
    monkeypatch.setattr(pusher, "FAILING_SECONDS", 0.2)
    return tmp_path / "remote"


def on_remote(remote, run):
    with gradstore.open(remote, "r") as opened:
        return check_run(opened, run)


def wait_for_arrival(remote, step):
    while True:
        if (remote / "refs" / "run").exists():
            with gradstore.open(remote, "r") as opened:
                if opened.info("run").step == step:
                    return
        time.sleep(0.05)


def given_up(warned):
    lists = (re.search("given up steps (.*) before", str(each.message)) for each in warned)
    ranges = [each.split(" to ") for found in lists if found for each in found[1].split(", ")]
    return {step for each in ranges for step in range(int(each[0]), int(each[-1]) + 1)}


def before_each_write(monkeypatch, action):
    write = Folder.write
    monkeypatch.setattr(Folder, "write", lambda self, name, data: (action(name), write(self, name, data)))


@pytest.mark.usefixtures("no_warnings")
def test_a_run_and_its_windows_arrive_while_it_trains(store, remote):
    with (run := Descent()).record(store, push_to=remote, window=2):
        run.train(5, run.recorder.flush)
        wait_for_arrival(remote, 5)
        run.train(2)
        run.recorder.dump()
    with gradstore.open(remote, "r") as opened:
        assert dict(opened.refs) == dict(store.refs) != {"run": store.refs["run"]}


@pytest.mark.usefixtures("no_warnings")
def test_training_waits_for_a_remote_that_is_slow_and_sometimes_fails(store, remote, monkeypatch):
    def delay(name):
        if name.startswith("packs"):
            packs.append(name)
            time.sleep(0.3)  # longer than a remote may be quiet, or may fail
            if len(packs) == 2:
                raise gradstore.StorageError("busy")

    packs = []
    before_each_write(monkeypatch, delay)
    monkeypatch.setattr(pusher, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(pusher, "FAILING_SECONDS", 30)
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET, push_to=remote):
        run.train(100)
    assert on_remote(remote, run) == list(range(101))
    assert (disk_bytes(store) <= BUDGET, store.info("run@50").expired) == (True, True)


def test_in_an_outage_the_budget_wins_and_names_the_steps_that_it_gives_up(store, remote):
    run = Descent(SIZE)
    with pytest.warns(UserWarning) as warned, run.record(store, max_bytes=BUDGET, push_to=remote):  # noqa: PT030
        run.train(20, run.recorder.flush)
        wait_for_arrival(remote, 20)
        away = remote.rename(remote.with_name("away"))
        run.train(80, run.recorder.flush)
        away.rename(remote)
    assert disk_bytes(store) <= BUDGET
    lost = set(range(101)).difference(on_remote(remote, run))
    assert (lost, min(lost), max(lost) < 98) == (given_up(warned), 21, True)
    assert "is its file system mounted?" in str(warned[0].message)
    assert "is back" in str(warned[-1].message)


def test_a_remote_that_never_answers_is_an_outage(store, remote, monkeypatch):
    is_back, read, run = threading.Event(), Folder.read, Descent(SIZE)
    for name in ("QUIET_SECONDS", "PROBE_SECONDS"):
        monkeypatch.setattr(pusher, name, 0.0)
    with pytest.warns(UserWarning) as warned, run.record(store, max_bytes=BUDGET, push_to=remote):  # noqa: PT030
        monkeypatch.setattr(Folder, "read", lambda *arguments: is_back.wait() and read(*arguments))
        run.train(50)
    is_back.set()
    assert 1 in given_up(warned)
    assert "lacks 'run' from step 0 on (it does not answer in time)" in str(warned[-1].message)


@pytest.mark.usefixtures("no_warnings")
def test_the_remote_follows_a_rewind_and_keeps_what_was_thinned(store, remote):
    with (run := Descent(SIZE)).record(store, max_bytes=BUDGET, push_to=remote):
        run.train(50)
    del run.states[-3:]
    with run.record(store, max_bytes=BUDGET, push_to=remote, start_step=47, rewind=True):
        run.train(1)
    assert on_remote(remote, run) == list(range(49))


def test_another_run_on_the_remote_is_never_replaced(store, remote):
    Descent(seed=1).record(store, push_to=remote).close()
    store.set_ref("old", "run")
    store.drop("run")
    with pytest.raises(gradstore.ConflictError, match="another history under 'run'"):
        Descent().record(store, push_to=remote)
    assert "run" not in store.refs


def test_a_wrong_address_is_refused_at_the_start(store):
    for wrong, cause in {5: "a path or a URL", "http://x/": "names no remote", store.path: "store itself"}.items():
        with pytest.raises(gradstore.InvalidInputError, match=cause):
            Descent().record(store, push_to=wrong)
