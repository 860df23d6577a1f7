"""Collect what the next iteration starts from: random generators, extras, settings and edited weights.

A hook cannot see where an iteration ends. Generators and data loaders advance at the start of the next iteration, so a
snapshot step reads them right after its update. Schedulers, scalers and weight averages advance after the update, so
they are read as late as possible: before the next update, or before a forward pass changes a module's buffers.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from gradstore.recording.capture import Captured, capture
from gradstore.recording.collectors.edits import Edits
from gradstore.recording.collectors.optimizer_state import OptimizerState
from gradstore.recording.collectors.unselected_weights import UnselectedWeights
from gradstore.recording.extras import named_extras
from gradstore.recording.loop import Loop
from gradstore.recording.run import State
from gradstore.recording.step import Collector, Step
from gradstore.runs.attachments import OPTIMIZER_EDITS, RESUME


class Resume(Collector):
    def __init__(self, loop: Loop, edits: Edits, unselected: UnselectedWeights, optimizer: OptimizerState) -> None:
        self.loop, self._extras = loop, named_extras(loop.options.extra)
        self._edits, self._unselected, self._optimizer = edits, unselected, optimizer
        self._early: dict[str, Captured] = {}
        self._read_early: list[str] = []
        self._watches = loop.hooks.enter_context(ExitStack())

    def record_state(self, step: Step, state: State) -> None:
        self._watches.close()
        self._early, self._read_early = {}, []
        if step.is_snapshot:
            self._capture_random(self._early)
            for name, extra in self._extras.items():
                with suppress(Exception):  # `at_resume_point` meets the same error, and warns of it
                    self._read_or_watch(name, extra, state)

    def _read_or_watch(self, name: str, extra: Any, state: State) -> None:
        if _advances_after_update(extra, state):
            self._watches.enter_context(self.loop.calling_before_use(extra, partial(self._capture_before_use, name)))
        else:
            self._capture_extra(name, self._early)
            self._read_early.append(name)

    def at_resume_point(self, step: Step, state: State | None, is_explicit: bool) -> None:
        self._watches.close()
        parts, self._early = {} if is_explicit else self._early, {}
        self._capture_random(parts)
        for name in self._read_early:
            if state and _advances_after_update(self._extras[name], state):  # such as an average that has just begun
                parts.pop(f"extra:{name}", None)
        for name in self._extras:
            self._capture_extra(name, parts)
        parts["settings"] = capture(self.loop.read_settings(), "the settings")
        edits = self._edits.find(state) | self._unselected.find_edits(state) if state else {}
        parts["edits"] = capture(edits, "the weights")
        if state and (optimizer_edits := self._optimizer.find_edits(state)):
            parts[OPTIMIZER_EDITS] = capture(optimizer_edits, "the optimizer's state")
        nbytes = sum(part.nbytes for part in parts.values())
        step.attach(RESUME, Captured({name: part.value for name, part in parts.items()}, nbytes))

    def _capture_random(self, parts: dict[str, Captured]) -> None:
        if "random" not in parts:
            parts["random"] = capture(self.loop.read_random_state(), "the generators' state")

    def _capture_extra(self, name: str, parts: dict[str, Captured]) -> None:
        if (key := f"extra:{name}") not in parts:
            extra, what = self._extras[name], f"the extra {name!r}"
            parts[key] = capture(self.loop.described(extra.state_dict(), what, extra), what)

    def _capture_before_use(self, name: str) -> None:
        with suppress(Exception):  # `at_resume_point` meets the same error, and warns of it
            self._capture_extra(name, self._early)


def _advances_after_update(extra: Any, state: State) -> bool:
    """True for a scheduler or scaler, for a module, and for an object that mostly holds copies of weights."""
    if any(callable(getattr(extra, method, None)) for method in ("step", "update", "update_parameters", "parameters")):
        return True
    shapes, of_weights = list(_shapes(extra.state_dict())), list(_shapes(state["weights"]))
    of_weights.append((sum(map(math.prod, of_weights)),))  # all of them in one flat vector
    return 2 * sum(shape in of_weights for shape in shapes) > len(shapes)


def _shapes(tree: Any) -> Iterator[tuple[int, ...]]:
    """Of the arrays of floats in a tree."""
    if isinstance(tree, Mapping | list | tuple):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _shapes(each)
    elif "float" in str(getattr(tree, "dtype", "")) and getattr(tree, "shape", None):
        yield tuple(tree.shape)
