"""Send a checkpoint as an exact delta against one that the receiver has; no store is involved."""

import numpy as np

from gradstore.codecs import compression_ratio, decode_delta, encode_delta

rng = np.random.default_rng(0)
master = 0.02 * rng.standard_normal((1024, 1024))
before = master.astype(np.float16)
after = (master + 1e-6 * rng.standard_normal(master.shape)).astype(np.float16)

delta = encode_delta(before, after)
print(f"{after.nbytes} bytes in {len(delta)}: {compression_ratio(after.nbytes, len(delta)):.0f} times smaller")
print("exact:", decode_delta(before, delta).tobytes() == after.tobytes())
