"""Choose the weights on which the self-check replays a PyTorch update, and keep that replay from the live objects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

from gradstore.recording.entry_digests import digest_entries
from gradstore.recording.loop import Part, UpdateInputs
from gradstore.recording.run import State
from gradstore.runs.attachments import entry_name
from gradstore.torch import compat
from gradstore.torch.device.measuring import measure
from gradstore.torch.objects import tensor_bytes
from gradstore.torch.optimizers import ATTRIBUTES_ENTRY, SETTINGS_ENTRY, parameter_names, weights_of

MAX_IDLE_WEIGHTS = 500
"""With more weights than this that have no gradient, replaying them all would take far longer than the step."""


def part_to_check(inputs: UpdateInputs, sample_bytes: int | None, limit: int, turn: int) -> Part | None:
    """The update of some weights: a sample of each group, which differs at each `turn`, or else the first weights."""
    state, gradients, settings = inputs
    number, weights, entries = settings.get("optimizer", 0), state["weights"], state["optimizer"]
    groups = [[name for name in parameter_names(group) if name in weights] for group in settings["groups"]]
    shared = [entry for name in (SETTINGS_ENTRY, ATTRIBUTES_ENTRY) if (entry := entry_name(number, name)) in entries]
    limit -= tensor_bytes([entries[entry] for entry in shared])

    def size(name: str) -> int:
        """Of the weight, its gradient and its state. State that does not exist yet is assumed to be like Adam's."""
        expected_state = [weights[name]] * 2 * (name in gradients)
        return tensor_bytes([weights[name], gradients.get(name), entries.get(entry_name(number, name), expected_state)])

    has_many_idle = sum(name not in gradients for group in groups for name in group) > MAX_IDLE_WEIGHTS
    is_sampled = bool(sample_bytes and gradients) and has_many_idle
    sizes = {name: size(name) for group in groups for name in group if name in gradients or not is_sampled}
    if is_whole := not is_sampled and sum(sizes.values()) <= min(sample_bytes or limit, limit):
        chosen = set(sizes)
    else:
        groups = [[name for name in group if name in gradients] for group in groups]
        chosen = set(_sample(groups, sizes, min(sample_bytes, limit), limit, turn) if sample_bytes else ())
        if not (chosen := chosen or set(_first([name for group in groups for name in group], sizes, limit))):
            return None

    def joined(group: Mapping[str, Any]) -> dict[str, Any]:
        return {**group, "params": "\0".join(name for name in parameter_names(group) if name in chosen)}

    own = {entry_name(number, name) for name in chosen}
    part = {
        "weights": {name: weights[name] for name in sizes if name in chosen},
        "buffers": {},
        "optimizer": {entry: each for entry, each in entries.items() if entry in own or entry in shared},
    }
    settings = settings | {"groups": list(map(joined, settings["groups"]))}
    settings |= {"gradients": joined(settings["gradients"])} if "gradients" in settings else {}
    inputs = UpdateInputs(part, {name: each for name, each in gradients.items() if name in chosen}, settings)
    return Part(inputs, is_whole, own | ({entry_name(number, ATTRIBUTES_ENTRY)} if is_whole else set()))


def _sample(groups: list[list[str]], sizes: Mapping[str, int], budget: int, limit: int, turn: int) -> Iterator[str]:
    """Each group gives up to its share of `budget`, and also one weight that is too large for that."""
    for names in filter(None, groups):
        room, start = budget // len(groups), int(turn * 0.618 % 1 * len(names))  # spreads evenly
        names = names[start:] + names[:start]
        large = [name for name in names if room < sizes[name] <= (limit - budget) // len(groups)]
        yield from large[:1]
        for name in names:
            if sizes[name] <= room:
                room -= sizes[name]
                yield name


def _first(names: list[str], sizes: Mapping[str, int], budget: int) -> list[str]:
    """No weight is skipped, so that an update which draws random numbers draws the same ones for each."""
    return [
        name for name, total in zip(names, accumulate(map(sizes.__getitem__, names)), strict=True) if total <= budget
    ]


def watching_the_rest(part: Part, inputs: UpdateInputs) -> Part:
    """Make `part` also notice that the update changes a weight outside its groups, or another optimizer's state."""
    own, number = set(parameter_names(*inputs.settings["groups"])), inputs.settings.get("optimizer", 0)
    own_entries = {entry_name(number, name) for name in (*inputs.state["weights"], ATTRIBUTES_ENTRY)}

    def others(state: State) -> dict[str, Any]:
        weights = {repr(name): each for name, each in state["weights"].items() if name not in own}
        entries = (name for name in state["optimizer"] if name not in own_entries and SETTINGS_ENTRY not in name)
        return weights | {f"another optimizer's state for {name!r}": state["optimizer"][name] for name in entries}

    before = digest_entries(others(inputs.state), measure)

    def side_effect(state: State) -> str | None:
        changed = digest_entries(others(state), measure, before.uses_blake3).changed(before)
        return f"the update changes {changed[0]}, which is not its own" if changed else None

    return replace(part, side_effect=side_effect)


@contextmanager
def shielded(optimizers: Sequence[Any]) -> Iterator[None]:
    """Hide the global step hooks and the live gradients, in case the replay's optimizer refers to the live one."""
    with ExitStack() as undo:
        undo.enter_context(compat.without_global_step_hooks())
        for optimizer in optimizers:
            undo.callback(vars(optimizer).update, dict(vars(optimizer)))
            for group in optimizer.param_groups:
                undo.callback(group.update, dict(group))
            for weight in weights_of(optimizer):
                if weight.grad is not None:
                    undo.callback(setattr, weight, "grad", weight.grad)
                    weight.grad = None
        yield
