"""What training needs to go on, beyond its state: random generators and objects with a `state_dict`."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.values.tree import shaped_like

Extra = Mapping[str, Any] | Sequence[Any] | None


def named_extras(extra: Extra) -> dict[str, Any]:
    """The objects by name; those of a list are named by their places."""
    if extra is not None and not isinstance(extra, Mapping | list | tuple):
        raise InvalidInputError(f"extra must be a dict or a list of objects, not a {type(extra).__name__}")
    items = extra.items() if isinstance(extra, Mapping) else enumerate(extra or ())
    named = {str(name): _with_state_dict(each) for name, each in items}
    for name, each in named.items():
        if not hasattr(each, "state_dict") or not hasattr(each, "load_state_dict"):
            raise InvalidInputError(
                f"the extra {name!r}, a {type(each).__name__}, needs state_dict and load_state_dict"
            )
    return named


def _with_state_dict(extra: Any) -> Any:
    """A `torch.Generator` has other names for the two methods."""
    if hasattr(extra, "state_dict") or not (hasattr(extra, "get_state") and hasattr(extra, "set_state")):
        return extra
    return SimpleNamespace(state_dict=extra.get_state, load_state_dict=extra.set_state)


def follows_update(extra: object) -> bool:
    """Schedulers, scalers and averages move after an update; loaders and generators move before the next."""
    return any(callable(getattr(extra, method, None)) for method in ("step", "update", "update_parameters"))


def load_extras(extras: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, extra in extras.items():
        state = states[name]
        with suppress(InvalidInputError):  # its lists have grown, so it keeps the base types
            state = shaped_like(state, extra.state_dict())
        extra.load_state_dict(state)


def random_state() -> dict[str, Any]:
    """Of Python's and NumPy's global generators."""
    version, words, gauss = random.getstate()
    return {"python": (version, np.array(words, np.uint32), gauss), "numpy": np.random.get_state(legacy=False)}


def set_random_state(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
