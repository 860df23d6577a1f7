import threading
from functools import partial

import pytest

from gradstore.runtime import threads, workers
from gradstore.runtime.workers import Job

MEGABYTE = 1 << 20


@pytest.mark.parametrize("count", [1, 2, 7])
def test_results_come_in_order_and_the_stream_is_drawn_only_a_window_ahead(rng, count):
    sizes = [0] * 5 + [MEGABYTE] * 300 + [8] * 1000 + list(rng.choice([8, MEGABYTE], 300))
    results, ahead = [], []

    def jobs():
        for number, size in enumerate(sizes):
            ahead.append(sum(sizes[len(results) : number]))
            yield Job(size, partial(int, number))

    workers.run(jobs(), count, results.append)
    assert results == list(range(len(sizes)))
    assert max(ahead) <= workers.WINDOW_BYTES + 3 * MEGABYTE


def test_a_background_job_holds_up_no_other():
    others_done, results = threading.Event(), []
    jobs = [Job(MEGABYTE, lambda: results.append(others_done.wait(60)), background=True)]
    workers.run([*jobs, *[Job(MEGABYTE, int)] * 200, Job(MEGABYTE, others_done.set)], 2, lambda result: None)
    assert results == [True]


@pytest.mark.parametrize("culprit", ["job", "stream", "consumer"])
def test_an_error_anywhere_ends_an_endless_stream(culprit):
    def fail_in(place):
        if place == culprit:
            raise ZeroDivisionError

    def jobs():
        while True:
            yield Job(MEGABYTE, partial(fail_in, "job"))
            fail_in("stream")

    with pytest.raises(ZeroDivisionError):
        workers.run(jobs(), 3, lambda result: fail_in("consumer"))


def test_a_job_that_others_wait_for_begins_early_and_results_keep_their_order(monkeypatch):
    monkeypatch.setattr(workers, "LEAD_JOBS", 2)
    begun, results, jobs = [], [], []
    for name in "abc":
        jobs.append(Job(1, lambda name=name: begun.append(name.upper()), background=True, early=True))
        jobs += [Job(1, lambda name=name: begun.append(name) or name)] * 2
    workers.run(jobs, 1, results.append)
    assert ("".join(begun), "".join(results)) == ("ABaaCbbcc", "aabbcc")


@pytest.mark.parametrize("has_consumer", [True, False])
def test_the_caller_does_all_the_work_when_no_thread_can_start(monkeypatch, has_consumer):
    monkeypatch.setattr(workers, "submit", lambda task: False)
    done, results = [], []
    jobs = [Job(MEGABYTE, lambda number=number: done.append(number) or number) for number in range(100)]
    workers.run(jobs, 4, results.append if has_consumer else None)
    assert (done, results) == (list(range(100)), done if has_consumer else [])


def test_an_interrupt_while_workers_start_releases_those_that_run(monkeypatch):
    started = []

    def submit_once(task):
        if started:
            raise KeyboardInterrupt
        started.append(threads.start_thread(task, "worker"))
        return True

    monkeypatch.setattr(workers, "submit", submit_once)
    with pytest.raises(KeyboardInterrupt):
        workers.run([Job(MEGABYTE, int)] * 200, 2, print)
    started[0].join(60)
    assert not started[0].is_alive()
