"""What recording, restoring and auditing share: a run's state, its update rules, and look-ups in its history."""

import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradstore.errors import InvalidInputError, NoPayloadError, ReplayError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version, node_of
from gradstore.recording import extras
from gradstore.recording.capture import Measure, measure_nothing
from gradstore.recording.objects import Objects
from gradstore.runs.attachments import ENVIRONMENT, STATE_PARTS, is_recorded
from gradstore.store import Store, context_of
from gradstore.values.frameworks import Framework

T = TypeVar("T")

NAMES_COVER_GRADIENTS = "names cover gradients"
"""A key of the environment: the option `names` was given, but has left out no gradient."""

State = dict[str, Any]
Update = Callable[[State, dict[str, Any], Any], State]


class Call(NamedTuple):
    """What a replay gives to one update, apart from the state."""

    gradients: dict[str, Any]
    settings: Any
    random: Mapping[str, Any]
    """The state of the global generators that the update draws from."""


class StoredTape(NamedTuple):
    """A stored tape, as the framework's arrays."""

    program: Any
    constants: Any
    inputs: dict[str, Any]


class OtherMachineError(ReplayError, InvalidInputError):
    """A replay differs because the machine does. Programs written for format 1 catch this as InvalidInputError."""


class Rules:
    """How a framework replays updates and hashes tensors. This base class serves a plain NumPy loop."""

    framework: Framework = "numpy"
    measure: Measure = staticmethod(measure_nothing)
    objects: type[Objects] = Objects

    def __init__(self, update: Update | None) -> None:
        self.update = update

    def machine(self) -> dict[str, Any]:
        """The properties of this machine that can change how an update rounds, and that a replay cannot set."""
        return {"numpy": np.__version__, "processor": platform.machine(), "system": platform.system()}

    def replay(self, environment: Mapping[str, Any], state: State, call: Call) -> State:
        """Repeat an update that was recorded in `environment`. It may overwrite the arrays of `state`."""
        if not (update := self.update):
            raise InvalidInputError(
                f"replaying this {environment['framework']} run needs its own update function; pass it in Python"
            )
        with self.drawing_from(call.random):
            return complete_state(self.reproduce(environment, lambda: update(state, call.gradients, call.settings)))

    def run_tape(self, environment: Mapping[str, Any], tape: StoredTape, weights: Any, earlier: Any) -> dict[str, Any]:
        """The gradients that a tape computes from the weights, and from those of the step's earlier tape."""
        raise InvalidInputError("this run has tapes, which only `gradstore.torch` can replay")

    def reproduce(self, environment: Mapping[str, Any], work: Callable[[], T]) -> T:
        """Call `work` with the parts of `environment` that can be set, such as the thread count, and put them back."""
        return work()

    def is_setting(self, entry: str) -> bool:
        """Whether the user may freely change this entry of the optimizer's state, as with a learning rate."""
        return False

    def read_random_state(self) -> dict[str, Any]:
        return extras.random_state()

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        extras.set_random_state(state)

    @contextmanager
    def drawing_from(self, recorded: Mapping[str, Any]) -> Iterator[None]:
        """Within a `with` block, set the generators that are in `recorded`."""
        before = {name: each for name, each in self.read_random_state().items() if name in recorded} if recorded else {}
        try:
            self.set_random_state(recorded)
            yield
        finally:
            self.set_random_state(before)

    def nondeterminism(self, environment: Mapping[str, Any], in_backward: bool) -> list[str]:
        """Reasons why the last replayed update, or a recomputed backward pass, may differ even on the same machine."""
        return []

    def finish_replay(self, state: State) -> State:
        """Return `state` in host memory, and free what the replay held on a device."""
        return state


def machine_changes(environment: Mapping[str, Any], rules: Rules) -> list[str]:
    """A phrase for each way in which this machine differs from the one that recorded `environment`."""
    then, now = environment["machine"], rules.machine()
    return [f"{key} was {then[key]} and is {now[key]}" for key in now if then.get(key, now[key]) != now[key]]


def complete_state(state: Mapping[str, Any]) -> State:
    """Check a user's state, and fill in the optional keys."""
    if not isinstance(state, Mapping) or "weights" not in state or set(state) - {*STATE_PARTS, "optimizer"}:
        raise InvalidInputError('a state is a dict of "weights" and, optionally, "buffers" and "optimizer"')
    complete = {"weights": state["weights"], "buffers": state.get("buffers", {}), "optimizer": state.get("optimizer")}
    for part in STATE_PARTS:
        if not isinstance(complete[part], Mapping) or not all(isinstance(name, str) for name in complete[part]):
            raise InvalidInputError(f"a state's {part} must be a dict from names to arrays")
    return complete


def recorded(store: Store, revision: Revision) -> Version:
    """The version at `revision`, which `record` must have written."""
    context_of(store)  # raises for a path, which is an easy mistake because the trainers' callbacks accept one
    version = next(store.log(revision))
    if not is_recorded(node_of(version)):
        raise InvalidInputError(f"{label(revision)} was not written by `record`, so it holds no training state")
    return version


def latest_with(store: Store, version: Version, attachment: str) -> Version | None:
    """`version` or its nearest ancestor that has the attachment."""
    return next((each for each in store.log(version) if attachment in each.attachments), None)


def environment_at(store: Store, version: Version) -> dict[str, Any]:
    """The environment that `version` was recorded in."""
    if not (holder := latest_with(store, version, ENVIRONMENT)):
        raise no_snapshot_error(store, version, f"step {version.step}")
    return dict(store.get(holder, attachment=ENVIRONMENT))


def no_snapshot_error(store: Store, version: Version, where: str) -> NoPayloadError:
    *_, first = store.log(version)
    if first.boundary:
        cause = f"the history is partial, and has none from step {first.step} on; pull more of it"
        return NoPayloadError(f"{where} needs a snapshot before it, but {cause}")
    return NoPayloadError(f"there is no unexpired snapshot before {where}")


def cause_of(error: NoPayloadError, *targets: Version) -> str:
    """The message of an error that stopped a replay to one of `targets`, with step numbers and without its advice."""
    return re.sub("|".join(f"{target}@" for target in targets), "step ", str(error).partition(";")[0])
