"""`einsum` over histories and arrays, in memory that does not grow with the run.

An einsum is a sum of products, so it may be cut along any letter. It is cut twice: the versions into blocks that
are decoded together, and those into pieces that are small enough to copy into float64.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from gradstore.analysis.equations import Equation, parse
from gradstore.analysis.history import BlockReader, History
from gradstore.errors import InvalidInputError
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import dense_array, wide_type
from gradstore.values import frameworks
from gradstore.values.dtypes import Array

SINGLE_PASS_BYTES = 8 << 20
REPEATED_BYTES = 96 << 20
PIECE_ELEMENTS = 1 << 20

Cut = dict[str, slice]


def einsum(subscripts: str, *operands: Any) -> Array:
    """NumPy's `einsum` over any mix of histories and arrays, summed and returned in float64 or complex128.

    With one letter for the steps, each version is decoded once. With more, as in "si,ti->st", the later
    operands are decoded again for each block of the first.
    """
    arrays = [each if isinstance(each, History) else _array(each, place) for place, each in enumerate(operands)]
    equation = parse(subscripts, [array.shape for array in arrays])
    result = np.zeros([equation.sizes[letter] for letter in equation.output], wide_type(each.dtype for each in arrays))
    terms = list(zip(equation.inputs, arrays, strict=True))
    readers = {(id(each), term[0]): BlockReader(each) for term, each in terms if isinstance(each, History)}
    if all(equation.sizes.values()):
        for cut in _blocks(equation, readers):
            _accumulate(
                equation, [_block(each, term, cut, readers) for term, each in terms], _cut(result, equation.output, cut)
            )
    return result


def _array(operand: Any, place: int) -> Array:
    try:
        source = None if isinstance(operand, np.ndarray) else frameworks.source(operand)
        array = dense_array(source) if source else np.asarray(operand)
        frameworks.source(array)  # refuses what is not numeric
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"operand {place} is no history and no array of numbers: {error}") from None
    return array


def _blocks(equation: Equation, readers: Mapping[tuple[int, str], BlockReader]) -> Iterator[Cut]:
    """Cuts of the letters that stand for versions. The first letter's changes least often."""
    sizes: dict[str, int] = {}
    for (_, letter), reader in readers.items():
        sizes[letter] = sizes.get(letter, 0) + reader.version_bytes
    budgets = [SINGLE_PASS_BYTES] * len(sizes)
    if len(sizes) > 1:  # the larger the first block, the fewer the passes, so it borrows room from the cache
        budgets = [REPEATED_BYTES // len(sizes)] * len(sizes)
        budgets[0] += min(reader.spare_bytes for reader in readers.values()) // 2
    stretches = []
    for (letter, size), budget in zip(sizes.items(), budgets, strict=True):
        count = max(budget // max(size, 1), 1)
        stretches.append([slice(start, start + count) for start in range(0, equation.sizes[letter], count)])
    return (dict(zip(sizes, each, strict=True)) for each in product(*stretches))


def _block(operand: History | Array, term: str, cut: Cut, readers: Mapping[tuple[int, str], BlockReader]) -> Array:
    if not isinstance(operand, History):
        return _cut(operand, term, cut)
    block = readers[id(operand), term[0]].read(cut[term[0]] if len(operand) > 1 else slice(0, 1))
    return _cut(block, " " + term[1:], cut)


def _cut(array: Array, term: str, cut: Cut) -> Array:
    """A view; an axis of length 1 broadcasts, and stays whole."""
    slices: Iterator[Any] = (
        cut.get(letter, slice(None)) if size > 1 else slice(None)
        for letter, size in zip(term, array.shape, strict=True)
    )
    return array[(*slices, ...)]


def _accumulate(equation: Equation, operands: Sequence[Array], out: Array) -> None:
    """Add the equation's value to `out`, halving its longest axis for as long as any array is too large."""
    pairs = [*zip(equation.inputs, operands, strict=True), (equation.output, out)]
    term, largest = max(pairs, key=lambda pair: pair[1].size)
    if largest.size <= PIECE_ELEMENTS:
        with ieee_floats(), np.errstate(all="ignore"):
            out += np.einsum(str(equation), *(each.astype(out.dtype, copy=False) for each in operands), optimize=True)
        return
    length, letter = max(zip(largest.shape, term, strict=True), key=lambda axis: axis[0])
    middle = math.ceil(length / 2)
    for cut in ({letter: slice(0, middle)}, {letter: slice(middle, length)}):
        *parts, out_part = (_cut(array, each, cut) for each, array in pairs)
        _accumulate(equation, parts, out_part)
