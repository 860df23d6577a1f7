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
    steps: int = 0
    """How many values the same Compressor has coded."""

    raw_bytes: int = 0
    coded_bytes: int = 0
    new_residuals: dict[str, Array] = field(default_factory=dict)
    _norms: dict[str, tuple[float, float]] = field(default_factory=dict)

    def residual(self, name: str, spec: Spec) -> Array | None:
        """The flat residual that is carried for a tensor."""
        if (residual := self.residuals.get(name)) is None:
            return None
        if residual.shape != spec.shape:
            raise InvalidInputError(
                f"{name!r} has the shape {spec.shape}, but its residual has {residual.shape}; reset() the Compressor"
            )
        return residual.astype(floats.working_type(spec.dtype), copy=False).reshape(-1)

    def note(self, name: str, norm: float, error: float, residual: Array | None = None) -> None:
        """Of a tensor that a lossy codec was applied to: its L2 norm and that of its error."""
        self._norms[name] = norm, error
        if residual is not None:
            self.new_residuals[name] = residual

    def note_message(self, name: str, spec: Spec, message: Message) -> None:
        sums, residual = message.sums, None if message.residual is None else message.residual.reshape(spec.shape)
        self.note(name, math.sqrt(sums.xx) * sums.unit, math.sqrt(sums.squared_error) * sums.unit, residual)

    @property
    def error(self) -> float:
        """The relative L2 error over all those tensors."""
        pairs = [self._norms[name] for name in sorted(self._norms)]
        return floats.relative(math.hypot(*(error for _, error in pairs)), math.hypot(*(norm for norm, _ in pairs)))
