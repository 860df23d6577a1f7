"""Read and write tensor files: .safetensors, .npy, .npz and .pt."""

from gradstore.files.loading import load, metadata
from gradstore.files.saving import save

__all__ = ["load", "metadata", "save"]
