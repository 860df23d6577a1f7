"""The DAG, without decoding a tensor: version nodes, revisions and refs."""
