"""The lossy codecs. `base` defines their interface, and `encoder` and `payload` do the work that they share."""

from gradstore.codecs.base import Codec
from gradstore.codecs.lossy.adaptive import Adaptive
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

CODECS: tuple[type[Codec], ...] = (
    *(Cast, Quantize, QSGD, Sign, Ternary, Natural, Codebook),
    *(TopK, Threshold, RandomK, PowerSGD, Sketch, Bounded, Adaptive),
)
