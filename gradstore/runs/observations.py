"""The `observations` attachment: what went into and came out of the model's modules, in the order of execution."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import zstandard

from gradstore.errors import natural, parsing, typed
from gradstore.history.node import Node
from gradstore.ipld import dagcbor
from gradstore.runs.attachments import OBSERVATIONS, call_count, is_recorded, numbered
from gradstore.values import scalars

DIGEST_BYTES = 8
MAX_LABEL_BYTES = 1 << 27

Phase = Literal["forward", "loss", "backward"]
Kind = Literal[
    "input",
    "option",
    "target",
    "draw",
    "late draw",
    "loss",
    "old gradient",
    "argument",
    "output",
    "output gradient",
    "input gradient",
    "weight gradient",
]
INPUT_KINDS = ("input", "option", "target")
MODULE_KINDS = ("argument", "output", "output gradient", "input gradient", "weight gradient")
"""The kinds that only `modules=True` records."""

_RECORD = np.dtype(
    [
        ("digest", f"V{DIGEST_BYTES}"),
        ("hash", "u1"),
        ("norm", "<f4"),
        ("mean", "<f4"),
        ("max_abs", "<f4"),
        ("has_nan", "?"),
        ("nonfinite", "<u4"),
    ]
)


class Observation(NamedTuple):
    """One value that a step's forward or backward pass has handled. docs/debugging.md explains each kind."""

    kind: Kind
    module: str | None
    """The module that received or returned the value, by its name in `named_modules()`."""
    name: str
    """Which argument, result, weight or generator it is, such as "0" or "input_ids"."""
    producer: str | None
    """The module whose own code computed the value. None for code outside the model, such as the loss."""
    spec: str
    """A tensor's dtype and shape."""
    digest: bytes
    hash: int = 0
    """Digests are comparable only if this is equal: 0 for BLAKE3, and 1 for XXH3."""
    norm: float = 0.0
    mean: float = 0.0
    max_abs: float = 0.0
    has_nan: bool = False
    """Whether a non-finite value is a NaN. Not measured on a GPU, where this is always False."""
    nonfinite: int = 0

    @property
    def label(self) -> tuple[Kind, str | None, str, str | None]:
        """What this row has in common with its counterparts in other steps and runs."""
        return self.kind, self.module, self.name, self.producer

    @property
    def phase(self) -> Phase:
        if self.kind in ("loss", "target") or (self.kind == "output gradient" and self.producer is None):
            return "loss"
        return "backward" if self.kind.endswith("gradient") else "forward"

    def equals(self, other: "Observation") -> bool:
        """A host and a GPU use different hashes for the values inside a model. Then the statistics decide."""
        if self.hash == other.hash:
            return self.digest == other.digest
        return (self.spec, self.norm, self.max_abs) == (other.spec, other.norm, other.max_abs)


@dataclass
class StepObservations:
    """What was observed since the update before."""

    rows: list[Observation] = field(default_factory=list)
    has_modules: bool = False
    switches: dict[str, Any] = field(default_factory=dict)
    """What held in the forward pass and is not in the step's environment, such as autocast."""
    side_modules: list[str] = field(default_factory=list)
    """The modules that the loop called, and that no backward pass of this update went through."""
    compiled: list[str] = field(default_factory=list)
    """The modules that ran compiled code, so that the modules inside them were not seen."""
    detaching: list[str] = field(default_factory=list)
    """The modules whose results had no graph although gradients were enabled, in the order in which they returned."""
    without_input_graph: list[str] = field(default_factory=list)
    """The inner modules that were called with no argument that requires a gradient."""
    has_calls_without_gradients: bool = False
    """Whether the loop made further calls of a trained module, such as an evaluation, which `rows` leaves out."""
    incomplete_reason: str = ""
    """Why some of the step's inputs may be missing from `rows`."""
    environment_step: int = 0
    """The step that holds the current `environment` attachment."""

    def pack(self) -> dict[str, bytes]:
        labels = vars(self) | {"rows": [[*row.label, row.spec] for row in self.rows]}
        labels["switches"] = {name: scalars.encode(value) for name, value in self.switches.items()}
        with np.errstate(over="ignore"):
            records = np.array([(*row[5:-1], min(row.nonfinite, (1 << 32) - 1)) for row in self.rows], _RECORD)
        return {"labels": zstandard.compress(dagcbor.encode(labels)), "records": records.tobytes()}


def read_observations(node: Node) -> StepObservations | None:
    """Those of all updates of a recorded step, joined. None if it has none."""
    names = [numbered(OBSERVATIONS, call) for call in range(call_count(node.attachments))]
    contents = [node.attachments[name] for name in names if name in node.attachments]
    if not contents or not is_recorded(node):
        return None
    with parsing("the observations of step", node.step):
        joined, *later = (_unpack(*each.scalars) for each in contents)
    for each in later:
        joined.rows += each.rows
        joined.side_modules += each.side_modules
        joined.compiled += each.compiled
        joined.detaching += each.detaching
        joined.without_input_graph += each.without_input_graph
        joined.switches = each.switches | joined.switches
        joined.has_calls_without_gradients |= each.has_calls_without_gradients
        joined.incomplete_reason = joined.incomplete_reason or each.incomplete_reason
    return joined


def _unpack(labels: Any, records: Any) -> StepObservations:
    try:
        if not 0 <= zstandard.frame_content_size(labels) <= MAX_LABEL_BYTES:
            raise ValueError("its labels are too large")
        fields: Mapping[str, Any] = dagcbor.decode(zstandard.decompress(labels))
    except zstandard.ZstdError as error:
        raise ValueError(error) from error
    pairs = zip(fields["rows"], np.frombuffer(records, _RECORD).tolist(), strict=True)
    # A later release may add kinds of rows.
    rows = [Observation(*_label(*label), *record) for label, record in pairs if label[0] in get_args(Kind)]
    return StepObservations(
        rows,
        typed(fields["has_modules"], bool),
        {name: scalars.decode(value) for name, value in fields["switches"].items()},
        _texts(fields["side_modules"]),
        _texts(fields["compiled"]),
        _texts(fields["detaching"]),
        _texts(fields["without_input_graph"]),
        typed(fields["has_calls_without_gradients"], bool),
        typed(fields["incomplete_reason"], str),
        natural(fields["environment_step"]),
    )


def _texts(items: Any) -> list[str]:
    return [typed(each, str) for each in items]


def _label(kind: Kind, module: Any, name: Any, producer: Any, spec: Any) -> tuple[Kind, Any, str, Any, str]:
    module, producer = (None if each is None else typed(each, str) for each in (module, producer))
    return kind, module, typed(name, str), producer, typed(spec, str)
