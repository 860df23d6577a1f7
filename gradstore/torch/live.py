"""Read a live model and its optimizers as a training state."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradstore.errors import GradStoreError, InvalidInputError
from gradstore.recording.run import State
from gradstore.runtime.lazy import lazy
from gradstore.torch import compat, shards
from gradstore.torch.compat import without_wrapper_prefixes
from gradstore.torch.device import placement
from gradstore.torch.objects import TorchObjects, is_plain
from gradstore.torch.optimizers import LiveOptimizer, weights_of
from gradstore.torch.watching import Structure
from gradstore.values.tree import flatten

OPTIMIZER_ONLY = "optimizer:"
"""The prefix of the name of a parameter that an optimizer has and the model does not."""

GradientSource = str | Callable[[torch.Tensor], Any] | Callable[[], Mapping[str, Any]] | None


def inner_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.module if is_parallel else compat.uncompiled(model)
    return model if inner is model else inner_model(inner)


class LiveModel:
    """A model's and its optimizers' tensors by name, as of now. Make a new one unless it `is_current`.

    `state` and `gradients` return what can be stored: this rank's shard of a DTensor, and the description of any other
    tensor subclass that has its own operators.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any] = (), sharded: dict[str, torch.Tensor] | None = None
    ) -> None:
        self.model = inner_model(model)
        if sharded is None:
            shards.reshard(self.model)
            named = self.model.named_parameters()
            sharded = {without_wrapper_prefixes(name): each for name, each in named if shards.is_dtensor(each)}
        self.sharded = sharded
        """The DTensor weights. They are found only once, since FSDP swaps them out from forward to backward pass."""
        self.weights: dict[str, torch.Tensor] = {
            without_wrapper_prefixes(name): each for name, each in self.model.named_parameters()
        }
        self.names = {id(each): name for name, each in (*self.weights.items(), *sharded.items())}
        self.weights |= sharded
        for number, group in enumerate(group for optimizer in optimizers for group in optimizer.param_groups):
            for index, weight in enumerate(group["params"]):
                if id(weight) not in self.names:
                    name = self.names[id(weight)] = f"{OPTIMIZER_ONLY}{number}.{index}"
                    self.weights[name] = weight
        self.optimizers = [LiveOptimizer(each, number, self.weights) for number, each in enumerate(optimizers)]
        # FSDP's state-dict hook frees the unsharded weights, which would cost another all-gather.
        items = (
            compat.state_dict_without_hooks(self.model) if sharded else self.model.state_dict(keep_vars=True).items()
        )
        self._state_dict = {without_wrapper_prefixes(name): each for name, each in items}
        self.buffers = {name: each for name, each in self._state_dict.items() if id(each) not in self.names}
        self.left_out: dict[str, list[str]] = {}
        """For each name, the types of the values in it that could not be described."""
        self._structure: Structure | None = None

    def watch_structure(self) -> None:
        """Let `is_current` be true, if all of the model's state is ordinary tensors that it has registered."""
        tensors = [*self.weights.values(), *self.buffers.values()]
        registries = compat.registries_of(self.model.modules())
        has_dicts = all(isinstance(each, dict) for each in registries)  # a scripted module has wrappers instead
        if has_dicts and all(is_plain(each) and each.layout == torch.strided for each in tensors):
            structure = Structure(self.model, tensors, [each.optimizer for each in self.optimizers])
            self._structure = structure if structure.has_registered(self._state_dict.values()) else None

    @property
    def has_only_plain_tensors(self) -> bool:
        """False also if that is not known."""
        return bool(self._structure)

    def is_current(self, optimizers: Sequence[Any]) -> bool:
        """Whether nothing but the tensors' values has changed. This is much quicker than reading the model again."""
        return bool(self._structure and self._structure.is_unchanged(optimizers))

    def devices(self) -> dict[str, torch.device]:
        return {name: shards.local(each).device for name, each in self.weights.items()}

    @lazy
    def trained_devices(self) -> set[torch.device]:
        """The devices of the optimizers' parameters."""
        return {shards.local(weight).device for each in self.optimizers for weight in weights_of(each.optimizer)}

    @lazy
    def layouts(self) -> dict[str, placement.Layout]:
        """Those of the weights that are not contiguous on the CPU."""
        found = {
            name: placement.layout_of(shards.local(each)) for name, each in self.weights.items() if not is_lazy(each)
        }
        return {name: each for name, each in found.items() if each != placement.PLAIN}

    @lazy
    def trainable(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self.weights.items() if each.requires_grad}

    def optimizer_state(self, gradient_attribute: str | None = None) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for each in self.optimizers:
            entries |= each.entries(with_groups=len(self.optimizers) > 1, ignored=gradient_attribute)
            if each.left_out:
                self.left_out[f"the state of {type(each.optimizer).__name__}"] = each.left_out
        return entries

    def model_state(self) -> State:
        """The parameters of a lazy module are left out until its first forward pass."""
        if self.has_only_plain_tensors:
            return {"weights": dict(self.weights), "buffers": dict(self.buffers)}
        return {"weights": self._storable(self.weights), "buffers": self._storable(self.buffers)}

    def _storable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: each if is_plain(each) else self._described(name, each)
            for name, each in values.items()
            if not is_lazy(each)
        }

    def _described(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            try:  # a value that can be stored as it is must keep the digest that it has in format 1
                flatten(value)
                return value
            except GradStoreError:
                pass
        objects = TorchObjects(self.model)
        description = objects.describe(value)
        if objects.left_out:
            is_meta = getattr(value, "is_meta", False)
            self.left_out[repr(name)] = ["tensor on the meta device"] if is_meta else objects.left_out
        return description

    def gradients(self, numbers: Sequence[int], source: GradientSource = None) -> dict[str, Any]:
        """The gradients of the parameters of some optimizers."""
        if len(numbers) == 1:
            trained = self.optimizers[numbers[0]].own_weights
        else:
            trained = {
                n: each
                for n, each in self.weights.items()
                if any(n in self.optimizers[at].own_weights for at in numbers)
            }
        found = raw_gradients(trained, source)
        if self.sharded:
            found = {n: shards.local_like(each, self.weights[n], f"the gradient of {n!r}") for n, each in found.items()}
        return self._storable(found)

    @lazy
    def aliases(self) -> dict[str, str]:
        """Maps each second name of a tied weight, and each buffer that the optimizer trains, to its recorded name."""
        pairs = ((alias, self.names.get(id(each))) for alias, each in self._state_dict.items())
        return {alias: name for alias, name in pairs if name and name != alias}


def raw_gradients(weights: Mapping[str, torch.Tensor], source: GradientSource) -> dict[str, Any]:
    """The gradients of those weights that have one. `source` is the option `gradients`."""
    function: Any = source
    if not callable(function):
        found = {name: getattr(each, function or "grad", None) for name, each in weights.items()}
    elif inspect.signature(function).parameters:
        found = {name: function(each) for name, each in weights.items() if each.requires_grad}
    else:
        by_name = {without_wrapper_prefixes(name): each for name, each in function().items()}
        found = {name: by_name.get(name) for name in weights}
    return {name: each for name, each in found.items() if each is not None}
