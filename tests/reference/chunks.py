"""Tiles and lossless chunks: the slow, plain twins of the package's kernels."""

import math

import ml_dtypes
import numpy as np
import zstandard

MANTISSA = {"float32": 23, "float16": 10, "bfloat16": 7}


def tile_slices(shape, words, word_size, per_element):
    """The matrix's shape, and the slices of its tiles."""
    if not words:
        return (0, 0), []
    products = [math.prod(shape[:axes]) for axes in range(len(shape))] or [1]
    rows = min(products, key=lambda rows: max(rows, words // rows))
    rows = shape[0] if shape[2:] and max(shape[2:]) <= 11 else rows
    rows = rows if words // rows >= 16 else 1
    columns, capacity = words // rows, 2**20 // word_size

    def part(total, most):
        return math.ceil(total / math.ceil(total / most))

    width = per_element * part(columns // per_element, max(4096, capacity // rows) // per_element)
    height = part(rows, capacity // width)
    corners = [(top, left) for top in range(0, rows, height) for left in range(0, columns, width)]
    return (rows, columns), [np.s_[top : top + height, left : left + width] for top, left in corners]


def layout(dtype, shape):
    """The NumPy types of an element and of a word, the matrix's shape, and the slices of its tiles."""
    element, per_element = np.dtype(getattr(ml_dtypes, dtype, dtype)), 2 if "complex" in dtype else 1
    word = np.dtype(f"<u{element.itemsize // per_element}")
    return element, word, *tile_slices(shape, math.prod(shape) * per_element, word.itemsize, per_element)


def exact_array(data, dtype, shape, bases, headers):
    element, word, size, slices = layout(dtype, shape)
    matrix, bases = np.empty(size, word), [base.ravel().view(word).reshape(size) for base in bases]
    term = term_of(b"".join(data[len(slices) :]), size) if data[len(slices) :] else np.zeros(size)
    for place, chunk in zip(slices, data[: len(slices)], strict=True):
        headers.add(chunk[0] if len(chunk) < matrix[place].nbytes else "raw")
        matrix[place] = decode(chunk, matrix[place].shape, word, dtype, [base[place] for base in bases], term[place])
    return matrix.ravel().view(element).reshape(shape)


class Pieces:
    def __init__(self, data):
        self.data = bytes(data)

    def take(self, count):
        assert count <= len(self.data)
        taken, self.data = self.data[:count], self.data[count:]
        return taken

    def words(self, count, word):
        return np.frombuffer(self.take(count * word.itemsize), word)

    def varint(self):
        byte = self.take(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def sized(self):
        return self.take(self.varint())

    def stream(self, count):
        data = self.sized()
        data = data if len(data) == count else zstandard.decompress(data)
        assert len(data) == count
        return np.frombuffer(data, np.uint8)

    def planes(self, count, word):
        if not count:
            return np.empty(0, word)
        return np.stack([self.stream(count) for _ in range(word.itemsize)], axis=1).view(word)[:, 0]

    def numbers(self, count, word):
        numbers = self.stream(count).astype(word)
        numbers[numbers == 255] = self.planes(int((numbers == 255).sum()), word)
        return numbers

    def expected_levels(self, shape):
        head = self.varint()
        height, width = shape[0] * (head >> 1 & 1), shape[1] * (head & 1)
        scales = self.stream(height + width).astype(np.int64) - 128
        rows, columns = scales[:height, None] if height else 0, scales[height:] if width else 0
        return (np.full(shape, head >> 2) + rows + columns).ravel()


def integers(pieces, count):
    way = pieces.varint()
    if way == 0:
        least, width = (-1) ** pieces.varint() * pieces.varint(), pieces.varint()
        packed = pieces.stream(math.ceil(count * width / 8)) if width else np.zeros(0, np.uint8)
        bits = np.unpackbits(packed, bitorder="little")[: count * width].reshape(count, width)
        return least + bits @ 2 ** np.arange(width)
    if way in (1, 2):
        is_folded, word = pieces.varint(), np.dtype(f"<u{2 ** pieces.varint()}")
        numbers = (pieces.numbers if way == 1 else pieces.planes)(count, word).astype(np.uint64)
        halves = (numbers // 2).astype(np.int64)
        return np.where(numbers % 2, -halves - 1, halves) if is_folded else numbers.astype(np.int64)
    if way == 3:
        return np.cumsum(integers(pieces, count) + 1) - 1
    numbers, others = np.zeros(count, np.int64), pieces.varint()
    places = np.cumsum(integers(pieces, others) + 1) - 1
    numbers[places] = integers(pieces, others)
    return numbers


def factor(pieces, lines, rank):
    """Each line's scale, and its numbers."""
    live, levels = integers(pieces, lines) != 0, np.zeros(lines, np.int64)
    levels[live] = integers(pieces, count := int(live.sum()))
    shifts, lanes, highs = pieces.stream(rank).astype(np.int64), math.ceil(count / 32), []
    lows = [unpacked(pieces.words(lanes * shift, np.dtype("<u4")), lanes, shift)[:count] for shift in shifts]
    while len(highs) < rank:
        highs += list(integers(pieces, count * pieces.varint()).reshape(-1, count))
    folded, numbers = (np.array(highs) << shifts[:, None]) + lows, np.zeros((lines, rank), np.int64)
    numbers[live] = np.where(folded % 2, -(folded // 2) - 1, folded // 2).T
    return (levels << 50).view(np.float64), numbers


def term_of(data, size):
    """In 64-bit integers, which NumPy multiplies without BLAS."""
    pieces = Pieces(data)
    weights = np.array([pieces.varint() for _ in range(pieces.varint())])
    (rows, u), (columns, v) = (factor(pieces, lines, len(weights)) for lines in size)
    assert not pieces.data
    with np.errstate(over="ignore"):
        term = ((u << weights) @ v.T * np.outer(rows, columns)).astype(np.float32)
    return as_float32(term.view(np.uint32), "float32")


def unpacked(packed, lanes, width):
    bits = 8 * packed.itemsize
    by_lane = packed.reshape(width, lanes).T.copy()
    lane_bits = np.unpackbits(by_lane.ravel().view(np.uint8), bitorder="little").reshape(lanes, bits, width)
    return (lane_bits @ 2 ** np.arange(width)).T.ravel()


def decode(chunk, shape, word, dtype, bases, term=None):
    if len(chunk) == math.prod(shape) * word.itemsize:
        return np.frombuffer(chunk, word).reshape(shape)
    pieces = Pieces(chunk[1:])
    mode, bases = chunk[0] % 8 + chunk[0] // 128 * 8, bases[: chunk[0] >> 3 & 3]
    tile, core = bases[0].copy() if bases else np.zeros(shape, word), np.s_[:, :]
    if chunk[0] & 32:
        live = np.unpackbits(pieces.stream(math.ceil(sum(shape) / 8)), bitorder="little").astype(bool)
        core = np.ix_(live[: shape[0]], live[shape[0] : sum(shape)])
    shape, bases = tile[core].shape, [base[core].ravel() for base in bases]
    if chunk[0] & 64:
        tile[core] = MODES[mode](pieces, shape, word, dtype, bases, term[core].ravel()).astype(word).reshape(shape)
    elif mode:
        tile[core] = MODES[mode](pieces, shape, word, dtype, bases).astype(word).reshape(shape)
    assert not pieces.data
    return tile


def whole_bytes(pieces, shape, word, dtype, bases):
    return pieces.stream(math.prod(shape) * word.itemsize).view(word)


def planes(pieces, shape, word, dtype, bases):
    return pieces.planes(math.prod(shape), word)


def sparse(pieces, shape, word, dtype, bases):
    count = pieces.varint()
    places = np.cumsum(pieces.numbers(count, np.dtype("<u4")).astype(np.int64) + 1) - 1
    numbers, words = pieces.numbers(count, word), bases[0].copy()
    distance = numbers // 2 + 1
    words[places] = np.where(numbers % 2, words[places] + distance, words[places] - distance)
    return words


def halves(pieces, shape, word, dtype, bases):
    high, low = (decode(pieces.sized(), shape, np.dtype("<u2"), n, []) for n in ("bfloat16", "uint16"))
    return high.astype(word) * 65536 + low


def dictionary(pieces, shape, word, dtype, bases, term=None):
    bits, count = pieces.varint(), pieces.varint()
    mantissas, places = pieces.planes(2**bits, word), np.cumsum(pieces.numbers(count, word).astype(np.int64) + 1) - 1
    exceptions = pieces.planes(count, word)
    if term is None:
        words = MODES[pieces.varint()](pieces, shape, word, dtype, []).astype(word).ravel()
    else:
        guess, following = term.view(word), np.append(mantissas[1:], mantissas[0] + 2**23)
        middle = guess % 2**23 // 2**11 * 2**11 + 2**10
        ranks = (mantissas + following <= 2 * middle[:, None]).sum(axis=1)
        guess = (guess // 2**23 * 2**23 + ranks * 2 ** (23 - bits)).astype(word)
        words = predicted(pieces, shape, word, dtype, [], guess.view(np.float32)).astype(word)
    words = np.where(words >> 23 & 255, words >> 23 << 23 | mantissas[words % 2**23 >> 23 - bits], words)
    words[places] = exceptions
    return words


def with_specials(words, symbols, pieces, word):
    words[symbols == 0], words[symbols == 1] = 0, 1 << 8 * word.itemsize - 1
    words[symbols == 255] = pieces.words(int((symbols == 255).sum()), word)
    return words


def scaled(pieces, shape, word, dtype, bases):
    flags, escapes, expected = pieces.varint(), pieces.varint(), pieces.expected_levels(shape)
    dead, signed, squeezed = flags >> 2, flags >> 1 & 1, flags & 1
    symbols = pieces.stream(len(expected)).astype(np.int64)
    assert escapes == (symbols == 255).sum()
    shift, bits = MANTISSA[dtype] - 2, 8 * word.itemsize
    width, has_rest = shift - dead + signed, symbols > 1 if squeezed else symbols >= 0
    lanes, rest = math.ceil(has_rest.sum() / bits), np.zeros_like(symbols)
    rest[has_rest] = unpacked(pieces.words(lanes * width, word), lanes, width)[: has_rest.sum()] << dead
    words = (rest >> shift) << bits - 1 | (symbols - 160 + expected) << shift | rest % 2**shift
    return with_specials(words, symbols, pieces, word)


def tapered(pieces, shape, word, dtype, bases):
    coarse = scaled(pieces, shape, word, "bfloat16", [])
    levels = coarse % 2**15 >> 5
    widths = np.clip(levels // 4 - 1, 0, 8)
    pieces.stream(0)
    return coarse >> 15 << 15 | ((levels - 4 * widths) << widths) + raw_bits(pieces, widths)


def raw_bits(pieces, widths):
    bits = np.unpackbits(np.frombuffer(pieces.take(4 * math.ceil(widths.sum() / 32)), np.uint8), bitorder="little")
    starts, raw = np.cumsum(widths) - widths, np.zeros_like(widths)
    for bit in range(widths.max()):
        raw[widths > bit] += bits[starts[widths > bit] + bit].astype(np.int64) << bit
    return raw


def as_float32(words, dtype):
    if dtype == "float16":
        values = words.view(np.float16).astype(np.float32)
    else:
        values = (words.astype(np.uint32) << 23 - MANTISSA[dtype]).view(np.float32)
    return np.where((abs(values) >= 2.0**-80) & (abs(values) < 2.0**124), values, np.float32(0))


def rounded_magnitude(values, dtype):
    cut = 23 - MANTISSA[dtype]
    rounded = (abs(values).view(np.uint32).astype(np.int64) + 2**cut // 2) >> cut
    if dtype != "float16":
        return rounded
    return np.where(
        abs(values) < 2.0**-14, (abs(values) * 2**24).astype(np.int64), np.minimum(rounded - (112 << 10), 0x7BFF)
    )


def predicted(pieces, shape, word, dtype, bases, term=None):
    guess = term
    if bases:
        a, b = (np.float32(pieces.varint() / 2**22 - 4) for _ in range(2))
        with np.errstate(invalid="ignore"):
            p1, p2 = as_float32(bases[0], dtype), as_float32(bases[-1], dtype)
        change = a * p1 + b * (p1 - p2)
        guess = p1 + (change if term is None else change + term)
    dead, expected = pieces.varint(), pieces.expected_levels(shape)
    symbols = pieces.stream(len(expected)).astype(np.int64)

    m, p = rounded_magnitude(guess, dtype) >> dead, MANTISSA[dtype] - dead
    floor = np.clip((expected >> 2) + p, 1, 255)
    e = np.minimum(np.maximum(m >> p, 1), floor)
    guess_bin = (m - ((e - 1) << p)) >> np.minimum(floor - e, 63)
    own_bin = (np.where(np.signbit(guess), ~guess_bin, guess_bin) + symbols - 128).astype(np.int32).astype(np.int64)
    index, coded = np.where(own_bin < 0, ~own_bin, own_bin), (symbols > 1) & (symbols < 255)
    k = np.minimum(np.maximum(p + 1 - np.frexp(index)[1], 0), floor - 1)

    deep, depths = coded & (k > p), np.zeros_like(k)
    depths[deep] = pieces.stream(int(deep.sum()))
    raw = raw_bits(pieces, np.where(coded, np.minimum(k, p), 0))
    magnitude = np.where(deep, (floor - p - 1 - depths) << p, (index << k) + ((floor - k - 1) << p)) + raw
    return with_specials(
        (own_bin < 0).astype(np.int64) << 8 * word.itemsize - 1 | magnitude << dead, symbols, pieces, word
    )


MODES = {1: whole_bytes, 2: planes, 3: scaled, 4: sparse, 5: predicted, 6: halves, 7: dictionary, 8: tapered}
