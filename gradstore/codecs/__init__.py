"""Arrays to bytes and back; knows no CID and no database."""

from gradstore.codecs.base import Codec
from gradstore.codecs.delta import compression_ratio, decode_delta, encode_delta
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.raw import Raw
from gradstore.codecs.registry import parse_codec

__all__ = [
    "Codec",
    "Fingerprint",
    "Lossless",
    "Raw",
    "compression_ratio",
    "decode_delta",
    "encode_delta",
    "parse_codec",
]
