import numpy as np
import pytest

import gradstore
from gradstore.codecs import Raw
from tests.helpers import assert_same, gradient, snapshot


def test_a_codec_map_takes_exact_names_then_patterns_in_order_then_lossless(store, rng):
    value = dict.fromkeys(["enc.a", "enc.b", "dec.b", "other"], gradient(rng))
    cid = store.put(value, codec={"enc.*": "fingerprint", "*.b": " raw ", "enc.b": Raw()})
    assert [tensor.codec for tensor in store.info(cid).tensors.values()] == ["fingerprint", "raw", "raw", "lossless"]
    assert store.info(cid).tensors["dec.b"].stored_bytes == value["dec.b"].nbytes
    assert_same(store.get(cid, names="*.b"), {"enc.b": value["enc.b"], "dec.b": value["dec.b"]})


def test_a_fingerprint_keeps_digest_and_statistics_and_says_where_a_payload_is(store, rng):
    value = {"fc.weight": gradient(rng)}
    exact = store.info(store.put(value, ref="run")).tensors["fc.weight"]
    for _ in range(2):
        bare = store.info(store.put(value, ref="run", codec="fingerprint")).tensors["fc.weight"]
    assert (bare.digest, bare.norm, bare.stored_bytes) == (exact.digest, exact.norm, 0)
    with pytest.raises(gradstore.NoPayloadError, match=r"run@2 holds only a fingerprint of 'fc.weight'.* at step 0"):
        store.get("run@2")
    assert_same(store.get(store.put(value, ref="run")), value)
    assert store.verify(deep=True).ok


def test_fingerprints_take_under_100_bytes_a_tensor_on_disk(store, rng):
    for _ in range(50):
        store.put({f"layer.{n}": rng.normal(size=4) for n in range(300)}, ref="run", codec="fingerprint")
    assert store.stats().disk_bytes < 100 * 300 * 50
    assert not any(key.endswith(b"\x55\x01") for key in snapshot(store))
    assert np.isfinite(store.info("run").tensors["layer.7"].norm)
