"""Copy histories between stores: through CAR files, object stores, shared folders and IPFS."""
