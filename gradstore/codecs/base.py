"""The base class of all codecs, the validation of their options, and the interface of the exact codecs."""

import dataclasses
import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, get_args

import numpy as np

from gradstore.codecs import tiles
from gradstore.codecs.streams import split_into_blocks
from gradstore.errors import CorruptError, InvalidInputError, NoPayloadError
from gradstore.values.dtypes import Array, DType, Spec

FULL_COST = 8  # the cost of decoding a whole array; a sparse delta costs less, down to 1
MAX_CHAIN_COST = 16 * FULL_COST  # the limit for an array and its whole chain of bases
HOP_BYTES = 16384  # fetching one more base takes as long as decoding this many bytes


class Codec:
    """The base class of all codecs. A codec is a frozen dataclass whose fields are its options.

    An invalid option raises `InvalidInputError`. `str(codec)` is the text form that `parse_codec` accepts, and the
    two are interchangeable: `TopK(ratio=0.01)` means the same as `"topk:ratio=0.01"`.
    """

    id: ClassVar[str]
    """The permanent name of the byte format. Decoding needs only this id, and none of the options."""
    has_payload: ClassVar[bool] = True
    """False only for `fingerprint`, which stores nothing that can be decoded."""

    def __post_init__(self) -> None:
        """Apply the rules in `Annotated` options. They return plain Python types, so equal codecs have equal text."""
        for field, rule in _rules(type(self)):  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, rule.check(f"{self.id}: {field.name}", value))

    def _require_either(self, first: str, second: str) -> None:
        if (getattr(self, first) is None) == (getattr(self, second) is None):
            raise InvalidInputError(f"{self.id} takes either {first}= or {second}=, such as {self.id}:{first}=0.01")

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in options_of(type(self)))
        shown = (f"{field.name}={value}" for field, value in values if value is not None or field.default is not None)
        return f"{self.id}:{','.join(shown)}".removesuffix(":")


def codec_name(codec_id: str) -> str:
    """The name by which users know a codec, which is the same for all of its byte formats."""
    return codec_id.partition("/")[0]


def options_of(kind: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.init] if dataclasses.is_dataclass(kind) else []


@cache
def _rules(kind: type) -> list[tuple[dataclasses.Field[Any], "IntRange | FloatRange | Choice"]]:
    annotations = ((field, each) for field in options_of(kind) for each in get_args(field.type))
    return [(field, rule) for field, rule in annotations if isinstance(rule, IntRange | FloatRange | Choice)]


def refuse(what: str, expected: str, value: object) -> NoReturn:
    """Raise InvalidInputError with a message that stays short however large `value` is."""
    shown = "a number of thousands of digits"
    with suppress(ValueError):  # Python refuses to print such a number
        shown = repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)
    raise InvalidInputError(f"{what} must be {expected}, not {shown}")


class IntRange(NamedTuple):
    least: int
    most: int = 2**63 - 1

    def check(self, what: str, value: object) -> int:
        if not isinstance(value, Integral) or isinstance(value, bool) or not self.least <= int(value) <= self.most:
            refuse(what, f"an integer from {self.least} to {self.most}", value)
        return int(value)


class FloatRange(NamedTuple):
    most: float = math.inf
    allow_zero: bool = False

    def check(self, what: str, value: object) -> float:
        with suppress(OverflowError):
            number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
            if math.isfinite(number) and 0 <= number <= self.most and (number or self.allow_zero):
                return number
        limit = "" if self.most == math.inf else f", and at most {self.most:g}"
        refuse(what, f"a finite number {'from 0 up' if self.allow_zero else 'above 0'}{limit}", value)


class Choice(NamedTuple):
    allowed: tuple[int | str, ...]

    def check(self, what: str, value: object) -> int | str:
        if not isinstance(value, Integral | str) or isinstance(value, bool) or value not in self.allowed:
            refuse(what, f"{', '.join(map(str, self.allowed[:-1]))} or {self.allowed[-1]}", value)
        return self.allowed[self.allowed.index(value)]


class Encoded(NamedTuple):
    """The chunk that encodes one tile, and the cost of decoding it."""

    data: bytes
    cost: int = FULL_COST


class SharedPredictor(Protocol):
    """Data that is stored once for an array and helps to predict its tiles: the factors of `level=max`."""

    def to_bytes(self) -> bytes: ...

    def encode(self, number: int, tile: Array, bases: Sequence[Array]) -> Encoded | None:
        """Encode tile `number` with the predictor, or return None if the predictor does not suit that tile."""

    def decode(self, number: int, chunk: memoryview, bases: Sequence[Array], out: Array) -> None:
        """Decode any tile of the array, whether or not it was encoded with the predictor."""


BasesOf = Callable[[int], Sequence[Array]]  # returns the bases of the tile with the given number


class TileCodec(Codec):
    """An exact codec, which encodes each tile of an array (see `tiles`) as one chunk. Its methods are not public.

    `bases` are the same tile in earlier arrays, nearest first. The defaults store nothing and use no base.
    """

    def for_dtype(self, dtype: DType) -> "TileCodec":
        """The codec that stores arrays of this dtype: this one, or a later byte format of it with the id `NAME/N`."""
        return self

    def encode(self, tile: Array, dtype: DType, bases: Sequence[Array], negligible: bool = False) -> Encoded:
        """`negligible` means that the tile is too small a share of the whole value to be worth compressing."""
        raise NoPayloadError(f"the codec {self.id} keeps no payload")

    def decode(self, chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array) -> None:
        """Fill `out`, or raise CorruptError."""
        raise NoPayloadError(f"the codec {self.id} keeps no payload")

    def wants_predictor(self, spec: Spec) -> bool:
        """Whether `fit_predictor` is worth calling for an array of this dtype and shape."""
        return False

    def fit_predictor(self, matrix: Array, spec: Spec, bases_of: BasesOf) -> SharedPredictor | None:
        return None

    def read_predictor(self, data: bytes, spec: Spec) -> SharedPredictor:
        raise CorruptError(f"an array of {spec} has more chunks than tiles")

    def base_count(self, chunk: memoryview, tile_bytes: int) -> int:
        """How many bases `decode` needs for this chunk."""
        return 0

    def probe(self, matrix: Array, dtype: DType) -> bytes:
        """A small sample that is stored with the array, so that the next put can judge the array as a base."""
        return b""

    def wants_base(self, probe: bytes, base_probe: bytes, dtype: DType, size: int) -> bool:
        """Whether the two probes suggest that an array of `size` words compresses better against the base."""
        return False

    def encode_array(self, words: Array, spec: Spec) -> list[bytes]:
        """Encode flat words in the calling thread: a chunk for each tile, then the predictor's if it saves space."""
        matrix, numbers = words.reshape(tiles.grid(spec).size), range(tiles.grid(spec).count)
        plain = [self.encode(tiles.cut(matrix, spec, tile), spec.dtype, ()).data for tile in numbers]
        if not (predictor := self.wants_predictor(spec) and self.fit_predictor(matrix, spec, lambda tile: ())):
            return plain
        predicted = (predictor.encode(tile, tiles.cut(matrix, spec, tile), ()) for tile in numbers)
        best = [min(own, other.data, key=len) if other else own for own, other in zip(plain, predicted, strict=True)]
        return min(plain, best + split_into_blocks(predictor.to_bytes()), key=lambda chunks: sum(map(len, chunks)))

    def decode_array(self, chunks: Sequence[memoryview], spec: Spec, bases: Sequence[Array] = ()) -> Array:
        """The inverse of `encode_array`. The result, like each of `bases`, is a whole matrix of words."""
        grid = tiles.grid(spec)
        if len(chunks) < grid.count:
            raise CorruptError(f"an array of {spec} has {len(chunks)} chunks for its {grid.count} tiles")
        predictor = self.read_predictor(b"".join(chunks[grid.count :]), spec) if len(chunks) > grid.count else None
        matrix = np.empty(grid.size, spec.dtype.word)
        for tile, chunk in enumerate(chunks[: grid.count]):
            base_tiles, out = [tiles.cut(base, spec, tile) for base in bases], np.empty(grid.shape(tile), matrix.dtype)
            if predictor:
                predictor.decode(tile, chunk, base_tiles, out)
            else:
                self.decode(chunk, spec.dtype, base_tiles, out)
            grid.view(matrix, tile)[...] = out
        return matrix


def sparse_cost(words: Array, changed: int) -> int:
    """The cost of decoding a delta that changes `changed` of the words."""
    share = 3 * changed / words.size + HOP_BYTES / (HOP_BYTES + words.nbytes) + 1 / 16
    return min(math.ceil(FULL_COST * share), FULL_COST)
