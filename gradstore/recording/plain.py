"""Record, restore and audit a loop whose update is a plain function, as in NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.recording import extras
from gradstore.recording.auditing import AuditReport, Recompute, audit_run
from gradstore.recording.collectors import standard_collectors
from gradstore.recording.loop import Loop, UpdateInputs
from gradstore.recording.options import Checks, Options, parse_options
from gradstore.recording.recorder import Recorder
from gradstore.recording.restoring import Restored, restore_with_extras
from gradstore.recording.run import Rules, State, Update, complete_state
from gradstore.store import Store


class LoopRecorder(Recorder):
    """The recorder that `gradstore.recording.record` returns. Call its `update` instead of your own."""

    def update(self, state: State, gradients: Mapping[str, Any], settings: Any = None) -> State:
        """Call the run's `update(state, gradients, settings)`, record the step, and return the new state."""
        inputs = UpdateInputs(complete_state(state), gradients, settings)
        step = self._before_update(lambda: inputs)
        assert self._loop.rules.update
        state = self._loop.rules.update(state, dict(gradients), settings)
        after = complete_state(state)
        self._after_update(step, lambda: after)
        return state


def record(store: Store, ref: str, state: State, update: Update, **options: Any) -> LoopRecorder:
    """Start recording a run under `ref`, or resume the run that is there, and return the recorder.

    `state` is a dict of "weights" and optionally "buffers" and "optimizer". `update(state, gradients, settings)`
    returns the next state, and must depend on nothing but its arguments. The options are `codec`, `snapshot_every`,
    `extra`, `start_step`, `rewind`, `resume`, `every`, `names`, `window`, `max_bytes`, `push_to`, `on_error`,
    `queue_bytes`, `queue_seconds` and `check_bytes`; see docs/recording.md. Raises ConflictError if `ref` exists and
    its last step has another state.

        with record(store, "run", state, update) as recorder:
            state = recorder.update(state, gradients, {"rate": 0.1})
    """
    state = complete_state(state)
    loop = Loop(state, Rules(update), parse_options(Options, options))
    return LoopRecorder(store, ref, state, loop, standard_collectors(loop))


def restore(
    store: Store,
    revision: Revision,
    update: Update | None = None,
    *,
    extra: extras.Extra = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> Restored:
    """Return the state just after a step, by replaying `update` from the nearest snapshot.

    A snapshot step needs no `update`. With `extra`, those objects and the global random generators are restored too.
    `progress(done, total)` is called after each replayed step. Raises NoPayloadError if the recorded data does not
    allow an exact replay, and ReplayError if the replay gives other bits, unless `approximate` is true.

        state = restore(store, "run@77", update).state
    """
    return restore_with_extras(store, revision, Rules(update), extra, approximate, progress)


def audit(
    store: Store,
    revision: Revision,
    update: Update,
    *,
    recompute: Callable[[State, int], dict[str, Any]] | None = None,
    **checks: Any,
) -> AuditReport:
    """Replay the run up to `revision`, and report the first step that does not follow from the one before.

    `recompute(state, step)` returns that step's gradients, given the state before it. The checks are `tolerance`,
    `allow_edits`, `sample` and `progress`; see docs/recording.md. Raises NoPayloadError if the run cannot be replayed.

        assert audit(store, "run", update).ok
    """
    gradients: Recompute | None = (lambda state, version: recompute(state, version.step)) if recompute else None
    return audit_run(store, revision, Rules(update), gradients, parse_options(Checks, checks))
