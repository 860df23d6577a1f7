"""How a run lies in a store, and what it takes to follow one. docs/format.md describes the attachments."""

import platform
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gradstore.errors import InvalidInputError, NoPayloadError
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version, node_of
from gradstore.recording.measures import Measure, measure_nothing
from gradstore.runs import attachments as layout
from gradstore.store import Store, context_of
from gradstore.values.frameworks import Framework

SETTINGS, WEIGHT_DIGESTS, EDITS, BUFFERS = layout.SETTINGS, layout.WEIGHT_DIGESTS, layout.EDITS, layout.BUFFERS
SNAPSHOT, RESUME, ENVIRONMENT = layout.SNAPSHOT, layout.RESUME, layout.ENVIRONMENT

State = dict[str, Any]
Update = Callable[[State, dict[str, Any], Any], State]


class Rules:
    """What a framework adds. These are the rules of a plain NumPy loop."""

    framework: Framework = "numpy"
    measure: Measure = staticmethod(measure_nothing)

    def __init__(self, update: Update | None) -> None:
        self._update = update

    def machine(self) -> dict[str, Any]:
        """All here that could change how an update rounds, and that replay cannot set."""
        return {"numpy": np.__version__, "processor": platform.machine(), "system": platform.system()}

    def update_in(self, environment: Mapping[str, Any]) -> Update:
        """The update, for steps that were recorded in `environment`."""
        if not self._update:
            raise InvalidInputError(
                f"following this {environment['framework']} run takes its own update function; pass that in Python"
            )
        return self._update

    def applying(self, environment: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Set what can be set of `environment`, for the length of a `with` block."""
        return nullcontext()

    def nondeterminism(self, environment: Mapping[str, Any], in_backward: bool) -> list[str]:
        """Why the last replayed update, or a recomputed backward pass, may give other bits on the very same machine."""
        return []

    def finish_replay(self, state: State) -> State:
        """`state` in the host's memory. Whatever the replay held on a device is freed."""
        return state


def whole_state(state: Mapping[str, Any]) -> State:
    """`state` with all three keys."""
    if not isinstance(state, Mapping) or "weights" not in state or set(state) - {"weights", "buffers", "optimizer"}:
        raise InvalidInputError('a state is a dict of "weights" and, if there are any, "buffers" and "optimizer"')
    whole = {"weights": state["weights"], "buffers": state.get("buffers", {}), "optimizer": state.get("optimizer")}
    for part in ("weights", "buffers"):
        if not isinstance(whole[part], Mapping) or not all(isinstance(name, str) for name in whole[part]):
            raise InvalidInputError(f"a state's {part} must be a dict from names to arrays")
    return whole


def check_store(store: Store) -> None:
    """A path is easily given in its place, since the trainers' callbacks take one."""
    context_of(store)


def recorded(store: Store, revision: Revision) -> Version:
    check_store(store)
    version = next(store.log(revision))
    if not layout.is_recorded(node_of(version)):
        raise InvalidInputError(f"{label(revision)} was not written by `record`, so it holds no training state")
    return version


def cause_of(error: NoPayloadError, *ends: Version) -> str:
    """Why a replay up to one of `ends` has stopped, without a way out that does not apply."""
    return re.sub("|".join(f"{end}@" for end in ends), "step ", str(error).partition(";")[0])


def latest_with(store: Store, version: Version, attachment: str) -> Version | None:
    return next((each for each in store.log(version) if attachment in each.attachments), None)


def no_snapshot(store: Store, version: Version, where: str) -> NoPayloadError:
    *_, first = store.log(version)
    if first.boundary:
        cause = f"the history is partial, and has none from step {first.step} on; pull it with a greater depth, or none"
        return NoPayloadError(f"{where} needs a snapshot before it, but {cause}")
    return NoPayloadError(f"no snapshot that has not expired comes before {where}")


def environment_at(store: Store, version: Version) -> dict[str, Any]:
    """Every snapshot has one, and so has each step at which it changed."""
    if not (holder := latest_with(store, version, ENVIRONMENT)):
        raise no_snapshot(store, version, f"step {version.step}")
    return dict(store.get(holder, attachment=ENVIRONMENT))


def machine_changes(environment: Mapping[str, Any], rules: Rules) -> list[str]:
    then, now = environment["machine"], rules.machine()
    return [f"{key} was {then.get(key)} and is {now.get(key)}" for key in now if then.get(key) != now.get(key)]
