"""Frozen encodings decode to the same bits, whatever the machine's floating-point settings.

For each case, frozen.cbor holds a dtype, a shape, a chain of payload entries (deepest base first), and the SHA-256 of
the decoded array. The file is never regenerated: a failure here means that stored data would be read wrongly.
"""

import hashlib
import os
from pathlib import Path

import cbor2
import pytest

from gradstore.codecs.base import TileCodec
from gradstore.codecs.lossy.payload import Payload
from gradstore.codecs.registry import stored_codec
from gradstore.values.dtypes import DTYPES, Spec

CASES = cbor2.loads(Path(__file__).with_name("frozen.cbor").read_bytes())


def by_the_package(entry, dtype, shape, bases):
    codec, spec = stored_codec(entry["codec"]), Spec(DTYPES[dtype], tuple(shape))
    if isinstance(codec, TileCodec):
        return codec.decode_array(list(map(memoryview, entry["chunks"])), spec, bases)
    return Payload.from_bytes(codec, spec, b"".join(entry["chunks"])).decode(bases[0].ravel() if bases else None)


def by_the_reference(entry, dtype, shape, bases):
    from tests.reference import chunks, lossy

    if entry["codec"] == "lossless":
        return chunks.exact_array(entry["chunks"], dtype, shape, bases, set())
    return lossy.decode(entry["codec"], b"".join(entry["chunks"]), dtype, shape, *bases[:1])


def wrong_cases(decode):
    wrong = []
    for name, case in CASES.items():
        decoded = []
        for entry in case["chain"]:
            decoded = [decode(entry, case["dtype"], case["shape"], decoded), *decoded[:1]]
        wrong += [name] * (hashlib.sha256(decoded[0].tobytes()).hexdigest() != case["sha256"])
    return wrong


@pytest.mark.parametrize("decode", [by_the_package, by_the_reference])
def test_frozen_encodings_decode_to_their_bits(decode):
    assert len(CASES) == 30
    assert wrong_cases(decode) == []


def test_frozen_encodings_decode_with_denormals_flushed():
    import torch

    try:
        assert torch.set_flush_denormal(True)
        assert wrong_cases(by_the_package) == []
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.slow
def test_frozen_encodings_decode_on_a_generic_processor_with_another_blas_kernel():
    from tests.helpers import python

    code = "import numba; from tests.codecs.test_frozen import *\n"
    code += "print(numba.config.CPU_NAME, wrong_cases(by_the_package))"
    machine = {
        "NUMBA_CPU_NAME": "generic",
        "OPENBLAS_CORETYPE": "Nehalem",
        "OPENBLAS_NUM_THREADS": "1",
        "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    }
    assert python(code, env=os.environ | machine) == "generic []"
