"""Describe, rebuild and copy PyTorch's objects: tensor subclasses, dtypes, devices, generators and optimizers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradstore.errors import InvalidInputError
from gradstore.recording.objects import Objects, kind_of, own_packages, qualified_name, tagged
from gradstore.torch import compat, shards


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise InvalidInputError(f"this PyTorch has no dtype {name}")
    return dtype


def is_optimizer(value: object) -> bool:
    """True also for an object that only looks like an Optimizer: it has `step()` and `param_groups`."""
    if issubclass(kind := type(value), Optimizer):
        return True
    return callable(getattr(kind, "step", None)) and isinstance(getattr(value, "param_groups", None), list | tuple)


def is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether `value` is an ordinary tensor with data. This is the quick test for the common case."""
    return type(value) in (nn.Parameter, torch.Tensor) and not (value.is_meta or value.is_nested)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class implements its operators, as a quantized or other wrapper subclass does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(each)


def tensor_bytes(tree: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(tree))


def dtype_and_shape(described: Any) -> tuple[torch.dtype, tuple[int, ...]] | None:
    """Of a tensor, or of the description of a tensor subclass. None for any other value."""
    if kind_of(described) == "tensor":
        return dtype_named(described["dtype"]), tuple(described["shape"])
    return (described.dtype, tuple(described.shape)) if isinstance(described, torch.Tensor) else None


class TorchObjects(Objects):
    """A tensor subclass is described by its attributes, which hold its data. A DTensor is described by its shard."""

    keeps_numpy = False
    device: torch.device | None = None
    """Where a rebuilt tensor of several elements goes, if it does not replace a tensor."""

    def describe(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        return value if is_plain(value) and id(value) not in self._names else super().describe(value, parents)

    def describe_object(self, value: Any, parents: tuple[int, ...]) -> Any:
        if shards.is_dtensor(value):
            return self.describe(shards.local(value), parents)
        if isinstance(value, torch.Tensor) and has_own_dispatch(value) and not (value.is_meta or value.is_nested):
            self.packages |= own_packages(type(value))
            count, attributes = len(self.left_out), self.describe(self.attributes_of(value), parents)
            del self.left_out[count:]  # such as cached functions, which the live tensor keeps
            layout = {"dtype": str(value.dtype), "shape": tuple(value.shape), "strides": value.stride()}
            data = compat.own_data(value)
            return tagged("tensor", name=qualified_name(type(value)), **layout, attributes=attributes, data=data)
        if isinstance(value, torch.dtype | torch.device):
            return tagged("dtype" if isinstance(value, torch.dtype) else "device", name=str(value))
        if isinstance(value, torch.Size):
            return tagged("size", items=list(value))
        return super().describe_object(value, parents)

    def rebuild_array(self, array: Any, template: Any) -> Any:
        if not isinstance(array, torch.Tensor):
            return array
        if shards.is_dtensor(template):
            return shards.distribute_like(array, template)
        if isinstance(template, torch.Tensor):
            return array if template.is_meta else array.to(template.device)
        return super().rebuild_array(array.to(self.device) if self.device and array.numel() > 1 else array, template)

    def rebuild_tagged(self, kind: str, fields: Mapping[str, Any], template: Any) -> Any:
        match kind:
            case "tensor":
                return self._rebuild_subclass(fields, template)
            case "dtype":
                return dtype_named(fields["name"])
            case "device":
                return template if isinstance(template, torch.device) else torch.device(fields["name"])
            case "size":
                return torch.Size(fields["items"])
            case "generator" if not self.generator_accessors(template) and isinstance(fields["state"], torch.Tensor):
                is_cpu = len(fields["state"]) == len(torch.get_rng_state())  # a GPU's generator has a shorter state
                template = torch.Generator("cpu" if is_cpu else self.device or fields["state"].device)
        return super().rebuild_tagged(kind, fields, template)

    def _rebuild_subclass(self, fields: Mapping[str, Any], template: Any) -> torch.Tensor:
        """A template of the same class, dtype and shape is changed in place, so that a parameter keeps its identity."""
        tensor, layout = shards.local(template), dtype_and_shape(fields)
        subclass = self.find_class(fields["name"], torch.Tensor, tensor)
        self.packages |= own_packages(subclass)
        if type(tensor) is not subclass or dtype_and_shape(tensor) != layout or tensor.is_meta:
            device = self.device or next((each.device for each in tensors_in(dict(fields))), torch.device("cpu"))
            dtype, strides = dtype_named(fields["dtype"]), fields["strides"]
            template = tensor = compat.blank_subclass(subclass, dtype, fields["shape"], strides, device, fields["data"])
        elif (data := compat.own_data(tensor)) is not None:
            data.copy_(fields["data"])
        self.load_attributes(tensor, fields["attributes"])
        return template  # type: ignore[no-any-return]

    def copy_object(self, value: Any, copies: dict[int, Any]) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, nn.Module):
            return self.copy_attributes(value, copies)
        if not isinstance(value, torch.Tensor):
            return super().copy_object(value, copies)
        if torch.nn.parameter.is_lazy(value):
            return value
        if isinstance(value, nn.Parameter) or has_own_dispatch(value):  # a stand-in, since a replay has its own weights
            return torch.empty(value.shape, dtype=value.dtype, device="meta") if value.requires_grad else _frozen(value)
        return value.detach().clone()

    def is_helper(self, value: object) -> bool:
        return is_optimizer(value) or super().is_helper(value)

    def is_part(self, helper: object) -> bool:
        return isinstance(helper, LRScheduler)

    def is_helper_class(self, kind: type) -> bool:
        is_other = super().is_helper_class(kind) and not issubclass(kind, nn.Module | torch.Tensor)
        return is_other or issubclass(kind, Optimizer)

    def blank(self, kind: type) -> Any:
        return compat.blank_optimizer(kind) if issubclass(kind, Optimizer) else super().blank(kind)

    def attributes_of(self, value: object) -> dict[str, Any]:
        attributes = super().attributes_of(value)
        if isinstance(value, torch.Tensor) or callable(getattr(type(value), "step", None)):
            return {name: each for name, each in attributes.items() if not compat.is_bookkeeping(name, each)}
        return attributes

    def generator_accessors(self, value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
        if isinstance(value, torch.Generator):
            return value.get_state, value.set_state
        return super().generator_accessors(value)


def _frozen(tensor: torch.Tensor) -> torch.Tensor:
    """A frozen parameter is shared. Any other subclass is state, which a rebuild would change in place."""
    return tensor if isinstance(tensor, nn.Parameter) else torch.empty(0, device="meta")
