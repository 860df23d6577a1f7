"""Tell from a step's observations where its difference from another run, or its first non-finite value, began."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from typing import Literal, NamedTuple

from gradstore.runs.observations import DIGEST_BYTES, MODULE_KINDS, Observation, Phase, StepObservations
from gradstore.runtime.text import counted

Source = Literal["data", "random", "computation"]

RECORD_MODULES = "Record both runs with modules=True to name the module"

_NAME_NONFINITE_MODULE = "record with modules=True to name the module"
_NOWHERE = 1 << 62
_INPUT_KINDS = ("input", "option", "target")


class Origin(NamedTuple):
    source: Source | None = None
    reason: str = ""
    """A clause that can follow "because"."""
    module: str | None = None
    phase: Phase | None = None
    advice: str = ""
    position: int = _NOWHERE
    """How many observations came before it. Among several ranks, the one with the lowest is the cause."""


class OperatorDifference(NamedTuple):
    """The first operator that gives two tapes different results."""

    operator: str
    operators: tuple[str | None, str | None]
    """What each run calls there. None for a run that has no call in place of the other's."""
    module: str | None
    phase: Phase | None
    measured_at: str | None = None
    """The first operator from there on that both runs call. The two figures below compare its results."""
    relative_l2: float | None = None
    max_abs: float | None = None


def module_text(name: str) -> str:
    return f"the module {name!r}" if name else "the model's top-level code"


class _Pair(NamedTuple):
    """An observation and its counterpart in the other run, if there is one."""

    position: int
    occurrence: int
    a: Observation | None
    b: Observation | None

    @property
    def row(self) -> Observation:
        row = self.a or self.b
        assert row
        return row

    @property
    def repeat(self) -> str:
        return f" (call {self.occurrence + 1} of the step)" if self.occurrence else ""


def _keyed(rows: list[Observation]) -> dict[tuple[Hashable, int], tuple[int, Observation]]:
    keyed: dict[tuple[Hashable, int], tuple[int, Observation]] = {}
    seen = Counter[Hashable]()
    for position, row in enumerate(rows):
        keyed[row[:4], seen[row[:4]]] = position, row
        seen[row[:4]] += 1
    return keyed


def _differing_pairs(a: list[Observation], b: list[Observation]) -> Iterator[_Pair]:
    """In the order of execution. A row that only `b` has is placed just after the last row that both have."""
    ours, theirs, pairs, position = _keyed(a), _keyed(b), [], 0
    for key, (_, row) in theirs.items():
        if key in ours:
            position = ours[key][0] + 1
        else:
            pairs.append(_Pair(position, key[1], None, row))
    pairs += [_Pair(at, key[1], row, theirs[key][1] if key in theirs else None) for key, (at, row) in ours.items()]
    return (each for each in sorted(pairs, key=lambda each: each.position) if _differs(each))


def _differs(pair: _Pair) -> bool:
    a, b, kind = pair.a, pair.b, pair.row.kind
    if kind == "old gradient":
        return bool(a and a.norm) != bool(b and b.norm)
    if not (a and b):  # of the forward pass, a difference in structure counts once it changes a value
        return kind in ("input", "draw") or kind.endswith("gradient")
    if a.spec != b.spec and (kind == "target" or (kind == "argument" and a.name != "0")):
        return False  # another form of the same thing, such as the masks of two attention kernels
    return not a.equals(b)


class Comparison:
    """The observations of one step in two runs whose gradients differ."""

    def __init__(
        self, a: StepObservations, b: StepObservations, runs: tuple[str, str], tensors: Collection[str], is_exact: bool
    ) -> None:
        """Unless `is_exact`, the weights may differ by rounding, so that only the inputs and draws can be compared."""
        self._a, self._b, self._runs, self._is_exact = a, b, runs, is_exact
        self._has_modules = a.has_modules and b.has_modules and is_exact
        self._side_modules = {*a.side_modules, *b.side_modules}
        pairs = _differing_pairs(*([row for row in each.rows if self._counts(row, tensors)] for each in (a, b)))
        self._pairs = [
            each for each in pairs if each.row.kind != "input" or (each.a and each.b) or self._inputs_differ()
        ]

    def _counts(self, row: Observation, tensors: Collection[str]) -> bool:
        if row.kind == "old gradient":
            return row.name in tensors
        is_model_argument = row.kind == "argument" and row.producer is None and self._is_exact
        return self._has_modules or row.kind not in MODULE_KINDS or is_model_argument

    def _inputs_differ(self) -> bool:
        """False if one run only passes by keyword what the other passes by position."""
        a, b = (sorted(row.digest for row in each.rows if row.kind == "input") for each in (self._a, self._b))
        return a != b

    def _is_side(self, pair: _Pair) -> bool:
        return pair.row.module in self._side_modules

    def origin(self, missing: Collection[str]) -> Origin:
        """`missing` has the weights that have a gradient in only one run."""
        first = next((each for each in self._pairs if each.row.kind != "loss" and not self._is_side(each)), None)
        if first and first.row.kind in _INPUT_KINDS:
            return self._from_input(first)._replace(position=first.position)
        if first and first.row.kind == "draw":
            return self._from_draw(first)._replace(position=first.position)
        if first and first.row.kind == "old gradient":
            run = self._runs[not (first.a and first.a.norm)]
            return Origin(
                "computation", f"{run} did not clear the gradients before the backward pass", position=first.position
            )
        if gap := self._a.gap or self._b.gap:
            return Origin(advice=f"The source is unknown, because {gap}")
        if missing and len({each.switches.get("trainable weights") for each in (self._a, self._b)}) > 1:
            return self._from_frozen(missing)
        return self._from_module(first)._replace(position=first.position) if first else self._from_elimination()

    def _from_input(self, pair: _Pair) -> Origin:
        row = pair.row
        if not self._is_exact and not (pair.a and pair.b and pair.a.spec == pair.b.spec):
            return Origin(advice="The source is unknown, because the runs divide or type their batches differently")
        if side := next((each for each in self._pairs[: self._pairs.index(pair)] if self._is_side(each)), None):
            explain = {"draw": self._from_draw, "output": self._from_module}.get(side.row.kind)
            return explain(side) if explain else Origin("data", self._input_text(side))
        if (
            row.kind == "input"
            and "float" in row.spec
            and not self._has_modules
            and (feeder := self._called_before(row))
        ):
            doubt = f"It may be data, or come from {module_text(feeder)}. {RECORD_MODULES}"
            return Origin(None, self._input_text(pair), advice=doubt)
        also = any(each.row.kind == "draw" and _starts_differently(each) for each in self._pairs)
        return Origin("data", self._input_text(pair) + ", and so does the random state" * also)

    def _called_before(self, row: Observation) -> str | None:
        """Another module that the loop has called before the first call of this row's module."""
        first = next(each.module for each in (*self._a.rows, row) if each.kind in ("input", "argument"))
        return first if first != row.module else None

    def _input_text(self, pair: _Pair) -> str:
        row, (a, b) = pair.row, pair[2:]
        if row.kind == "target":
            return f"the targets of the loss differ{pair.repeat}"
        receiver = f"the input {row.name!r} of {row.module!r}" if row.module else f"the model's input {row.name!r}"
        if not (a and b):
            run = self._runs[not a]
            return (
                f"only {run} has a call {pair.occurrence + 1} in the step"
                if pair.occurrence
                else f"only {run} has {receiver}"
            )
        if a.spec != b.spec:
            return f"{receiver} is {a.spec} and {b.spec}{pair.repeat}"
        return f"{receiver} differs{pair.repeat}"

    def _from_draw(self, pair: _Pair) -> Origin:
        inside = next(
            (each for each in self._pairs if each.row.kind in MODULE_KINDS and each.position >= pair.position), None
        )
        origin = self._from_module(inside) if inside else Origin(advice=self._advice())
        where = f", first seen in {module_text(origin.module)}" if origin.module is not None else ""
        if _starts_differently(pair):
            reason = f"the step draws from the {pair.row.name} generator, whose state differs{where}"
            return origin._replace(source="random", reason=reason)
        how = "the runs draw differently" if pair.a and pair.b else f"only {self._runs[not pair.a]} draws"
        return origin._replace(source="computation", reason=f"{how} from the {pair.row.name} generator{where}")

    def _from_frozen(self, missing: Collection[str]) -> Origin:
        fewer = self._runs[self._b.switches.get("trainable weights", 0) < self._a.switches.get("trainable weights", 0)]
        paths = [name.split(".")[:-1] for name in missing]
        shared = next(
            (at for at, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), min(map(len, paths))
        )
        module = ".".join(paths[0][:shared]) or None
        reason = f"{fewer} has frozen {counted(len(missing), 'weight')}" + f" of {module!r}" * bool(module)
        return Origin("computation", reason, module, "backward")

    def _from_module(self, pair: _Pair) -> Origin:
        row, module = pair.row, pair.row.producer
        if module is None and row.phase == "loss":
            reason = f"the model's outputs are equal, but the loss gives them different gradients{self._losses()}"
            return Origin("computation", reason, None, "loss")
        if module is None:
            reason = f"code outside the model computes a different input {row.name!r}{pair.repeat}"
            return Origin(None, reason, None, "forward", "Record the module that computes it together with the model")
        if detaching := self._detaching_module(pair):
            reason = f"in {self._runs[bool(pair.a)]} the output of {module_text(detaching)} is detached from the graph"
            return Origin("computation", reason, detaching, "backward")
        what = {
            "argument": f"passes a different argument {row.name!r} to {row.module!r}",
            "output": "gives a different output",
            "output gradient": f"gives a different gradient to the output of {row.module!r}",
            "input gradient": "gives a different gradient to its input",
            "weight gradient": f"gives a different gradient to {repr(row.name) if row.name else 'a weight'}",
        }[row.kind]
        if not (pair.a and pair.b):
            what = f"{what.replace('a different', 'a')} only in {self._runs[not pair.a]}"
        elif pair.a.spec != pair.b.spec:
            what += f" ({pair.a.spec} and {pair.b.spec})"
        elif bool(pair.a.nonfinite) != bool(pair.b.nonfinite):
            what += f" (not finite in {self._runs[not pair.a.nonfinite]})"
        elif norms := _numbers(pair.a.norm, pair.b.norm):
            what += f" (norms {norms})"
        reason = f"the {row.phase} pass of {module_text(module)} {what}{pair.repeat}"
        if module not in (*self._a.compiled, *self._b.compiled):
            return Origin("computation", reason, module, row.phase)
        advice = "It runs under torch.compile, where no module is seen. Record both runs uncompiled to look inside it"
        reason = reason if module else f"the compiled {row.phase} pass differs"
        return Origin("computation", reason, module or None, row.phase, advice)

    def _detaching_module(self, pair: _Pair) -> str | None:
        """If an output gets a gradient in one run only: the innermost module that returned it without a graph."""
        if pair.row.kind != "output gradient" or (pair.a and pair.b):
            return None
        having, lacking = (self._a, self._b) if pair.a else (self._b, self._a)
        detaching = [each for each in lacking.detaching if each not in having.detaching]
        inside = (each for each in detaching if f"{each}.".startswith(f"{pair.row.module}."))
        return next(inside) if pair.row.module in detaching else None

    def _from_elimination(self) -> Origin:
        loss = next((each for each in self._pairs if each.row.kind == "loss" and self._is_exact), None)
        position = loss.position if loss else _NOWHERE
        if not self._has_modules:
            reason = f"the computation differs: the inputs and random draws are equal{self._losses() if loss else ''}"
            return Origin("computation", reason, advice=self._advice(), position=position)
        if loss:
            reason = f"the modules agree, but the loss has another term{self._losses()}"
            return Origin("computation", reason, None, "loss", position=position)
        reason = "they were changed outside the modules' backward pass, as by clipping, a hook or an all-reduce"
        return Origin("computation", reason)

    def _losses(self) -> str:
        pair = next((each for each in self._pairs if each.row.kind == "loss"), None)
        losses = [math.nan if each.nonfinite else each.mean for each in (pair.a, pair.b) if each] if pair else []
        return f"; the losses are {numbers}" if len(losses) == 2 and (numbers := _numbers(*losses)) else ""

    def _advice(self) -> str:
        return RECORD_MODULES if self._is_exact and not self._has_modules else ""


def _starts_differently(draw: _Pair) -> bool:
    """The first half of a draw's digest stands for the generator's state before it."""
    return bool(draw.a and draw.b and draw.a.digest[: DIGEST_BYTES // 2] != draw.b.digest[: DIGEST_BYTES // 2])


def _numbers(a: float, b: float) -> str:
    """Empty if they would look equal."""
    texts = f"{a:.4g}", f"{b:.4g}"
    return " and ".join(texts) if texts[0] != texts[1] else ""


def first_nonfinite(observed: StepObservations, healthy: StepObservations | None) -> Origin:
    """Where non-finite values began. `healthy` is an earlier step, which shows where they are normal, as in a mask."""
    rows = [row for row in observed.rows if row.nonfinite and row.kind != "old gradient"]
    normal = {row[:4] for row in healthy.rows if row.nonfinite} if healthy else set()
    affected = {row.module for row in rows if row.kind == "output"}
    for row in rows:
        is_absorbed = row.kind == "argument" and row.module not in affected
        is_mask = row.kind in ("argument", "input") and ("mask" in row.name or (row.name != "0" and not row.max_abs))
        is_harmless = row[:4] in normal or is_absorbed or (is_mask and not healthy)
        if not is_harmless and (origin := _nonfinite_origin(row, observed)):
            return origin._replace(position=observed.rows.index(row))
    if observed.has_modules and any(row.phase == "backward" for row in observed.rows):
        return Origin(reason="every module's output and gradient was finite")
    return Origin(advice="" if observed.has_modules else _NAME_NONFINITE_MODULE)


def _nonfinite_origin(row: Observation, observed: StepObservations) -> Origin | None:
    if row.kind in _INPUT_KINDS:
        what = "the targets of the loss" if row.kind == "target" else f"the model's input {row.name!r}"
        return Origin("data", f"they came with the data, in {what}")
    if not observed.has_modules:
        return (
            Origin(None, "the loss was non-finite too", advice=_NAME_NONFINITE_MODULE) if row.kind == "loss" else None
        )
    if row.producer is None:
        where = "the loss" if row.phase == "loss" else f"code outside the model, before {module_text(row.module or '')}"
        return Origin("computation", f"they began in {where}", None, row.phase)
    is_hidden = row.producer in observed.compiled
    where = "the compiled model" if is_hidden and not row.producer else module_text(row.producer)
    module = None if is_hidden and not row.producer else row.producer
    return Origin("computation", f"they began in the {row.phase} pass of {where}", module, row.phase)
