"""Store checkpoints as they lie on disk, and write them again. Read and write single tensor files."""

from gradstore.files.fetching import get
from gradstore.files.loading import load, metadata
from gradstore.files.saving import save
from gradstore.files.storing import PutReport, put

__all__ = ["PutReport", "get", "load", "metadata", "put", "save"]
