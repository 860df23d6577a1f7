"""A content-addressed store for gradients: every step of a training run, exact to the bit.

Guarantees: a put that has returned is on disk, and one that fails leaves no visible trace; every block is
checked against its CID when it is read; versions are never rewritten; nothing is deleted that was not dropped,
expired or put under `max_bytes`; reading runs no code from the store, except tapes under `trust_tapes=True`.

Vocabulary: a *version* is one stored value with its step, meta and *parents*. A *revision* is any way to
name one, such as a CID, a *ref* or `ref@step`. A *digest* names content, whatever its *codec*. A tensor may
be coded against a *base*, an earlier tensor. Everything is stored in *blocks* of at most 1 MiB.
"""

from gradstore import codecs, tensorlogic
from gradstore.blocks.lmdb.compaction import CompactReport
from gradstore.codecs.compressor import Compressor
from gradstore.codecs.standalone import Compressed
from gradstore.errors import (
    ConflictError,
    CorruptError,
    FormatVersionError,
    GradStoreError,
    InvalidInputError,
    LimitError,
    NoPayloadError,
    NotFoundError,
    ReplayError,
    StorageError,
)
from gradstore.history.content import TensorInfo
from gradstore.history.usage import Stats, Usage
from gradstore.history.version import AttachmentInfo, Version
from gradstore.retention.drop import DropReport
from gradstore.retention.expire import ExpireReport
from gradstore.retention.gc import GcReport
from gradstore.retention.rescue import RescueReport
from gradstore.store import Store, open
from gradstore.tensorlogic.checks import Problem
from gradstore.tensorlogic.put import Attachment
from gradstore.tensorlogic.verify import VerifyReport
from gradstore.transfer.report import TransferReport

__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "AttachmentInfo",
    "CompactReport",
    "Compressed",
    "Compressor",
    "ConflictError",
    "CorruptError",
    "DropReport",
    "ExpireReport",
    "FormatVersionError",
    "GcReport",
    "GradStoreError",
    "InvalidInputError",
    "LimitError",
    "NoPayloadError",
    "NotFoundError",
    "Problem",
    "ReplayError",
    "RescueReport",
    "Stats",
    "StorageError",
    "Store",
    "TensorInfo",
    "TransferReport",
    "Usage",
    "VerifyReport",
    "Version",
    "codecs",
    "open",
    "tensorlogic",
]
