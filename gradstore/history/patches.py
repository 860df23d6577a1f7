"""Store long bytes as changes to the parent's, such as the weight digests of a step that trained few of its weights.

A *patch* is a Zstandard frame that was compressed with the bytes before it as a raw dictionary.
"""

from collections.abc import Iterable

import zstandard

from gradstore.errors import CorruptError
from gradstore.history.lists import PAGE_BYTES

PATCHED_SIZES = range(1 << 13, 1 << 24)
MAX_PATCHES = 16
LEVEL = 3


def make_patch(before: bytes, data: bytes) -> bytes | None:
    """None if a patch would save too little."""
    bits = max(len(before), len(data)).bit_length()
    parameters = zstandard.ZstdCompressionParameters.from_level(LEVEL, window_log=bits + 1, hash_log=bits - 2)
    patch = zstandard.ZstdCompressor(dict_data=_dictionary(before), compression_params=parameters).compress(data)
    return patch if len(patch) <= min(len(data) // 4, PAGE_BYTES) else None


def apply_patches(data: bytes, patches: Iterable[bytes]) -> bytes:
    try:
        for patch in patches:
            if zstandard.frame_content_size(patch) not in PATCHED_SIZES:
                raise CorruptError("a patch of scalars declares a size outside the limits")
            data = zstandard.ZstdDecompressor(_dictionary(data)).decompress(patch)
    except zstandard.ZstdError as error:
        raise CorruptError(f"a patch of scalars is malformed ({error})") from error
    return data


def _dictionary(data: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(data, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
