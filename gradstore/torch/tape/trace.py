"""The graph of operator calls that the tracer builds. A call refers only to earlier ones, so unused calls are freed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from gradstore.runs.observations import Phase
from gradstore.torch.tape.operators import Operator
from gradstore.torch.tape.views import View


@dataclass(eq=False)
class Input:
    """A copy of the values of a tensor that came from outside, such as the batch."""

    digest: bytes
    view: View
    captured: Any
    nbytes: int


@dataclass(eq=False, slots=True)
class Slot:
    """One storage, as the tape knows it."""

    kind: Literal["computed", "input", "weight", "gradient"]
    """A "gradient" is one that the tape of an earlier update of the same step has computed."""
    device: torch.device
    nbytes: int
    alignment: int = 0
    input: Input | None = None
    """For an "input". It is None if only the tensor's shape was read."""
    held: tuple[Any, View] | None = None
    """For a "weight" or "gradient": its storage, or a copy once the loop has overwritten that; and a flat view."""
    origin: int = 0
    """For those two kinds, the id of the live storage."""
    digest: bytes | None = None
    """For a held storage that NumPy can write to, the digest of its values when it was first seen."""
    is_read: bool = False


class Use(NamedTuple):
    slot: Slot
    view: View


class Call(NamedTuple):
    number: int
    operator: Operator
    is_grad_enabled: bool
    """Some kernels, such as oneDNN's LSTM, return more when it is."""
    args: list[Any]
    """With a `Use` in place of each tensor."""
    kwargs: dict[str, Any]
    results: list[Use | None]
    """For each returned tensor, None unless it has a new storage."""
    needs: list["Call"]
    """The last call that wrote to each argument."""
    inputs: list[Input]
    random: tuple[torch.device, torch.Tensor, torch.Tensor] | None
    """The generator's device, and its state before and after the call, if the call drew from it."""
    place: tuple[torch.nn.Module | None, Phase | None]


class BatchTensor(NamedTuple):
    """An input of the model, or a target of the loss."""

    name: str
    use: Use
    writer: Call | None
    digest: str


class Trace(NamedTuple):
    calls: list[Call]
    outputs: dict[str, Use]
    batch: list[BatchTensor]
    module_names: Mapping[Any, str]


def calls_leading_to(last: Iterable[Call | None]) -> list[Call]:
    """These calls and all that they need, in the order in which they ran."""
    found: dict[int, Call] = {}
    pending = [call for call in last if call]
    while pending:
        if (call := pending.pop()).number not in found:
            found[call.number] = call
            pending += call.needs
    return [found[number] for number in sorted(found)]
