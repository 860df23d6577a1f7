"""Decode a lossless chunk, by the mode that it names. The modules that hold kernels are imported when first needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradstore.codecs.lossless import sparse, tile_modes
from gradstore.codecs.lossless.tile_modes import BYTES, DICTIONARY, HALVES, PLANES, PREDICTED, SAME, SCALED, SPARSE
from gradstore.codecs.raw import copy_raw
from gradstore.codecs.streams import Reader
from gradstore.errors import CorruptError
from gradstore.values.dtypes import Array, DType

if TYPE_CHECKING:
    from gradstore.codecs.lossless.prediction import Term


def decode(
    chunk: memoryview, dtype: DType, bases: Sequence[Array], out: Array, term_at: tile_modes.TermAt | None = None
) -> None:
    if len(chunk) == out.nbytes:
        copy_raw(chunk, out)
        return
    (mode, reach, pruned, factored), reader = tile_modes.header(chunk), Reader(chunk[1:])
    if reach > len(bases) or (factored and not term_at):
        raise CorruptError("a lossless chunk needs a base or factors that its tensor does not name")
    bases, term_at = bases[:reach], term_at if factored else None
    if pruned:
        from gradstore.codecs.lossless.pruning import Pruning

        pruning = Pruning.read(reader, out.shape)
        core = np.empty(pruning.shape, out.dtype)
        term = term_at(pruning.rows, pruning.columns) if term_at else None
        _decode_body(reader, mode, dtype, [pruning.gather(base) for base in bases], core, term)
        out[...] = bases[0] if bases else 0
        pruning.scatter(core, out)
    else:
        _decode_body(reader, mode, dtype, bases, out, term_at(None, None) if term_at else None)
    reader.finish()


def _decode_body(
    reader: Reader, mode: int, dtype: DType, bases: Sequence[Array], out: Array, term: "Term | None" = None
) -> None:
    if mode == SCALED and dtype.mantissa:
        from gradstore.codecs.lossless import scaled

        scaled.decode(reader, dtype, out)
    elif mode == PREDICTED and dtype.mantissa:
        from gradstore.codecs.lossless import predicted, prediction

        if term and not bases:
            guess = term.predict(dtype)
        else:
            guess = prediction.Weights.read(reader).predict(bases, dtype.mantissa, term)
        predicted.decode(reader, dtype, guess, out)
    elif mode == HALVES and dtype.mantissa == 23:
        out[...], half = 0, np.empty(out.shape, np.uint16)
        for shift, half_type in tile_modes.HALF_TYPES:
            decode(reader.sized(half.nbytes), half_type, (), half)
            out |= np.left_shift(half, shift, dtype=out.dtype)
    elif mode == DICTIONARY and dtype.mantissa == 23:
        from gradstore.codecs.lossless import dictionary, predicted

        words = dictionary.Dictionary.read(reader, out.size)
        if term:
            predicted.decode(reader, dtype, words.ranked_guess(term.predict(dtype)), out)
        elif (inner := reader.varint(HALVES)) in tile_modes.REACHES:
            raise CorruptError("a dictionary chunk holds a mode that needs a base")
        else:
            _decode_body(reader, inner, dtype, (), out)
        words.undo(out)
    elif mode == SPARSE:
        sparse.decode(reader, bases[0], out)
    elif mode == PLANES:
        reader.planes(out)
    elif mode == BYTES:
        out.reshape(-1).view(np.uint8)[:] = reader.stream(out.nbytes)
    elif mode == SAME:
        out[...] = bases[0] if bases else 0
    else:
        raise CorruptError(f"a chunk of {dtype.name} has a mode for another dtype")
