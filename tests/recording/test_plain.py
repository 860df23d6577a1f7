"""The framework-free core, driven by a NumPy loop."""

import copy

import numpy as np
import pytest

import gradstore
from gradstore import recording
from gradstore.codecs import Fingerprint
from gradstore.recording.capture import capture
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.loop import Loop
from gradstore.recording.options import Options
from gradstore.recording.run import Rules
from gradstore.recording.step import Collector
from tests.helpers import assert_same, python


def momentum(state, gradients, settings):
    state["optimizer"] = 0.9 * state["optimizer"] + gradients["w"]
    state["weights"]["w"] -= settings["rate"] * state["optimizer"]
    gradients["w"][:] = 0  # the recorder must have copied it
    return state


def gradient_at(state, step):
    x = np.random.default_rng(step).normal(size=(8, 5))
    return {"w": x.T @ (x @ state["weights"]["w"] - 1)}


@pytest.fixture
def states(store):
    state = {"weights": {"w": np.zeros((5, 2))}, "buffers": {"seen": 0}, "optimizer": np.zeros((5, 2))}
    states = [copy.deepcopy(state)]
    with recording.record(store, "run", state, momentum, snapshot_every=40) as recorder:
        for step in range(1, 101):
            state["buffers"]["seen"] += 8
            state = recorder.update(state, gradient_at(state, step), {"rate": 0.01 / step})
            recorder.log(n=step)
            states.append(copy.deepcopy(state))
    return states


def test_every_step_restores_and_the_audit_recomputes(store, states):
    for step in (0, 1, 39, 40, 41, 100):
        restored = recording.restore(store, f"run@{step}", momentum)
        assert_same(restored.state, states[step])
        assert (restored.replayed, store.info(f"run@{step}").meta.get("n", 0)) == (step % 40, step)
    assert recording.audit(store, "run", momentum, recompute=gradient_at).recomputed == 100


def test_another_update_is_noticed_and_a_snapshot_needs_none(store, states):
    assert recording.audit(store, "run", lambda state, *_: state).step == 1
    assert_same(recording.restore(store, "run@80").state, states[80])
    with pytest.raises(gradstore.InvalidInputError, match="its own update function"):
        recording.restore(store, "run@81")
    with pytest.raises(gradstore.InvalidInputError, match='a dict of "weights"'):
        recording.record(store, "other", {"w": np.ones(2)}, momentum)


def test_the_core_imports_no_framework():
    assert not {"torch", "jax"} & set(python("import sys, gradstore.recording; print(*sys.modules)").split())


def test_a_partial_or_thinned_run_says_what_restoring_it_takes(store, tmp_path):
    def descend(state, gradients, settings):
        return {"weights": {"w": state["weights"]["w"] - gradients["w"]}}

    states = [{"weights": {"w": np.zeros(3)}}]
    with recording.record(store, "run", states[0], descend, snapshot_every=4) as recorder:
        for step in range(1, 8):
            states.append(recorder.update(states[-1], {"w": np.full(3, step / 7)}))
    with gradstore.open(tmp_path / "other") as other:
        other.pull(store.path, "run", depth=3)
        for call in (recording.restore, recording.audit):
            with pytest.raises(gradstore.NoPayloadError, match=r"partial, and has none from step 5 on; pull more"):
                call(other, "run", descend)
        other.pull(store.path, "run", depth=4)
        assert np.array_equal(recording.restore(other, "run", descend).state["weights"]["w"], states[7]["weights"]["w"])
        assert str(recording.audit(other, "run", descend)).startswith("steps 4 to 7 follow")
    report = store.expire("run", keep_last=1, keep_every=4)
    assert (report.expired, report.replayed) == (3, 2)


def test_a_codec_object_or_map_records_what_its_name_does(store):
    for number, codec in enumerate(["fingerprint", Fingerprint(), {"w": "fingerprint"}]):
        state = {"weights": {"w": np.zeros((5, 2))}, "buffers": {"seen": np.zeros(1)}, "optimizer": np.zeros((5, 2))}
        with recording.record(store, f"run{number}", state, momentum, codec=codec) as recorder:
            state["buffers"]["seen"] += 8
            recorder.update(state, gradient_at(state, 1), {"rate": 0.01})
    assert len(set(store.refs.values())) == 1


def test_a_new_collector_is_called_at_fixed_moments_and_needs_no_change_to_the_recorder(store):
    class Diary(Collector):
        def start(self, number, state, head):
            calls.append(f"start {number}")

        def before_update(self, step, inputs):
            calls.append(f"before {step.number}")

        def after_update(self, step):
            calls.append(f"after {step.number}")

        def record_state(self, step, state):
            calls.append(f"state {step.number}")
            step.attach("total", capture(state["weights"]["w"].sum(), "the total"))

        def at_resume_point(self, step, state, is_explicit):
            calls.append(f"resume {step.number}")

        def after_unrecorded_update(self):
            calls.append("unrecorded")

    calls, state = [], {"weights": {"w": np.zeros(2)}, "buffers": {}, "optimizer": 0}
    loop = Loop(state, Rules(momentum), Options(every=2, snapshot_every=4))
    with recording.LoopRecorder(store, "run", state, loop, [*standard_collectors(loop), Diary(loop)]) as recorder:
        for _ in range(5):
            recorder.update(state, {"w": np.ones(2)}, {"rate": 1})
    assert ", ".join(calls) == (
        "start 0, state 0, resume 0, unrecorded, before 2, after 2, state 2, "
        "unrecorded, before 4, after 4, state 4, resume 4, unrecorded"
    )
    assert store.get("run@2", attachment="total") == pytest.approx(-5.8)


@pytest.mark.parametrize("options", [{"every": 3}, {"window": 4}], ids=str)
def test_a_buffer_that_the_options_left_out_is_not_reported_as_damage(store, options):
    def update(state, gradients, settings):
        return state | {"weights": {"w": state["weights"]["w"] - gradients["w"]}}

    state = {"weights": {"w": np.zeros(3)}, "buffers": {"mean": np.zeros(3)}}
    with recording.record(store, "run", state, update, snapshot_every=2, **options) as recorder:
        for step in range(1, 4):
            state = recorder.update(state | {"buffers": {"mean": np.full(3, step / 2)}}, {"w": np.ones(3)})
        ref = recorder.dump() if "window" in options else "run"
    with pytest.raises(gradstore.NoPayloadError, match="step 3 holds only a digest of the buffer 'mean'"):
        recording.restore(store, ref, update)
    restored = recording.restore(store, ref, update, approximate=True)
    assert (restored.exact, restored.state["weights"]["w"].tolist()) == (False, [-3, -3, -3])


def test_an_update_may_draw_from_the_global_generator_and_count_in_a_buffer(store, no_warnings):
    def langevin(state, gradients, settings):
        state["weights"]["w"] -= gradients["w"] + np.random.normal(size=3)
        state["buffers"]["updates"] += 1
        return state

    state = {"weights": {"w": np.zeros(3)}, "buffers": {"updates": np.zeros(1)}, "optimizer": None}
    with recording.record(store, "run", state, langevin) as recorder:
        for _ in range(3):
            recorder.update(state, {"w": np.ones(3)})
    assert_same(recording.restore(store, "run", langevin).state, state)


def test_an_update_with_state_of_its_own_is_warned_of_and_not_disturbed(store):
    class Decaying:
        count = 0

        def update(self, state, gradients, settings):
            self.count += 1
            return {"weights": {"w": state["weights"]["w"] - gradients["w"] / self.count}}

    state, decaying = {"weights": {"w": np.zeros(3)}}, Decaying()
    recorder = recording.record(store, "run", state, decaying.update)
    with pytest.warns(UserWarning, match="step 2 cannot be restored.*other than its arguments"), recorder:
        for _ in range(3):
            state = recorder.update(state, {"w": np.ones(3)})
    assert decaying.count == 3


def test_a_state_that_is_too_large_to_check_is_said_to_be_unchecked(store):
    state = {"weights": {"w": np.zeros(100)}, "optimizer": 0}
    recorder = recording.record(store, "run", state, momentum, check_bytes=1000)
    with pytest.warns(UserWarning, match="larger than check_bytes=1000"), recorder:
        recorder.update(state, {"w": np.ones(100)}, {"rate": 1})
