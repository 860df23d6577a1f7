"""Run two tapes that start from equal weights, and find the first operator whose different result reaches a gradient.

The programs need not have the same calls, so they are aligned by value. A result is *new* if the other tape never
computes it. Starting from the gradients that differ, new results are followed back to the earliest one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch

from gradstore.analysis.distances import distance
from gradstore.analysis.origins import OperatorDifference
from gradstore.recording.capture import duplicate
from gradstore.torch.tape import interpreter
from gradstore.torch.tape.inputs import portable_digest
from gradstore.torch.tape.parsing import Program, Use


class LoadedTape(NamedTuple):
    program: Program
    sources: interpreter.Sources
    reproduce: Callable[[Callable[[], object]], object]
    """Calls a function with the recorded thread count and switches."""

    def watch(self, function: Callable[[int, list[torch.Tensor]], object]) -> None:
        self.reproduce(lambda: interpreter.run(self.program, self.sources, watch=function))


class _Value(NamedTuple):
    digest: Hashable
    position: int | None
    """The call that wrote it. None for a weight or an input."""
    depends_on_weights: bool


class _Values:
    """What each call of a tape has read and written."""

    def __init__(self, tape: LoadedTape) -> None:
        self.tape, self.calls = tape, tape.program.calls
        stretches = (
            repeat((module, phase), min(length, len(self.calls))) for length, module, phase in tape.program.places
        )
        self.places = list(islice(chain(*stretches, repeat((None, None))), len(self.calls)))
        self.reads: list[list[_Value]] = []
        self.digests: set[Hashable] = set()
        self._latest: dict[int, _Value] = {}
        tape.watch(self._note_call)
        self.outputs = [self._read(each) for each in tape.program.outputs.values()]

    def _read(self, use: Use) -> _Value:
        if use.slot not in self._latest:
            slot, inputs = self.tape.program.slots[use.slot], self.tape.sources["input"]
            digest = tuple(portable_digest(inputs[name]) if slot.kind == "input" else name for name in slot.contents)
            self._latest[use.slot] = _Value(digest, None, slot.kind != "input")
            self.digests.add(digest)
        return self._latest[use.slot]

    def _note_call(self, position: int, written: list[torch.Tensor]) -> None:
        call = self.calls[position]
        self.reads.append(reads := [self._read(each) for each in call.reads()])
        depends_on_weights = any(each.depends_on_weights for each in reads)
        for index, (use, tensor) in enumerate(zip(call.writes(), written, strict=True)):
            is_scratch = index and not tensor.is_floating_point()  # such as a workspace, which may be uninitialised
            self._latest[use.slot] = _Value(
                None if is_scratch else portable_digest(tensor.flatten()), position, depends_on_weights
            )
            self.digests.add(self._latest[use.slot].digest)

    def new_calls(self, other: "_Values") -> list[int]:
        """The positions of the calls whose new results lead to a gradient, in order."""
        found, pending, known = set(), list(self.outputs), other.digests | {None}
        while pending:
            value = pending.pop()
            if value.position is not None and value.digest not in known and value.position not in found:
                found.add(value.position)
                pending += self.reads[value.position]
        # A mask or a copy that only one tape makes is a means to a later operator, which is the better answer.
        computing = [at for at in found if self._computes_from_weights(at)]
        return sorted(computing or found)

    def _computes_from_weights(self, position: int) -> bool:
        operator = self.calls[position].operator
        is_copy = operator.name == "aten.clone.default" or (operator.reads_only_shape and not operator.is_random)
        return not is_copy and any(each.depends_on_weights for each in self.reads[position])

    def reads_new_input(self, position: int, other: "_Values") -> bool:
        """Whether a call depends, other than through weights, on an input that the other tape does not have."""
        pending, seen = list(self.reads[position]), set()
        while pending:
            if (value := pending.pop()).depends_on_weights or value.digest in other.digests or value in seen:
                continue
            if value.position is None:
                return True
            seen.add(value)
            pending += self.reads[value.position]
        return False

    def positions_by_role(self) -> dict[Hashable, list[int]]:
        roles = defaultdict[Hashable, list[int]](list)
        for position, (call, place) in enumerate(zip(self.calls, self.places, strict=False)):
            roles[call.operator.name, tuple(use.view.shape for use in call.writes()[:1]), place].append(position)
        return roles

    def results(self, position: int) -> list[torch.Tensor]:
        kept: list[torch.Tensor] = []
        self.tape.watch(lambda at, written: kept.extend(each.clone() for each in written if at == position))
        return kept


def first_difference(a: LoadedTape, b: LoadedTape, inputs_are_equal: bool) -> OperatorDifference | None:
    """None if the tapes give equal gradients or, unless `inputs_are_equal`, if an input may be the cause."""
    x, y = _Values(a), _Values(b)
    new_x, new_y = x.new_calls(y), y.new_calls(x)
    if not new_x or not new_y:
        return None
    names = x.calls[new_x[0]].operator.name, y.calls[new_y[0]].operator.name
    # If one tape has an additional call, the other's first new result is only a consequence of that.
    counts_x, counts_y = (Counter(call.operator.name for call in each.calls) for each in (x, y))
    is_only_x, is_only_y = counts_x[names[0]] > counts_y[names[0]], counts_y[names[1]] > counts_x[names[1]]
    own, new, other, others_new = (x, new_x, y, new_y) if is_only_x and not is_only_y else (y, new_y, x, new_x)
    if not inputs_are_equal and not all(each.digest in other.digests for each in own.reads[new[0]]):
        return None
    if names[0] == names[1]:
        operators: tuple[str | None, str | None] = names
    else:
        operators = names[0] if is_only_x or not is_only_y else None, names[1] if own is y else None
    has_other_input = names[0] == names[1] and x.reads_new_input(new_x[0], y) and y.reads_new_input(new_y[0], x)
    found = OperatorDifference(own.calls[new[0]].operator.name, operators, *own.places[new[0]], has_other_input)

    # Two calls correspond if their module makes equally many calls with that operator and shape in both runs.
    roles, others_roles = own.positions_by_role(), other.positions_by_role()
    alike = (
        zip(ours, theirs, strict=True) for role, ours in roles.items() if len(theirs := others_roles[role]) == len(ours)
    )
    counterparts, is_new = dict(chain.from_iterable(alike)), set(others_new).__contains__
    if not (pair := next(((at, counterparts[at]) for at in new if is_new(counterparts.get(at))), None)):
        return found
    results = duplicate([own.results(pair[0]), other.results(pair[1])][:: 1 if own is x else -1], "numpy")
    gap = next((each for each in map(distance, *results) if each.differing), None)
    measured_at = own.calls[pair[0]].operator.name
    return found._replace(measured_at=measured_at, relative_l2=gap.relative_l2, max_abs=gap.max_abs) if gap else found
