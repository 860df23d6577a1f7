"""Look inside a taped step: read its batch, and compare its operators with those of another run's step."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import torch

from gradstore.analysis.origins import OperatorDifference, RunStep
from gradstore.errors import NoPayloadError, ReplayError, parsing
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label
from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.capture import duplicate
from gradstore.recording.resolving import TapeResolver
from gradstore.recording.run import StoredTape
from gradstore.runs.attachments import TAPE, TAPE_SHARED, call_count, numbered
from gradstore.store import Store, context_of, optimizer_of
from gradstore.tensorlogic.get import trusted_resolver
from gradstore.torch.rules import TorchRules, parsed
from gradstore.torch.tape import interpreter
from gradstore.torch.tape.comparing import LoadedTape, first_difference
from gradstore.torch.tape.inputs import portable_digest
from gradstore.torch.tape.parsing import Program, Use
from gradstore.torch.twins import OptimizerLike


@torch.inference_mode(False)
def inputs_at(store: Store, revision: Revision) -> dict[str, torch.Tensor]:
    """Return the batch of a taped step, without replaying the run.

    The model's arguments are named by their position or keyword, such as "0" or "input_ids", and the labels of one of
    PyTorch's loss functions are named "target". Any other tensor that came into this step is named "other". A name
    that repeats, as it does under gradient accumulation, goes on as "input_ids#2" and so on.

    Raises NoPayloadError if the step has no tape, or if its tape computes the batch and the store lacks `trust_tapes`.

        print(tokenizer.batch_decode(inputs_at(store, "run@4120")["input_ids"]))
    """
    version, where = run.recorded(store, revision), label(revision)
    if not version.taped:
        raise NoPayloadError(f'{where} has no tape, and only a run with codec="tape" keeps its batches')
    batch: dict[str, torch.Tensor] = {}
    for call in _taped_calls(version):
        for name, tensor in _batch_of(store, version, call, where):
            names = (name if number == 1 else f"{name}#{number}" for number in count(1))
            batch[next(each for each in names if each not in batch)] = tensor
    return dict(duplicate(batch, "torch"))


def _taped_calls(version: Version) -> list[int]:
    return [call for call in range(call_count(version.attachments)) if numbered(TAPE, call) in version.attachments]


def _batch_of(store: Store, version: Version, call: int, where: str) -> Iterator[tuple[str, torch.Tensor]]:
    read = partial(store.get, version, framework="torch")
    with parsing("the tape of step", version.step):
        own = read(attachment=numbered(TAPE, call))
        shared = partial(read, attachment=numbered(TAPE_SHARED, call))
        program = parsed(StoredTape(shared(names="program")["program"], own["constants"], {}))
        wanted = [*program.batch, *(("other", use, None) for use in _other_inputs(program, own["inputs"]))]
        positions, slots = _calls_that_compute(program, {use.slot for _, use, _ in wanted})
        keys = {key for slot in slots for key in program.slots[slot].contents}
        keys |= {each[1] for at in positions if (each := program.calls[at].random) and isinstance(each[1], str)}
        names = [f"inputs/{key}" for key in keys if key not in own["inputs"]]
        inputs = own["inputs"] | (shared(names=names)["inputs"] if names else {})
    if positions:
        trusted_resolver(context_of(store), f"the batch of {where}")
    outputs = {str(index): use for index, (_, use, _) in enumerate(wanted)}
    sources: interpreter.Sources = {"input": inputs, "weight": {}, "gradient": {}}
    work = partial(interpreter.run, program._replace(outputs=outputs), sources, positions)
    tensors = TorchRules(None).reproduce(run.environment_at(store, version), work)
    for (name, _, digest), tensor in zip(wanted, tensors.values(), strict=True):
        if digest and portable_digest(tensor) != digest:
            raise ReplayError(f"the tape of {where} computes its input {name!r}, and gives other bits on this machine")
        yield name, tensor


def _other_inputs(program: Program, own_keys: Mapping[str, Any]) -> list[Use]:
    """The first use of each of the step's own inputs that is not in the named batch."""
    seen, found = {key for _, use, _ in program.batch for key in program.slots[use.slot].contents}, []
    named = _calls_that_compute(program, {use.slot for _, use, _ in program.batch})[1]
    for use in (use for call in program.calls for use in call.reads() if use.slot not in named):
        slot = program.slots[use.slot]
        if slot.kind == "input" and use.view.shape and (keys := (slot.contents.keys() & own_keys) - seen):
            seen |= keys
            found += [use] * (use.slot not in program.written)
    return found


def _calls_that_compute(program: Program, slots: set[int]) -> tuple[list[int], set[int]]:
    """The positions of the calls that these slots need, and all the slots that those read."""
    positions, slots = set[int](), set(slots)
    for position, call in reversed(list(enumerate(program.calls))):
        if position in positions or any(use.slot in slots for use in call.writes()):
            positions.add(position)
            slots.update(use.slot for use in call.reads())
            if call.random and isinstance(call.random[1], int):
                positions.add(call.random[1])
    return sorted(positions), slots


class _KeepingRules(TorchRules):
    """Keeps the last tapes that a replay has run, each with the tensors that it started from."""

    def __init__(self, optimizer: OptimizerLike, version: Version) -> None:
        super().__init__(optimizer)
        self.tapes: deque[LoadedTape] = deque(maxlen=len(_taped_calls(version)))
        self._has_several_updates = call_count(version.attachments) > 1

    def run_tape(self, environment: Mapping[str, Any], tape: StoredTape, weights: Any, earlier: Any) -> dict[str, Any]:
        sources = {"weight": weights, "gradient": earlier}
        kept = duplicate(sources, "torch") if self._has_several_updates else sources  # an update overwrites them
        self.tapes.append(LoadedTape(parsed(tape), kept | {"input": tape.inputs}, partial(self.reproduce, environment)))
        return super().run_tape(environment, tape, weights, earlier)


@torch.inference_mode(False)
def compare_operators(a: RunStep, b: RunStep, inputs_are_equal: bool) -> OperatorDifference | None:
    """Replay two runs up to a taped step that starts from equal weights."""
    pairs = zip(_load_tapes(*a), _load_tapes(*b), strict=False)
    return next(filter(None, (first_difference(*pair, inputs_are_equal) for pair in pairs)), None)


def _load_tapes(store: Store, node: Node, where: str) -> deque[LoadedTape]:
    trusted_resolver(context_of(store), where)
    rules = _KeepingRules(optimizer_of(store), Version(node))
    TapeResolver(store, lambda: rules)(node, (), "torch", False, where)
    return rules.tapes
