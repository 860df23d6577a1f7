"""Bytes under CIDs, and the few mutable records beside them, in LMDB."""
