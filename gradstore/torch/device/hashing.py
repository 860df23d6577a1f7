"""BLAKE3 of many tensors at once, as Triton kernels.

A tensor's message is its header (dtype and shape) followed by its bytes. BLAKE3 cuts a message into chunks of
1,024 bytes, hashes each chunk's 16 blocks of 64 bytes in a chain, and merges the chunks' results in a binary tree.
`hash_chunks` gives each chunk to one thread. `merge_level` then runs once for each level of the tallest tree.

`nodes` holds eight 32-bit words for each chunk. A parent overwrites its left child, so a node without a sibling
needs no copy to move up a level, and a tensor's digest ends up in the row of its first chunk.
"""

import triton
import triton.language as tl

from gradstore.torch.device.addressing import find_tensor

CHUNK_BYTES = tl.constexpr(1024)
CHUNK_START, CHUNK_END, PARENT, ROOT = map(tl.constexpr, (1, 2, 4, 8))
IV = tl.constexpr((0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19))


@triton.jit
def _mix(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """The specification's function G."""
    a += b + x
    d ^= a
    d = (d >> 16) | (d << 16)
    c += d
    b ^= c
    b = (b >> 12) | (b << 20)
    a += b + y
    d ^= a
    d = (d >> 8) | (d << 24)
    c += d
    b ^= c
    return a, (b >> 7) | (b << 25), c, d


@triton.jit
def _initial_words(like: tl.tensor) -> tl.tuple:
    words = ()
    for i in tl.static_range(8):
        words += (tl.full(like.shape, IV[i], tl.uint32),)
    return words


@triton.jit
def _compress(chain: tl.tuple, m: tl.tuple, counter: tl.tensor, length: tl.tensor, flags: tl.tensor) -> tl.tuple:
    """The next chaining value, from a block's 16 words. The counter's high word is 0, as no tensor reaches 4 TiB."""
    v0, v1, v2, v3, v4, v5, v6, v7 = chain
    v8, v9, v10, v11 = _initial_words(counter)[:4]
    v12, v13, v14, v15 = counter.to(tl.uint32), tl.zeros_like(v0), length.to(tl.uint32), flags.to(tl.uint32)
    for _ in tl.static_range(7):
        v0, v4, v8, v12 = _mix(v0, v4, v8, v12, m[0], m[1])
        v1, v5, v9, v13 = _mix(v1, v5, v9, v13, m[2], m[3])
        v2, v6, v10, v14 = _mix(v2, v6, v10, v14, m[4], m[5])
        v3, v7, v11, v15 = _mix(v3, v7, v11, v15, m[6], m[7])
        v0, v5, v10, v15 = _mix(v0, v5, v10, v15, m[8], m[9])
        v1, v6, v11, v12 = _mix(v1, v6, v11, v12, m[10], m[11])
        v2, v7, v8, v13 = _mix(v2, v7, v8, v13, m[12], m[13])
        v3, v4, v9, v14 = _mix(v3, v4, v9, v14, m[14], m[15])
        m = (m[2], m[6], m[3], m[10], m[7], m[0], m[4], m[13], m[1], m[11], m[12], m[5], m[9], m[14], m[15], m[8])
    return v0 ^ v8, v1 ^ v9, v2 ^ v10, v3 ^ v11, v4 ^ v12, v5 ^ v13, v6 ^ v14, v7 ^ v15


@triton.jit
def _load_vector(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load four words in one instruction from each thread's address, which must be a multiple of 16."""
    first = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
    vector = tl.load(first[:, None] + tl.arange(0, 4)[None, :], mask[:, None], other=0)
    even, odd = tl.split(tl.reshape(vector, (address.shape[0], 2, 2)))
    w0, w2 = tl.split(even)
    w1, w3 = tl.split(odd)
    return w0, w1, w2, w3


@triton.jit
def _shifted(window: tl.tuple, shift: tl.tensor) -> tl.tuple:
    """The 16 words that begin `shift` bytes into a window of 20."""
    by_two, by_one, bits = (shift & 8) != 0, (shift & 4) != 0, ((shift & 3) * 8).to(tl.uint64)
    coarse, fine, words = (), (), ()
    for i in tl.static_range(18):
        coarse += (tl.where(by_two, window[i + 2], window[i]),)
    for i in tl.static_range(17):
        fine += (tl.where(by_one, coarse[i + 1], coarse[i]),)
    for i in tl.static_range(16):
        words += ((((fine[i + 1].to(tl.uint64) << 32) | fine[i]) >> bits).to(tl.uint32),)
    return words


@triton.jit
def _low_bytes(count: tl.tensor) -> tl.tensor:
    """A mask of a word's first `count` bytes."""
    bits = (tl.minimum(tl.maximum(count, 0), 4) * 8).to(tl.uint64)
    return ((tl.full(count.shape, 1, tl.uint64) << bits) - 1).to(tl.uint32)


@triton.jit
def _with_edges(block: tl.tuple, at: tl.tensor, header: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The block at byte `at` of its chunk, with the header before byte `begin` and zeros from byte `end` on."""
    words = ()
    for i in tl.static_range(16):
        position = at + 4 * i
        data = block[i] & (_low_bytes(end - position) ^ _low_bytes(begin - position))
        words += (data | tl.load(header + position // 4, position < begin, other=0),)
    return words


@triton.jit(do_not_specialize=["header_words", "count"])
def hash_chunks(
    addresses: tl.tensor,
    sizes: tl.tensor,
    headers: tl.tensor,
    header_sizes: tl.tensor,
    header_words: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    nodes: tl.tensor,
    lanes: tl.constexpr,
) -> None:
    """Write each chunk's chaining value to `nodes`. `headers` has `header_words` zero-padded words per tensor.

    The header misaligns the tensor's bytes with the blocks. So a thread reads aligned vectors of 16 bytes, each of
    which holds at least one byte of the tensor, and shifts them in its registers.
    """
    chunk = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    tensor = find_tensor(chunk, starts, count)
    counter = chunk - tl.load(starts + tensor)
    offset = counter * CHUNK_BYTES - tl.load(header_sizes + tensor)  # of the chunk's first byte, in the tensor
    remaining = tl.load(sizes + tensor) - offset
    begin = tl.maximum(-offset, 0).to(tl.int32)  # the chunk's bytes from `begin` to `end` come from the tensor
    end = tl.minimum(tl.maximum(remaining, 0), CHUNK_BYTES).to(tl.int32)
    last_flags = tl.where((counter == 0) & (remaining <= CHUNK_BYTES), CHUNK_END + ROOT, CHUNK_END)
    has_edges = tl.max(begin + CHUNK_BYTES - end) > 0
    header = headers.to(tl.pointer_type(tl.uint32)) + tensor * header_words
    address = tl.load(addresses + tensor) + offset
    shift = (address & 15).to(tl.int32)

    chain = _initial_words(chunk)
    carried = _load_vector(address - shift, (16 - shift > begin) & (end > 0))
    at, longest = 0, tl.max(end)
    while at < longest:
        window = carried
        for i in tl.static_range(1, 5):
            position = at + 16 * i - shift
            carried = _load_vector(address + position, (position + 16 > begin) & (position < end))
            window += carried
        block = _shifted(window, shift)
        if has_edges:
            block = _with_edges(block, at, header, begin, end)
        flags = tl.where(at + 64 >= end, last_flags, 0) + tl.where(at == 0, CHUNK_START, 0)
        updated, kept = _compress(chain, block, counter, tl.minimum(end - at, 64), flags), ()
        for i in tl.static_range(8):
            kept += (tl.where(at < end, updated[i], chain[i]),)
        chain = kept
        at += 64
    for i in tl.static_range(8):
        tl.store(nodes + chunk * 8 + i, chain[i].to(tl.int32), end > 0)


@triton.jit(do_not_specialize=["count", "level"])
def merge_level(starts: tl.tensor, count: tl.tensor, level: tl.tensor, nodes: tl.tensor, lanes: tl.constexpr) -> None:
    """Compute the parents at `level`, from 1 up. Row 0 of `starts` indexes the chunks, and row k level k's parents."""
    parent = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    parent_starts = starts + level * (count + 1)
    is_parent = parent < tl.load(parent_starts + count)
    tensor = find_tensor(parent, parent_starts, count)
    first, span = tl.load(starts + tensor), tl.full((), 1, tl.int64) << level
    left = first + (parent - tl.load(parent_starts + tensor)) * span
    block = ()
    for i in tl.static_range(4):
        child = left + (i // 2) * (span // 2)
        block += _load_vector(nodes.to(tl.int64) + child * 32 + (i % 2) * 16, is_parent)
    flags = tl.where(tl.load(starts + tensor + 1) - first <= span, PARENT + ROOT, PARENT)
    zero = tl.zeros_like(flags)
    merged = _compress(_initial_words(parent), block, zero, zero + 64, flags)
    for i in tl.static_range(8):
        tl.store(nodes + left * 8 + i, merged[i].to(tl.int32), is_parent)
