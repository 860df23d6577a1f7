"""Threads, locks, forks and kernel compilation. This layer knows nothing of tensors or stores."""
