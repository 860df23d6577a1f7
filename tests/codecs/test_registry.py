import time
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pytest

import gradstore
from gradstore import Compressor, InvalidInputError, codecs
from gradstore.codecs import Raw, parse_codec, registry
from tests.codecs.lossy.cases import LOSSY
from tests.helpers import assert_same, gradient, low_rank, snapshot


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


@pytest.mark.parametrize("text", ["lossless", "lossless:level=max", "raw", "fingerprint", *LOSSY])
def test_text_object_map_and_compressor_forms_of_a_codec_give_the_same_cid(store, rng, text):
    value, codec = {"w": low_rank(rng), "counts": np.arange(300)}, parse_codec(text)
    assert str(codec) == text
    forms = [text, f" {text} ", codec, {"*": text}, {"*": codec}, Compressor(text), Compressor(codec)]
    assert len({store.put(value, codec=form) for form in forms}) == 1
    if codec.has_payload:
        assert Compressor(text).compress(value).to_bytes() == Compressor(codec).compress(value).to_bytes()


def test_text_may_spell_out_the_defaults():
    assert parse_codec("lossless:level=default") == parse_codec("lossless") == codecs.Lossless()
    assert parse_codec("topk:ratio=None,k=3") == codecs.TopK(ratio=None, k=3)
    assert parse_codec("natural:seed=None") == codecs.Natural(seed=None)


@pytest.fixture
def named_codec(monkeypatch):
    monkeypatch.setattr(registry, "_KINDS", dict(registry._KINDS))

    @codecs.register
    @dataclass(frozen=True)
    class Named(codecs.LossyCodec):
        name: str = "plain"
        seed: int | None = 7
        scratch: int = field(default=0, init=False)
        id = "example.named"

        def compress(self, values, hints):
            raise AssertionError("nothing may be encoded")

        @staticmethod
        def decompress(parts, shape):
            return parts["values"]

    return Named


@pytest.mark.parametrize("options", [{}, {"seed": None}, {"name": "12"}, {"name": "true"}, {"name": "None"}])
def test_the_text_of_a_users_codec_parses_back_to_an_equal_object(named_codec, options):
    assert parse_codec(str(named_codec(**options))) == named_codec(**options)


HUGE = 10**7
ABSURD = {
    "name": lambda: parse_codec("z" * HUGE),
    "name under the limit": lambda: parse_codec("quantize" * 8000),
    "option": lambda: parse_codec("topk:" + "k" * 60_000),
    "digits": lambda: parse_codec("topk:k=" + "9" * 60_000),
    "commas": lambda: parse_codec("topk:" + "," * HUGE),
    "pattern": lambda: Compressor({"*?" * HUGE: "raw"}),
    "no codec": lambda: parse_codec([0] * HUGE),
    "k": lambda: codecs.TopK(k=10**5000),
    "rank": lambda: codecs.PowerSGD(rank=2**63),
    "bound": lambda: codecs.Bounded(abs=10**5000),
    "bound that rounds to zero": lambda: codecs.Bounded(abs=Fraction(1, 10**400)),
    "bits": lambda: codecs.Quantize(bits=np.array([8, 4])),
    "level": lambda: codecs.Lossless(level="max" * HUGE),
    "dtype": lambda: codecs.Cast(dtype="f" * HUGE),
    "warmup": lambda: Compressor(warmup=10**5000),
}


@pytest.mark.parametrize("call", ABSURD.values(), ids=ABSURD)
def test_an_absurd_codec_or_option_is_refused_at_once_with_a_short_message(call):
    start = time.process_time()
    with pytest.raises(InvalidInputError) as caught:
        call()
    assert time.process_time() - start < 0.5
    assert len(str(caught.value)) < 400


def test_a_codec_that_cannot_be_used_is_refused_before_any_tensor_is_encoded(store, named_codec):
    value = {"a": np.ones(9), "b": np.ones(9)}
    with pytest.raises(InvalidInputError, match="more than 65536 characters"):
        store.put(value, codec=named_codec(name="x" * 2**21))
    with pytest.raises(InvalidInputError, match="cannot be decompressed"):
        Compressor({"a": named_codec(), "b": "fingerprint"}).compress(value)
