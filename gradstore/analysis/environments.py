"""Compare the machines, versions and switches with which two runs computed a step."""

from collections.abc import Iterator
from typing import Any

from gradstore.analysis.origins import RunStep
from gradstore.analysis.stored_value import StoredValue
from gradstore.history.ancestry import line, newest_before
from gradstore.runs.attachments import ENVIRONMENT, is_recorded
from gradstore.runs.observations import read_observations
from gradstore.store import context_of

_COMPARED_KEYS = ("optimizer", "threads", "flushes denormals", "framework")


def environment_changes(a: RunStep, b: RunStep) -> dict[str, tuple[Any, Any]]:
    """What differs between the machines and switches, of all that both runs have recorded."""
    ours, theirs = environment_of(a), environment_of(b)
    return {name: (value, theirs[name]) for name, value in ours.items() if theirs.get(name, value) != value}


def environment_of(step: RunStep) -> dict[str, Any]:
    """The machine and the switches by name, as they were in the step's forward pass."""
    if not is_recorded(step.node):
        return {}
    observed = read_observations(step.node)
    start = newest_before(step.node, observed.environment_step + 1) if observed else step.node
    holder = next((each for each in line(start) if ENVIRONMENT in each.attachments), None)
    found = dict(_entries(StoredValue(context_of(step.store), holder, step.run, ENVIRONMENT))) if holder else {}
    return found | (observed.switches if observed else {})


def _entries(environment: StoredValue) -> Iterator[tuple[str, Any]]:
    for path in environment.content.schema.scalars:
        group, _, name = path.partition("/")
        if group in ("machine", "switches") or path in _COMPARED_KEYS:
            yield name or path, environment.scalar(path)
        elif path == "flushes denormals/0":  # the first of one entry a thread
            yield group, environment.scalar(path)
