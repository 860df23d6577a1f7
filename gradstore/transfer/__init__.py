"""Carry histories between stores: through CAR files, object stores and IPFS."""
