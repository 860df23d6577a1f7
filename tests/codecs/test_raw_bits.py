import numpy as np
import pytest

from gradstore.codecs.lossless import raw_bits
from gradstore.codecs.streams import Reader, Writer


@pytest.mark.parametrize(("word", "precision", "dead"), [(np.uint32, 23, 0), (np.uint32, 7, 16), (np.uint16, 9, 1)])
@pytest.mark.parametrize("count", [1, 7, 8, 9, 1003])
@pytest.mark.parametrize("least", ["none", "all"])
def test_bits_of_any_width_come_back_at_any_offset(rng, word, precision, dead, count, least):
    widths = rng.integers(0 if least == "none" else precision, precision + 1, count)
    is_deep = rng.random(count) < (0.3 if least == "none" else 1)
    bits, depths = rng.integers(1 << widths), rng.integers(256, size=count)
    widths, body = (widths + raw_bits.DEEP * is_deep).astype(np.uint8), Writer()
    raw_bits.write(body, widths, (bits | depths << 24).astype(np.uint32))

    out = rng.integers(1 << 16, size=count).astype(word)
    expected = (out + (bits - (depths * is_deep << precision) << dead)).astype(word)
    raw_bits.add(reader := Reader(memoryview(body.finish())), widths, precision, dead, out)
    reader.finish()
    assert np.array_equal(out, expected)
