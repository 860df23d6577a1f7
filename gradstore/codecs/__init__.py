"""Codecs turn arrays into bytes and back. This layer knows nothing about CIDs or the database."""

from gradstore.codecs.base import Codec
from gradstore.codecs.compressor import CompressorStats
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.adaptive import Adaptive
from gradstore.codecs.lossy.base import Hints, LossyCodec, Sparse
from gradstore.codecs.lossy.bounded import Bounded
from gradstore.codecs.lossy.cast import Cast
from gradstore.codecs.lossy.codebook import Codebook
from gradstore.codecs.lossy.natural import Natural
from gradstore.codecs.lossy.powersgd import PowerSGD
from gradstore.codecs.lossy.qsgd import QSGD, Ternary
from gradstore.codecs.lossy.quantize import Quantize
from gradstore.codecs.lossy.randomk import RandomK
from gradstore.codecs.lossy.sign import Sign
from gradstore.codecs.lossy.sketch import Sketch
from gradstore.codecs.lossy.topk import Threshold, TopK
from gradstore.codecs.raw import Raw
from gradstore.codecs.registry import parse_codec, register
from gradstore.codecs.standalone import CompressedTensor, compression_ratio, decode_delta, encode_delta

__all__ = [
    "QSGD",
    "Adaptive",
    "Bounded",
    "Cast",
    "Codebook",
    "Codec",
    "CompressedTensor",
    "CompressorStats",
    "Fingerprint",
    "Hints",
    "Lossless",
    "LossyCodec",
    "Natural",
    "PowerSGD",
    "Quantize",
    "RandomK",
    "Raw",
    "Sign",
    "Sketch",
    "Sparse",
    "Ternary",
    "Threshold",
    "TopK",
    "compression_ratio",
    "decode_delta",
    "encode_delta",
    "parse_codec",
    "register",
]
