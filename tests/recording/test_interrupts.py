"""A Ctrl-C or an error at any point of a step costs that step at most."""

import sys
import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from gradstore import recording
from gradstore.recording import collectors, step, writer
from gradstore.recording import recorder as recorder_module

INTERRUPTED = (recorder_module.__file__, step.__file__, writer.__file__, *collectors.__path__)


def descend(state, gradients, settings):
    return {"weights": {"w": state["weights"]["w"] - gradients["w"]}}


def ctrl_c_at(point):
    """A profiler that interrupts at one of the points where Python looks for a signal: around the calls."""
    points = count()

    def profile(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        is_ours = caller.f_code.co_filename.startswith(INTERRUPTED)
        if event in ("call", "c_return") and is_ours and frame.f_code.co_name != "__enter__" and next(points) == point:
            raise KeyboardInterrupt

    return profile


def test_a_ctrl_c_anywhere_in_a_step_leaves_a_run_that_passes_its_audit(store):
    def session(point):
        state, gradients = {"weights": {"w": np.zeros(3)}}, {"w": np.ones(3)}
        with suppress(KeyboardInterrupt), recording.record(store, f"run{point}", state, descend) as recorder:
            state = recorder.update(state, gradients)
            sys.setprofile(ctrl_c_at(point))
            try:
                recorder.update(state, gradients)
            finally:
                sys.setprofile(None)
            finished.append(point)

    finished = []
    for point in count():
        (thread := threading.Thread(target=session, args=(point,), daemon=True)).start()
        thread.join(60)
        assert not thread.is_alive()
        report = recording.audit(store, f"run{point}", descend)
        assert (report.ok, report.replayed in (1, 2)) == (True, True)
        if finished:
            break
    assert point > 30


def test_after_a_step_that_could_not_be_recorded_the_next_is_restorable(store):
    def update(state, gradients, settings):
        return descend(state, gradients, settings) | {"buffers": {"note": settings and object()}}

    state = {"weights": {"w": np.zeros(3)}}
    with recording.record(store, "run", state, update) as recorder:
        with pytest.warns(UserWarning, match="step 1 is not recorded: .*object.*Training goes on"):
            recorder.update(state, {"w": np.ones(3)}, True)
        recorder.update(state, {"w": np.ones(3)})
    assert [version.step for version in store.log("run")] == [2, 0]
    assert recording.restore(store, "run", update).exact


def test_an_extra_that_fails_at_the_end_does_not_cost_the_last_step(store):
    class Loader:
        is_open = True

        def state_dict(self):
            return {"at": 1 // self.is_open}

        load_state_dict = None

    state = {"weights": {"w": np.zeros(3)}}
    recorder = recording.record(store, "run", state, descend, extra=[loader := Loader()])
    recorder.update(state, {"w": np.ones(3)})
    loader.is_open = False
    with pytest.warns(UserWarning, match="step 1 keeps no extras or generator state: ZeroDivisionError"):
        recorder.close()
    assert store.info("run").step == 1
