"""Describe what a replay must know of a PyTorch run beyond its tensors: the optimizer, devices and switches."""

from typing import Any

import torch
from torch.optim import Optimizer

from gradstore.torch import shards
from gradstore.torch.device import placement, switches
from gradstore.torch.live import Live, plain_defaults
from gradstore.torch.rules import class_name


class EnvironmentReader:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._default_objects: list[Any] = []
        self._defaults: dict[str, Any] = {}

    def read(self, live: Live) -> dict[str, Any]:
        layouts = {name: placement.layout_of(shards.local(weight)) for name, weight in live.weights.items()}
        environment = {
            "optimizer": class_name(self._optimizer),
            "defaults": self._read_defaults(),
            "threads": torch.get_num_threads(),
            "layouts": {name: layout for name, layout in layouts.items() if layout != placement.PLAIN},
            "aliases": live.aliases(),
        }
        if any(device != "cpu" for device, _ in layouts.values()):
            environment["placements"] = placement.GroupPlacement.of_groups(self._optimizer)
            environment["switches"] = switches.read()
        return environment | ({"shards": True} if live.sharded else {})

    def _read_defaults(self) -> dict[str, Any]:
        """Read again only when a default has been replaced, since reading a rate that lies on a GPU waits for it."""
        objects = list(self._optimizer.defaults.values())
        if list(map(id, objects)) != list(map(id, self._default_objects)):
            self._default_objects, self._defaults = objects, plain_defaults(self._optimizer)
        return self._defaults
