"""The one use of a private name of multiformats.

Its public constructors take 100 µs. They also leave tracebacks in reference cycles, which keep the caller's frames, and
so its tensors, alive until the next garbage collection.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from multiformats import CID


def _cid_constructor() -> Callable[[bytes], CID]:
    """The private constructor if it agrees with the public one, and otherwise the public one."""
    public = partial(CID, "base32", 1, "dag-cbor")
    example = public(b"\x12\x20" + bytes(32))
    with suppress(Exception):
        private = partial(CID._new_instance, CID, example.base, 1, example.codec, example.hashfun)
        if repr(private(example.digest)) == repr(example):
            return private
    return public


node_cid = _cid_constructor()
"""Makes the CID of a DAG-CBOR node from its SHA-256 multihash."""
