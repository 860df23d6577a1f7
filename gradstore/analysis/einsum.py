"""`einsum` over histories and arrays, with memory use that does not grow with the run.

An einsum is a sum of products, so it can be split along any index letter. It is split twice: the versions into blocks
that are decoded together, and each block into pieces that are small enough to copy into float64.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from gradstore.analysis.history import BlockReader, History
from gradstore.errors import InvalidInputError
from gradstore.runtime.floats import ieee_floats
from gradstore.tensorlogic.arrays import dense_array, wide_type
from gradstore.values import frameworks
from gradstore.values.dtypes import Array

# The budgets for decoded blocks: if one letter indexes versions, and if several letters do.
SINGLE_PASS_BYTES, REPEATED_BYTES = 8 << 20, 96 << 20
PIECE_ELEMENTS = 1 << 20

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")

_Slices = dict[str, slice]
_Readers = Mapping[tuple[int, str], BlockReader]
"""By the `id` of a history and the letter of its first axis."""


class _Equation(NamedTuple):
    """Subscripts in which `...` has been expanded to one letter for each axis."""

    inputs: list[str]
    output: str
    sizes: dict[str, int]


def einsum(subscripts: str, *operands: Any) -> Array:
    """NumPy's `einsum` over any mix of histories and arrays. It sums in float64 or complex128, and returns that dtype.

    If one letter indexes the steps, each version is decoded once. With several, as in "si,ti->st", the later operands
    are decoded again for each block of the first. Raises InvalidInputError if the subscripts do not fit the operands.

        tl.einsum("t,tij->ij", learning_rates, tl.history(store, "run", "fc.weight"))
    """
    arrays = [each if isinstance(each, History) else _as_array(each, index) for index, each in enumerate(operands)]
    equation = _parse(subscripts, [array.shape for array in arrays])
    result = np.zeros([equation.sizes[letter] for letter in equation.output], wide_type(each.dtype for each in arrays))
    terms = list(zip(equation.inputs, arrays, strict=True))
    readers = {(id(each), term[0]): BlockReader(each) for term, each in terms if isinstance(each, History)}
    if all(equation.sizes.values()):
        for slices in _block_slices(equation, readers):
            out = _view(result, equation.output, slices)
            _accumulate(equation, [_read_block(each, term, slices, readers) for term, each in terms], out)
    return result


def _as_array(operand: Any, index: int) -> Array:
    try:
        source = None if isinstance(operand, np.ndarray) else frameworks.source(operand)
        array = dense_array(source) if source else np.asarray(operand)
        frameworks.source(array)  # refuses dtypes that are not numeric
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"operand {index} is neither a history nor an array of numbers: {error}") from None
    return array


def _parse(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> _Equation:
    """As in NumPy, `...` and axes of length 1 broadcast, and without `->` the letters that occur once are kept."""
    if not isinstance(subscripts, str) or not (parts := _EQUATION.fullmatch(subscripts.replace(" ", ""))):
        raise InvalidInputError(f"{subscripts!r:.80} is not an einsum equation; write one such as 't,tij->ij'")
    terms, output = parts[1].split(","), parts[2]
    if len(terms) != len(shapes):
        raise InvalidInputError(f"{subscripts!r} is for {len(terms)} operands, not {len(shapes)}")
    unnamed = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in subscripts)[: max(unnamed)]
    if len(spare) < max(unnamed):
        raise InvalidInputError(f"an equation has at most {len(ascii_letters)} axes")
    inputs, sizes = list[str](), dict[str, int]()
    for term, shape, count in zip(terms, shapes, unnamed, strict=True):
        if count < 0 or (count and "..." not in term):
            raise InvalidInputError(f"{term!r} does not fit an operand of shape {list(shape)}")
        inputs.append(letters := term.replace("...", spare[len(spare) - count :]))
        for letter, size in zip(letters, shape, strict=True):
            known, first_in_term = sizes.get(letter, 1), shape[letters.index(letter)]
            if size != first_in_term or (size != known and 1 not in (size, known)):
                axis = "an axis of '...'" if letter in spare else repr(letter)
                other_size = first_in_term if size != first_in_term else known
                raise InvalidInputError(f"{axis} has the length {other_size}, and also {size}")
            sizes[letter] = size if known == 1 else known
    if output is None:
        counts = Counter(filter(str.isalpha, parts[1]))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    if any(unnamed) and "..." not in output:
        raise InvalidInputError(f"the result of {subscripts!r} needs '...' too")
    for letter in (output := output.replace("...", spare)):
        if letter not in sizes or output.count(letter) > 1:
            raise InvalidInputError(f"in the result of {subscripts!r}, {letter!r} is repeated, or is in no operand")
    return _Equation(inputs, output, sizes)


def _block_slices(equation: _Equation, readers: _Readers) -> Iterator[_Slices]:
    """Split the letters that index versions into blocks. The first letter's slice changes least often."""
    version_bytes = Counter[str]()
    for (_, letter), reader in readers.items():
        version_bytes[letter] += reader.version_bytes
    budgets = [SINGLE_PASS_BYTES] * len(version_bytes)
    if len(budgets) > 1:  # a larger first block means fewer passes, so it also gets half of the free cache
        budgets = [REPEATED_BYTES // len(budgets)] * len(budgets)
        budgets[0] += min(reader.free_cache_bytes for reader in readers.values()) // 2
    slices = []
    for (letter, size), budget in zip(version_bytes.items(), budgets, strict=True):
        count = max(budget // max(size, 1), 1)
        slices.append([slice(start, start + count) for start in range(0, equation.sizes[letter], count)])
    return (dict(zip(version_bytes, each, strict=True)) for each in product(*slices))


def _read_block(operand: History | Array, term: str, slices: _Slices, readers: _Readers) -> Array:
    if not isinstance(operand, History):
        return _view(operand, term, slices)
    block = readers[id(operand), term[0]].read(slices[term[0]] if len(operand) > 1 else slice(0, 1))
    return _view(block, " " + term[1:], slices)  # the first axis is sliced already


def _view(array: Array, term: str, slices: _Slices) -> Array:
    """Slice each axis by its letter. An axis of length 1 broadcasts, so it is not sliced."""
    axes = zip(term, array.shape, strict=True)
    index: list[Any] = [slices[letter] if letter in slices and size > 1 else slice(None) for letter, size in axes]
    return array[(*index, ...)]


def _accumulate(equation: _Equation, operands: Sequence[Array], out: Array) -> None:
    """Add the equation's value to `out`. If any array is too large, halve that array's longest axis and recurse."""
    pairs = [*zip(equation.inputs, operands, strict=True), (equation.output, out)]
    term, largest = max(pairs, key=lambda pair: pair[1].size)
    if largest.size <= PIECE_ELEMENTS:
        subscripts = f"{','.join(equation.inputs)}->{equation.output}"
        with ieee_floats(), np.errstate(all="ignore"):
            out += np.einsum(subscripts, *(each.astype(out.dtype, copy=False) for each in operands), optimize=True)
        return
    length, letter = max(zip(largest.shape, term, strict=True), key=lambda axis: axis[0])
    middle = math.ceil(length / 2)
    for half in (slice(0, middle), slice(middle, length)):
        *parts, out_part = (_view(array, each, {letter: half}) for each, array in pairs)
        _accumulate(equation, parts, out_part)
