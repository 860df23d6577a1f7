"""Save and load the random generators and the *extras*: the user's objects with a `state_dict`, such as schedulers."""

import random
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradstore.errors import InvalidInputError
from gradstore.recording.objects import Objects

Extra = Mapping[str, Any] | Sequence[Any] | None


def named_extras(extra: Extra) -> dict[str, Any]:
    """The objects that were given as `extra=`, by name. The items of a list are named by their index."""
    if extra is not None and not isinstance(extra, Mapping | list | tuple):
        raise InvalidInputError(f"extra must be a dict or a list of objects, not a {type(extra).__name__}")
    items = extra.items() if isinstance(extra, Mapping) else enumerate(extra or ())
    return {str(name): _with_state_dict(str(name), each) for name, each in items}


def _with_state_dict(name: str, extra: Any) -> Any:
    if hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict"):
        return extra
    if hasattr(extra, "get_state") and hasattr(extra, "set_state"):  # a torch.Generator
        return SimpleNamespace(state_dict=extra.get_state, load_state_dict=extra.set_state)
    raise InvalidInputError(f"the extra {name!r}, a {type(extra).__name__}, needs state_dict and load_state_dict")


def load_extras(extras: Mapping[str, Any], states: Mapping[str, Any], objects: type[Objects]) -> None:
    for name, extra in extras.items():
        extra.load_state_dict(objects(extra).rebuild(states[name], extra.state_dict()))


def random_state() -> dict[str, Any]:
    """The state of Python's and NumPy's global random generators."""
    version, words, gauss = random.getstate()
    return {"python": (version, np.array(words, np.uint32), gauss), "numpy": np.random.get_state(legacy=False)}


def set_random_state(state: Mapping[str, Any]) -> None:
    """Set those of the two generators that `state` has."""
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in state:
        np.random.set_state(state["numpy"])
