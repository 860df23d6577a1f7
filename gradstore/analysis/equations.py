"""Parse the subscripts of `einsum`, and check them against the operands' shapes."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_letters
from typing import NamedTuple

from gradstore.errors import InvalidInputError

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class Equation(NamedTuple):
    """With one letter for each axis."""

    inputs: list[str]
    output: str
    sizes: dict[str, int]

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


def parse(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> Equation:
    """NumPy's rules: `...` and axes of length 1 broadcast, and without `->` the letters that stand once remain."""
    if not isinstance(subscripts, str) or not (parts := _EQUATION.fullmatch(subscripts.replace(" ", ""))):
        raise InvalidInputError(f"{subscripts!r:.80} is no equation; write one such as 't,tij->ij'")
    terms, output = parts[1].split(","), parts[2]
    if len(terms) != len(shapes):
        raise InvalidInputError(f"{subscripts!r} is for {len(terms)} operands, not {len(shapes)}")
    unnamed = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    for term, shape, count in zip(terms, shapes, unnamed, strict=True):
        if count < 0 or (count and "..." not in term):
            raise InvalidInputError(f"{term!r} does not fit an operand of shape {list(shape)}")
    spare = "".join(letter for letter in ascii_letters if letter not in subscripts)[: max(unnamed)]
    if len(spare) < max(unnamed):
        raise InvalidInputError(f"an equation has at most {len(ascii_letters)} axes")
    inputs = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, unnamed, strict=True)]
    if output is None:
        counts = Counter(filter(str.isalpha, parts[1]))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    if spare and "..." not in output:
        raise InvalidInputError(f"the result of {subscripts!r} needs '...' too")
    output, sizes = output.replace("...", spare), _sizes(inputs, shapes, spare)
    for letter in output:
        if letter not in sizes or output.count(letter) > 1:
            raise InvalidInputError(f"in the result of {subscripts!r}, {letter!r} is repeated, or is in no operand")
    return Equation(inputs, output, sizes)


def _sizes(inputs: Sequence[str], shapes: Sequence[tuple[int, ...]], spare: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            known, own = sizes.get(letter, 1), shape[term.index(letter)]
            if size != own or (size != known and 1 not in (size, known)):
                axis = "an axis of '...'" if letter in spare else repr(letter)
                raise InvalidInputError(f"{axis} has the length {own if size != own else known}, and also {size}")
            sizes[letter] = size if known == 1 else known
    return sizes
