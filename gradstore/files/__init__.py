"""Read and write the files that tensors usually travel in: .safetensors, .npy, .npz and .pt."""

from gradstore.files.kinds import kind_for as kind_for  # for the command; not public
from gradstore.files.loading import load, metadata
from gradstore.files.saving import save

__all__ = ["load", "metadata", "save"]
