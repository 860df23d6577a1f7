"""All that a store gives back, as plain data. Values are hashed here, apart from gradstore's own digests."""

import hashlib
import struct

import numpy as np

import gradstore


def _flat(value):
    if isinstance(value, dict):
        return ["dict", *(part for key, item in value.items() for part in (_flat(key), _flat(item)))]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_flat, value)]
    if isinstance(value, np.ndarray):
        return [value.dtype.name, list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, float | complex):
        return [type(value).__name__, struct.pack("<2d", value.real, value.imag).hex()]
    return ascii(value)


def hashed(value):
    return hashlib.sha256(ascii(_flat(value)).encode()).hexdigest()[:32]


def _decoded(store, version, attachment):
    try:
        return hashed(store.get(version, attachment=attachment))
    except gradstore.NoPayloadError:
        return None


def _statistics(tensors):
    fields = ("dtype", "shape", "layout", "digest", "norm", "mean", "max_abs", "zeros", "nonfinite", "codec", "error")
    return hashed({name: [getattr(tensor, field) for field in fields] for name, tensor in tensors.items()})


def contents(store):
    """By ref or unnamed head, its versions."""
    tips = {**store.refs, **{str(head): head for head in store.heads}}
    return {
        name: [
            {
                "cid": str(version),
                "step": version.step,
                "marks": ["expired"] * version.expired + ["boundary"] * version.boundary,
                "digest": version.digest,
                "history": version.history_digest,
                "meta": hashed(version.meta),
                "statistics": _statistics(version.tensors),
                "value": _decoded(store, version, None),
                "attachments": {name: _decoded(store, version, name) for name in version.attachments},
            }
            for version in store.log(tip)
        ]
        for name, tip in sorted(tips.items())
    }
