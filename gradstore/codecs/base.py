"""What a codec is, and the kind that codes an array exactly, tile by tile."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from gradstore.errors import CorruptError, NoPayloadError
from gradstore.values.dtypes import Array, DType, Spec

FULL_COST = 8
"""The cost of decoding an array in full. A sparse delta costs less, down to 1."""

MAX_CHAIN_COST = 16 * FULL_COST
"""The most that an array and all its bases may cost together."""

HOP_BYTES = 16384  # fetching one more base takes as long as decoding this much


class Codec:
    """A frozen dataclass whose fields are its options. `str` gives the text that `parse_codec` takes."""

    id: ClassVar[str]
    """Names the byte format, for ever. Decoding needs nothing else, and so none of the options."""

    has_payload: ClassVar[bool] = True
    """False for `fingerprint`, of which nothing can be decoded."""

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in options_of(type(self)))
        shown = (f"{field.name}={value}" for field, value in values if value != field.metadata.get("silent"))
        return f"{self.id}:{','.join(shown)}".removesuffix(":")


def options_of(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    """One is left out of the codec's text while it is None, or the value that its metadata calls "silent"."""
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


class Encoded(NamedTuple):
    """One tile's chunk, and what decoding it costs."""

    data: bytes
    cost: int = FULL_COST


class TileCodec(Codec):
    """Turns tiles into chunks and back. A tile is a contiguous matrix of words; see `tiles`.

    `bases` are the same tile of earlier arrays, nearest first. The defaults describe a codec that stores
    nothing and uses no base. None of these methods is public.
    """

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], slight: bool = False) -> Encoded:
        """`slight` says that the tile is too small a part of its value to be worth any time."""
        raise NoPayloadError(f"the codec {self.id} keeps no payload")

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        """Fill `out`, or raise CorruptError."""
        raise NoPayloadError(f"the codec {self.id} keeps no payload")

    def wants_predictor(self, spec: Spec) -> bool:
        """Whether `share` is worth calling for such an array."""
        return False

    def fit_predictor(
        self, matrix: Array, spec: Spec, bases_of: Callable[[int], Sequence[Array]]
    ) -> "SharedPredictor | None":
        """Something to store once for all tiles of an array. `bases_of` gives a tile's bases."""
        return None

    def read_predictor(self, data: bytes, spec: Spec) -> "SharedPredictor":
        raise CorruptError(f"an array of {spec} has more chunks than tiles")

    def base_count(self, chunk: memoryview, tile_bytes: int) -> int:
        """How many bases `decode` needs for this chunk."""
        return 0

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        """A small sample to keep with the array, from which a later one can judge it as a base."""
        return b""

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        """Whether an array of `size` words is likely to gain from a base, judging by their probes."""
        return False


class SharedPredictor(Protocol):
    """What the tiles of one array share. It decodes any of them, whether or not they use it."""

    def to_bytes(self) -> bytes: ...

    def encode(self, number: int, tile: Array, bases: Sequence[Array]) -> Encoded | None: ...

    def decode(self, number: int, chunk: memoryview, bases: Sequence[Array], out: Array) -> None: ...


def sparse_cost(words: Array, moved: int) -> int:
    """The cost of a delta that changes `moved` of the words."""
    share = 3 * moved / words.size + HOP_BYTES / (HOP_BYTES + words.nbytes) + 1 / 16
    return min(math.ceil(FULL_COST * share), FULL_COST)
