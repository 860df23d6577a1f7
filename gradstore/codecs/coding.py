"""How one value is to be coded, and what came of that."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gradstore.codecs.base import Codec
from gradstore.codecs.lossy import floats
from gradstore.codecs.lossy.message import Feedback, Message
from gradstore.errors import InvalidInputError
from gradstore.values.dtypes import Array, Spec


@dataclass
class Coding:
    codec_for: Callable[[str], Codec]
    feedback: Feedback = None
    residuals: Mapping[str, Array] = field(default_factory=dict)
    done: Callable[["Coding"], None] = lambda coding: None
    """To be called once the value is safe. Until then nothing has changed, so a failure loses no residual."""

    raw_bytes: int = 0
    coded_bytes: int = 0
    new_residuals: dict[str, Array] = field(default_factory=dict)
    _sums: dict[str, floats.Sums] = field(default_factory=dict)

    def residual(self, name: str, spec: Spec) -> Array | None:
        """The flat residual that is carried for a tensor."""
        if (residual := self.residuals.get(name)) is None:
            return None
        if residual.shape != spec.shape:
            raise InvalidInputError(
                f"{name!r} has the shape {spec.shape}, but its residual has {residual.shape}; reset() the Compressor"
            )
        return residual.astype(floats.working_type(spec.dtype), copy=False).reshape(-1)

    def note(self, name: str, spec: Spec, message: Message) -> None:
        self._sums[name] = message.sums
        if message.residual is not None:
            self.new_residuals[name] = message.residual.reshape(spec.shape)

    @property
    def error(self) -> float:
        """The relative L2 error over all tensors that a lossy codec was applied to."""
        ordered = [self._sums[name] for name in sorted(self._sums)]
        unit = max((each.unit for each in ordered), default=1.0)
        errors = (math.sqrt(each.squared_error) * (each.unit / unit) for each in ordered)
        norms = (math.sqrt(each.xx) * (each.unit / unit) for each in ordered)
        return floats.relative(math.hypot(*errors), math.hypot(*norms))
