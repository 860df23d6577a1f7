"""The blocks and records of a local store, in an LMDB file."""
