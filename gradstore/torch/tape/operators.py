"""What the tracer and the interpreter need to know about an operator and its arguments."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gradstore.errors import FormatVersionError
from gradstore.torch import compat
from gradstore.torch.tape.allowed import base_name, is_allowed

_RESIZES = ("resize_", "resize_as_")


class Operator:
    """One overload of an operator, such as `aten.add.Tensor`."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, str(function)
        namespace, _, rest = self.name.partition(".")
        name = rest.partition(".")[0]
        base, tags = base_name(name), getattr(function, "tags", ())
        self.is_allowed = namespace == "aten" and is_allowed(name)
        is_view_in_place = torch.Tag.inplace_view in tags and name not in _RESIZES
        self.is_view = getattr(function, "is_view", False) or is_view_in_place or name in compat.UNDECLARED_VIEWS
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.trusts_shapes = "backward" in name or name.startswith(compat.INTERNAL_KERNELS)
        """Whether it is one of PyTorch's internal kernels, which often leave checking their shapes to the caller."""
        self.reads_only_shape = base.startswith("new_") or base.endswith("like")
        self.is_uninitialized = "empty" in base
        self.reads_backend_flags = any(each in base for each in ("mm", "conv", "rnn", "attention", "sum"))
        self.is_zeroing = base == "zero"
        self.is_unordered = base in ("index_copy", *compat.INDEX_PUTS)
        """Whether the CPU's threads write to a repeated index in no fixed order, unless determinism is on."""
        self.has_other_backward = base == "prod" or self.name in ("aten.masked_fill.Tensor", "aten.masked_fill_.Tensor")
        """Whether autograd uses another formula while a dispatch mode is on, and so rounds differently."""
        self.has_other_forward = base.endswith(("linalg_svd", "linalg_eig", "linalg_eigh"))
        """Whether it is what PyTorch then calls for singular values or eigenvalues alone, with other rounding."""
        arguments, self.returns_new_tensors = compat.operator_schema(function)
        self._positions = {argument: position for position, argument in enumerate(arguments)}
        # A collective's schema does not say that it writes.
        self._written = [
            each for each, is_written in arguments.items() if is_written or compat.COLLECTIVES in namespace
        ]
        self.enum_arguments = compat.enum_arguments(function)
        self.takes_device = "device" in arguments
        self.writes = bool(self._written)
        self.has_running_statistics = arguments.get("running_mean") is False

    def argument(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        position = self._positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name)

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The arguments that the operator writes to."""
        return [self.argument(name, args, kwargs) for name in self._written]

    def without_running_statistics(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The arguments with None for batch norm's running statistics, and those of them that it updates.

        In training they do not affect any result, and the schema does not say that they are written.
        """
        if not any(self.argument(n, args, kwargs) for n in ("training", "train")):
            return args, []
        at = self._positions["running_mean"]
        return (*args[:at], None, None, *args[at + 2 :]), [] if "backward" in self.name else list(args[at : at + 2])

    def run_in_order(self, *args: Any, **kwargs: Any) -> Any:
        with _deterministic():
            return self.function(*args, **kwargs)


operator_of: Callable[[Any], Operator] = cache(Operator)


def allowed_operator(name: str) -> Operator:
    """The operator that a tape names. A name outside the allow-list is never looked up."""
    namespace, base, overload = name.split(".")
    if namespace != "aten" or not is_allowed(base):
        raise FormatVersionError(f"a tape may not run the operator {name!r:.80}; a newer gradstore may allow it")
    packet = getattr(torch.ops.aten, base, None)
    if packet is None or overload not in packet.overloads():
        raise FormatVersionError(f"a tape needs the operator {name!r:.80}, which PyTorch {torch.__version__} lacks")
    return operator_of(getattr(packet, overload))


def tensors_among(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, including those in lists."""
    found = []
    for value in values:
        if issubclass(type(value), torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            found += tensors_among(value)
    return found


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.default_generator


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    try:
        torch.set_deterministic_debug_mode(before or 1)
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
