"""Compile every kernel for the compute capability on the command line. That needs neither a GPU nor its driver."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradstore.torch.device import addressing, hashing, launching, statistics
from gradstore.values.dtypes import DTYPES

TYPES = {"count": "i32", "level": "i32", "header_words": "i32", "nodes": "*i32", "headers": "*u8", "samples": "*u8"}
TYPES |= dict.fromkeys(("parts", "byte_values", "out"), "*fp64")
NUMBERS = ("uint8", "bfloat16", "float16", "float32", "float64", "int64", "complex64", "complex128")


def build(kernel, **constants):
    signature = {name: "constexpr" if name in constants else TYPES.get(name, "*i64") for name in kernel.arg_names}
    triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", int(sys.argv[1]), 32))


if __name__ == "__main__":
    build(addressing.gather_bytes, width=launching.SAMPLE_BYTES)
    build(hashing.hash_chunks, lanes=launching.LANES)
    build(hashing.merge_level, lanes=launching.LANES)
    build(statistics.combine_parts)
    for number_type, is_complex in (launching.number_type(DTYPES[name]) for name in NUMBERS):
        build(statistics.measure_parts, number_type=number_type, is_complex=is_complex)
