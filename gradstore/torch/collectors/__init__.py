"""The collectors that only PyTorch runs have. The others are in `gradstore.recording.collectors`."""
