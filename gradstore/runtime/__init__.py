"""Threads, forks and compiled kernels; knows nothing of what they work on."""
