"""Record, restore and audit a loop that has its update as a function."""

from collections.abc import Mapping
from typing import Any

from gradstore.history.revisions import Revision
from gradstore.history.walk import Progress
from gradstore.recording import extras
from gradstore.recording.auditing import AuditReport, Recompute, audit_run
from gradstore.recording.options import Checks, Options, keywords
from gradstore.recording.recorder import Recorder
from gradstore.recording.restoring import Restored, random_state_at, rebuild, resume_data
from gradstore.recording.run import Rules, State, Update, whole_state
from gradstore.store import Store


class LoopRecorder(Recorder):
    """A recorder that makes each update itself."""

    def update(self, state: State, gradients: Mapping[str, Any], settings: Any = None) -> State:
        """Call the run's `update`, record it, and return the new state."""
        self._begin(whole_state(state), gradients, settings)
        state = self._rules.update_in({})(state, dict(gradients), settings)
        self._end(whole_state(state))
        return state


def record(store: Store, ref: str, state: State, update: Update, **options: Any) -> LoopRecorder:
    """Start a run at `state`, or resume one. `update` must depend on its three arguments alone."""
    return LoopRecorder(store, ref, whole_state(state), Rules(update), keywords(Options, options))


def restore(
    store: Store,
    revision: Revision,
    update: Update | None = None,
    *,
    extra: extras.Extra = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> Restored:
    """The state just after a step. A snapshot's step needs no `update`. `extra` also sets the global generators."""
    return restore_with(store, revision, Rules(update), extra, approximate, progress)


def restore_with(
    store: Store, revision: Revision, rules: Rules, extra: extras.Extra, approximate: bool, progress: Progress | None
) -> Restored:
    objects = extras.named_extras(extra)
    resume = None if extra is None else resume_data(store, revision, list(objects), rules)
    restored = rebuild(store, revision, rules, approximate, progress)
    if resume:
        restored.state["weights"] |= resume["edits"]
        extras.load_extras(objects, resume["extra"])
        extras.set_random_state(random_state_at(store, revision) or {})
    return restored


def audit(
    store: Store, revision: Revision, update: Update, *, recompute: Recompute | None = None, **checks: Any
) -> AuditReport:
    """Replay the run. `recompute(state, step)` gives that step's gradients from the state before it."""
    return audit_run(store, revision, Rules(update), recompute, keywords(Checks, checks))
