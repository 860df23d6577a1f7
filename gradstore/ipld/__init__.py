"""CIDs and strict DAG-CBOR; knows no tensor."""
