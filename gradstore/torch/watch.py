"""Notice that an optimizer's state was changed between two steps, without reading its values."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch


class StateWatch:
    """Sees a state that is loaded, cleared or changed in place. A tensor that is replaced may only have been moved."""

    def __init__(self, moments: Mapping[str, Any]) -> None:
        self._states = moments
        self._versions = [
            (weakref.ref(each), each._version)
            for state in moments.values()
            if isinstance(state, dict)
            for each in state.values()
            if isinstance(each, torch.Tensor) and not each.is_inference()
        ]

    def has_grown(self, moments: Mapping[str, Any]) -> bool:
        """Whether a weight that had no state has one."""
        return not moments.keys() <= self._states.keys()

    def has_changed(self, moments: Mapping[str, Any]) -> bool:
        return any(moments.get(name) is not state for name, state in self._states.items()) or any(
            (tensor := reference()) is not None and tensor._version != version for reference, version in self._versions
        )
