"""Read and write the files that tensors usually travel in: .safetensors, .npy, .npz and .pt."""

from gradstore.files.kinds import kind_for, kind_of
from gradstore.files.loading import load, metadata
from gradstore.files.saving import save

__all__ = ["kind_for", "kind_of", "load", "metadata", "save"]
