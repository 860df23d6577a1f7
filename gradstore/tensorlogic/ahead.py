"""Code a tensor before its put, on the caller's threads. The put stores the same bytes with this as without."""

from dataclasses import dataclass
from typing import NamedTuple

from gradstore.codecs import tiles
from gradstore.codecs.base import Encoded, TileCodec
from gradstore.codecs.lossless import Lossless
from gradstore.history.payload import own_link
from gradstore.ipld.link import Link
from gradstore.tensorlogic.statistics import Measures, measure
from gradstore.values import words
from gradstore.values.dtypes import Spec
from gradstore.values.forms import Source


class Ahead(NamedTuple):
    """An array coded without a base."""

    codec: TileCodec
    probe: bytes
    digest: bytes
    tiles: list[tuple[Measures, Encoded, Link | None]]


@dataclass(frozen=True, slots=True)
class Begun(Source):
    """It keeps its values, in case the put finds a base for it after all."""

    ahead: Ahead | None = None


class HeadStart:
    """Follows one stream of values, so that it leaves alone the tensors that their predecessors would help to code."""

    def __init__(self) -> None:
        self._codec = Lossless()
        self._probes: dict[tuple[str, Spec], bytes] = {}

    def coded(self, name: str, source: Source) -> Source:
        """For a dense tensor that is too large to be stored raw."""
        [array], [spec], codec = source.load(), source.form.arrays, self._codec
        matrix = tiles.as_matrix(array, spec)
        probe, before = codec.probe(matrix, spec.dtype), self._probes.get((name, spec))
        self._probes[name, spec] = probe
        if before is not None and (probe == before or codec.wants_base(probe, before, spec.dtype, matrix.size)):
            return source
        coded = []
        for index in range(tiles.grid(spec).count):
            tile = tiles.cut(matrix, spec, index)
            chunk = codec.encode(tile, spec.dtype, ())
            coded.append((measure(tile, spec.dtype), chunk, own_link(chunk.data)))
        return Begun(source.form, source.load, ahead=Ahead(codec, probe, words.digest(matrix, spec), coded))
