"""Tell from two runs' observations of a step why their gradients differ."""

import math
from collections.abc import Collection, Hashable

from gradstore.analysis.observation_pairs import Pair, differing_pairs
from gradstore.analysis.origins import NOWHERE, Origin, module_text
from gradstore.runs.observations import INPUT_KINDS, MODULE_KINDS, Observation, StepObservations
from gradstore.runtime.text import counted

RECORD_MODULES = "Record both runs with modules=True to name the module"

_UNSEEN_LABELS = 'Labels that go straight into this loss function are seen only with codec="tape", and may differ too'
_MODEL_NOT_CALLED = (
    "The loop calls only parts of the model, as model.forward(x) or a training_step does. Code before those calls "
    "counts as data, and code after them as the loss"
)
_RESULTS = {
    "output": "gives {} output",
    "argument": "passes {} argument {row.name!r} to {row.module!r}",
    "output gradient": "gives {} gradient to the output of {row.module!r}",
    "input gradient": "gives {} gradient to its input",
    "weight gradient": "gives {} gradient to {weight}",
}


def harmless_labels(a: StepObservations, b: StepObservations) -> set[Hashable]:
    """The options and late draws that differ in a step whose gradients agree, such as `use_cache`."""
    rows = ([row for row in each.rows if row.kind in ("option", "late draw")] for each in (a, b))
    return {each.row.label for each in differing_pairs(*rows)}


class ObservationComparison:
    """The observations of one step in two runs whose gradients differ."""

    def __init__(
        self,
        a: StepObservations,
        b: StepObservations,
        runs: tuple[str, str],
        tensors: Collection[str],
        is_exact: bool,
        harmless: Collection[Hashable],
    ) -> None:
        """Unless `is_exact`, the weights may differ by rounding, so that only the inputs and draws can be compared."""
        self._a, self._b, self._runs, self._is_exact = a, b, runs, is_exact
        self._has_modules = a.has_modules and b.has_modules and is_exact
        self._rows = [[row for row in each.rows if self._counts(row, tensors)] for each in (a, b)]
        # One run may pass by keyword what the other passes by position.
        inputs_a, inputs_b = (sorted(row.digest for row in rows if row.kind == "input") for rows in self._rows)
        self._pairs = [
            each
            for each in differing_pairs(*self._rows)
            if each.kind != "input" or (each.a and each.b) or inputs_a != inputs_b
        ]
        self._harmless = [each for each in self._pairs if each.row.label in harmless]
        self._pairs = [each for each in self._pairs if each.row.label not in harmless]
        self._side_pairs = [each for each in self._pairs if each.row.module in (*a.side_modules, *b.side_modules)]

    def _counts(self, row: Observation, tensors: Collection[str]) -> bool:
        if row.kind == "old gradient":
            return row.name in tensors
        is_model_argument = row.kind == "argument" and row.producer is None and self._is_exact
        return self._has_modules or row.kind not in MODULE_KINDS or is_model_argument

    def origin(self, missing: Collection[str]) -> Origin:
        """`missing` has the weights that have a gradient in only one run."""
        side = set(self._side_pairs)
        first = next(
            (each for each in self._pairs if each.kind not in ("loss", "late draw") and each not in side), None
        )
        loss = next((each for each in self._pairs if each.kind == "loss" and self._is_exact), None)
        if first and loss and loss.position < first.position and first.row.phase == "backward":
            first = first if first.kind == "old gradient" else None  # it only passes on a new term, such as a penalty
        if first and first.kind in INPUT_KINDS:
            return self._with_scope(self._from_input(first))._replace(position=first.position)
        if first and first.kind == "draw":
            return self._from_draw(first)._replace(position=first.position)
        if first and first.kind == "old gradient":
            run = self._runs[0 if first.a and first.a.norm else 1]
            reason = f"{run} did not clear the gradients before the backward pass"
            return Origin("computation", reason, position=first.position)
        if incomplete := self._a.incomplete_reason or self._b.incomplete_reason:
            return Origin(advice=f"The source is unknown, because {incomplete}")
        if missing and _trainable_count(self._a) != _trainable_count(self._b):
            return self._from_frozen(missing)
        origin = self._from_module(first)._replace(position=first.position) if first else self._from_elimination(loss)
        return self._with_scope(self._with_doubts(origin, loss))

    def _with_scope(self, origin: Origin) -> Origin:
        is_outside = origin.source == "data" or origin.phase == "loss"
        if is_outside and all(row.module != "" for row in self._a.rows):
            return origin._replace(advice=". ".join(filter(None, [origin.advice, _MODEL_NOT_CALLED])))
        return origin

    def _with_doubts(self, origin: Origin, loss: Pair | None) -> Origin:
        """Tell of the inputs that differ too, although they are not known to reach a gradient."""
        side_input = next((each for each in self._side_pairs if each.kind in INPUT_KINDS), None)
        if side_input and origin.phase in (None, "loss"):
            advice = "The source is unknown, because that call has no gradient, and may or may not feed the loss"
            return origin._replace(source=None, reason=self._input_text(side_input), advice=advice)
        doubts = [
            f"As in the step before, which agreed, {self._input_text(each)}"
            for each in self._harmless[:1]
            if each.kind == "option"
        ]
        if (origin.phase == "loss" or (loss and not origin.phase)) and not any(
            row.kind == "target" for row in self._a.rows
        ):
            doubts.append(_UNSEEN_LABELS)
        return origin._replace(advice=". ".join(filter(None, [*doubts, origin.advice])))

    def _from_input(self, pair: Pair) -> Origin:
        if not self._is_exact and not (pair.a and pair.b and pair.a.spec == pair.b.spec):
            return Origin(advice="The source is unknown, because the runs' batches have different shapes or dtypes")
        counts = [sum(row.label == pair.row.label for row in rows) for rows in self._rows]
        if counts[0] != counts[1] and (self._a, self._b)[counts.index(min(counts))].has_calls_without_gradients:
            reason = f"the number of the model's calls that get a gradient is {self._each(*map(str, counts))}"
            return Origin(None, reason, advice="A call may be missing, or its output may be detached")
        if side := next((each for each in self._side_pairs if each.position < pair.position), None):
            explain = {"draw": self._from_draw, "output": self._from_module}.get(side.kind)
            return explain(side) if explain else Origin("data", self._input_text(side))
        if doubt := self._may_be_computed(pair):
            return Origin(None, self._input_text(pair), advice=f"That may be data, or come from {doubt}")
        reason = self._input_text(pair)
        if any(each.kind == "draw" and each.starts_differently for each in self._pairs):
            reason += ", and so does the random state"
        return Origin("data", reason)

    def _may_be_computed(self, pair: Pair) -> str:
        """Which computation, if any, may have given an input or target that has no autograd graph."""
        if not all("float" in each.row.spec for each in self._pairs if each.kind in ("input", "target")):
            return ""
        earlier = [row for row in self._rows[0][: pair.position] if row.kind in ("input", "argument")]
        if pair.kind == "option" or not earlier:
            return ""
        if pair.kind == "input" and earlier[0].module != pair.row.module and not self._has_modules:
            return f"{module_text(earlier[0].module or '')}. {RECORD_MODULES}"
        if self._a.has_calls_without_gradients:
            return "a call of the model that has no gradient"
        return "" if self._is_exact else "a computation that the runs round differently, such as a carried state"

    def _input_text(self, pair: Pair) -> str:
        row, a, b = pair.row, pair.a, pair.b
        if row.kind == "target":
            return f"the targets of the loss differ{pair.call_text}"
        receiver = f"the input {row.name!r} of {row.module!r}" if row.module else f"the model's input {row.name!r}"
        if a and b:
            return f"{receiver} {'differs' if a.spec == b.spec else f'is {self._each(a.spec, b.spec)}'}{pair.call_text}"
        if pair.occurrence:
            return f"only {self._having(pair)} calls the model {pair.occurrence + 1} times in the step"
        return f"only {self._having(pair)} has {receiver}"

    def _from_draw(self, pair: Pair) -> Origin:
        later = (each for each in self._pairs if each.kind in MODULE_KINDS and each.position >= pair.position)
        origin = self._from_module(inside) if (inside := next(later, None)) else Origin(advice=self._advice())
        where = f", first seen in {module_text(origin.module)}" if origin.module is not None else ""
        if pair.starts_differently:
            reason = f"the step draws from the {pair.row.name} generator, whose state differs{where}"
            return origin._replace(source="random", reason=reason)
        how = "the runs draw differently" if pair.a and pair.b else f"only {self._having(pair)} draws"
        return origin._replace(source="computation", reason=f"{how} from the {pair.row.name} generator{where}")

    def _from_frozen(self, missing: Collection[str]) -> Origin:
        run = self._runs[0 if _trainable_count(self._a) < _trainable_count(self._b) else 1]
        paths = [name.split(".")[:-1] for name in missing]
        unshared = (at for at, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1)
        module = ".".join(paths[0][: next(unshared, min(map(len, paths)))]) or None
        reason = f"{run} has frozen {counted(len(missing), 'weight')}"
        return Origin("computation", f"{reason} of {module!r}" if module else reason, module, "backward")

    def _from_module(self, pair: Pair) -> Origin:
        row, module = pair.row, pair.row.producer
        if module is None and row.phase == "loss":
            reason = f"the model's outputs are equal, but the loss gives them different gradients{self._losses()}"
            return Origin("computation", reason, None, "loss")
        if module is None:
            reason = f"code outside the model computes a different input {row.name!r}{pair.call_text}"
            return Origin(None, reason, None, "forward", "Record the module that computes it together with the model")
        if detaching := self._detaching_module(pair):
            run = self._runs[1 if pair.a else 0]
            reason = f"in {run} the output of {module_text(detaching)} is detached from the graph"
            return Origin("computation", reason, detaching, "backward")
        if caller := self._detaching_caller(pair):
            reason = f"in {self._runs[1 if pair.a else 0]} the input of {module!r} is detached from the graph"
            return Origin("computation", reason, caller.producer, "backward")
        reason = f"the {row.phase} pass of {module_text(module)} {self._result_text(pair)}{pair.call_text}"
        if module not in (*self._a.compiled, *self._b.compiled):
            return Origin("computation", reason, module, row.phase)
        advice = "It runs under torch.compile, where no module is seen. Record both runs uncompiled to look inside it"
        reason = reason if module else f"the compiled {row.phase} pass differs"
        return Origin("computation", reason, module or None, row.phase, advice)

    def _result_text(self, pair: Pair) -> str:
        row, a, b = pair.row, pair.a, pair.b
        weight = repr(row.name) if row.name else "a weight"
        text = _RESULTS[row.kind].format("a different" if a and b else "its", row=row, weight=weight)
        if not (a and b):
            return f"{text} only in {self._having(pair)}"
        if a.spec != b.spec:
            return f"{text} ({self._each(a.spec, b.spec)})"
        if bool(a.nonfinite) != bool(b.nonfinite):
            return f"{text} (not finite in {self._runs[0 if a.nonfinite else 1]})"
        return f"{text} (norms {norms})" if (norms := _numbers(a.norm, b.norm)) else text

    def _detaching_module(self, pair: Pair) -> str | None:
        """If an output gets a gradient in one run only: the innermost module that returned it without a graph."""
        if pair.kind != "output gradient" or (pair.a and pair.b):
            return None
        having, lacking = (self._a, self._b) if pair.a else (self._b, self._a)
        detaching = [each for each in lacking.detaching if each not in having.detaching]
        inside = (each for each in detaching if f"{each}.".startswith(f"{pair.row.module}."))
        return next(inside) if pair.row.module in detaching else None

    def _detaching_caller(self, pair: Pair) -> Observation | None:
        """The module's argument, if it gets a gradient in one run and has no autograd graph in the other."""
        having, lacking = (self._a, self._b) if pair.a else (self._b, self._a)
        module = pair.row.module
        if pair.kind != "input gradient" or (pair.a and pair.b) or module in having.without_input_graph:
            return None
        arguments = (row for row in lacking.rows if row.kind == "argument" and row.module == module)
        return next(arguments, None) if module in lacking.without_input_graph else None

    def _from_elimination(self, loss: Pair | None) -> Origin:
        position = loss.position if loss else NOWHERE
        if not loss and (draw := next((each for each in self._pairs if each.kind == "late draw"), None)):
            origin = self._from_draw(draw)
            origin = origin._replace(reason=f"after the backward pass {origin.reason}")
            # Python's and NumPy's generators more often serve the logging there than noise for the gradients.
            return origin._replace(source=None) if draw.row.name in ("python", "numpy") else origin
        if not self._has_modules:
            reason = "the computation differs: the recorded inputs and random draws are equal"
            return Origin(
                "computation", reason + self._losses() if loss else reason, None, None, self._advice(), position
            )
        if loss:
            reason = f"the modules' outputs agree, but the loss has another term{self._losses()}"
            return Origin("computation", reason, None, "loss", position=position)
        reason = "they were changed outside the modules' backward pass, as by clipping, a hook or an all-reduce"
        return Origin("computation", reason)

    def _losses(self) -> str:
        pair = next((each for each in self._pairs if each.kind == "loss"), None)
        losses = [math.nan if each.nonfinite else each.mean for each in (pair.a, pair.b) if each] if pair else []
        return f"; the losses are {numbers}" if len(losses) == 2 and (numbers := _numbers(*losses)) else ""

    def _advice(self) -> str:
        return RECORD_MODULES if self._is_exact and not self._has_modules else ""

    def _having(self, pair: Pair) -> str:
        return self._runs[0 if pair.a else 1]

    def _each(self, a: str, b: str) -> str:
        return f"{a} in {self._runs[0]} and {b} in {self._runs[1]}"


def _trainable_count(observed: StepObservations) -> int:
    return count if isinstance(count := observed.switches.get("trainable weights"), int) else 0


def _numbers(a: float, b: float) -> str:
    """Empty if they would look equal."""
    texts = f"{a:.4g}", f"{b:.4g}"
    return " and ".join(texts) if texts[0] != texts[1] else ""
