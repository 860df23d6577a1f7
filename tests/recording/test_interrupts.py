"""A Ctrl-C or an error at any point of a step costs that step at most."""

import sys
import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from gradstore import recording
from gradstore.recording import recorder as recorder_module
from gradstore.recording import writer


def descend(state, gradients, settings):
    return {"weights": {"w": state["weights"]["w"] - gradients["w"]}}


def ctrl_c_at(place):
    """A profiler that interrupts at one of the places where Python looks for a signal: around the calls."""
    places = count()

    def profile(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        is_ours = caller.f_code.co_filename in (recorder_module.__file__, writer.__file__)
        if event in ("call", "c_return") and is_ours and frame.f_code.co_name != "__enter__" and next(places) == place:
            raise KeyboardInterrupt

    return profile


def test_a_ctrl_c_anywhere_in_a_step_leaves_a_run_that_passes_its_audit(store):
    def session(place):
        state, gradients = {"weights": {"w": np.zeros(3)}}, {"w": np.ones(3)}
        with suppress(KeyboardInterrupt), recording.record(store, f"run{place}", state, descend) as recorder:
            state = recorder.update(state, gradients)
            sys.setprofile(ctrl_c_at(place))
            try:
                recorder.update(state, gradients)
            finally:
                sys.setprofile(None)
            finished.append(place)

    finished = []
    for place in count():
        (thread := threading.Thread(target=session, args=(place,), daemon=True)).start()
        thread.join(60)
        assert not thread.is_alive()
        report = recording.audit(store, f"run{place}", descend)
        assert (report.ok, report.replayed in (1, 2)) == (True, True)
        if finished:
            break
    assert place > 30


def test_after_a_step_that_could_not_be_recorded_the_next_is_restorable(store):
    def update(state, gradients, settings):
        return descend(state, gradients, settings) | {"buffers": {"note": settings and object()}}

    state = {"weights": {"w": np.zeros(3)}}
    with recording.record(store, "run", state, update) as recorder:
        with pytest.raises(ValueError, match="object"):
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
    with pytest.raises(ZeroDivisionError):
        recorder.close()
    assert store.info("run").step == 1
