"""Get a step's gradients from the user's own code, for `recompute=` in `restore` and `audit`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gradstore.history.version import Version
from gradstore.recording import run
from gradstore.recording.capture import duplicate
from gradstore.recording.run import State
from gradstore.runs.attachments import SETTINGS, call_count, numbered
from gradstore.store import Store
from gradstore.torch import loading
from gradstore.torch.live import LiveModel, raw_gradients
from gradstore.torch.objects import TorchObjects
from gradstore.torch.optimizers import parameter_names
from gradstore.torch.rules import GRADIENT_ATTRIBUTE, TorchRules

StepFunction = Callable[[nn.Module, int], object]


class Recomputer:
    """Loads a state into the user's model, and calls the user's function for one step."""

    def __init__(
        self, store: Store, model: nn.Module, optimizers: Sequence[Any], function: StepFunction, rules: TorchRules
    ) -> None:
        self._store, self._model, self._optimizers = store, model, optimizers
        self._function, self._rules = function, rules

    def gradients(self, state: State, version: Version) -> dict[str, Any]:
        live = LiveModel(self._model, self._optimizers)
        loading.check_fits(live, state, f"step {version.step}")
        loading.load_model(live, state)
        for weight in live.weights.values():
            weight.grad = None
        with torch.enable_grad():
            found = self._function(self._model, version.step)
        calls = range(call_count(version.attachments))
        trained = {name for call in calls for name in parameter_names(*given_at(self._store, version, call)["groups"])}
        self._rules.devices = {device for name, device in live.devices().items() if name in trained}
        if not isinstance(found, Mapping):
            attribute = run.environment_at(self._store, version).get(GRADIENT_ATTRIBUTE)
            found = raw_gradients(live.weights, None) | raw_gradients(live.weights, attribute)
        objects = TorchObjects()
        return {name: objects.describe(each) for name, each in found.items() if each is not None and name in trained}

    def advance(self, state: State, version: Version) -> dict[str, Any]:
        """Like `gradients`, but `state` also gets the buffers and weights as the function has left them."""
        gradients = self.gradients(state, version)
        for part, tensors in self._copy_of_model().items():
            state[part] |= tensors
        return gradients

    def _copy_of_model(self) -> State:
        return dict(duplicate(LiveModel(self._model, self._optimizers).model_state(), "torch"))

    @contextmanager
    def undoing(self, keeps_generators: bool) -> Iterator[None]:
        """If the `with` block fails, put the model, its gradients and the random generators back."""
        live, state = LiveModel(self._model, self._optimizers), self._copy_of_model()
        gradients, generators = [(each, each.grad) for each in live.weights.values()], self._rules.read_random_state()
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            if has_failed:
                loading.load_model(live, state)
            if has_failed or not keeps_generators:
                self._rules.set_random_state(generators)
            for weight, gradient in gradients:
                weight.grad = gradient


def given_at(store: Store, version: Version, call: int) -> dict[str, Any]:
    """The stored settings of one update of a step."""
    attachment = numbered(SETTINGS, call)
    return dict(store.get(version, attachment=attachment, names="given/*", framework="torch")["given"])
