"""Each codec's payload, cut at every byte and flipped at every byte."""

import os
import random
from collections import Counter
from pathlib import Path
from typing import Any

from stress.forging import specimens


def run(scratch: Path, quick: bool, seed: int) -> dict[str, Any]:
    (store, found), chance = specimens(scratch / "store", quick), random.Random(seed)
    outcomes = {"cut": Counter[str](), "flipped": Counter[str]()}
    for specimen in found:
        payload = specimen.payload
        for at in range(len(payload)):
            if quick and at > 48 and at % 16:
                continue
            flipped = payload[:at] + bytes([payload[at] ^ 1 << chance.randrange(8)]) + payload[at + 1 :]
            for how, data in (("cut", payload[:at]), ("flipped", flipped)):
                try:
                    outcomes[how][specimen.get(store, data)] += 1
                except Exception as error:
                    error.add_note(f"{specimen.codec}, {how} at byte {at}: {data.hex()}")
                    raise
    codecs = {specimen.codec.partition(":")[0] for specimen in found}
    return {
        "codecs": len(codecs),
        "payloads": len(found),
        "bounds checked": "NUMBA_BOUNDSCHECK" in os.environ,
        **outcomes,
    }
