"""Storage for blocks (immutable bytes under their CIDs) and records (small mutable values), locally and remotely."""
