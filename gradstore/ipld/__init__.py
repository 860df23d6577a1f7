"""The IPLD formats: CIDs, strict DAG-CBOR and CAR files. Independent of tensors."""
