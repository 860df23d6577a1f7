"""The version DAG: nodes, refs and revisions. Nothing in this layer decodes a tensor."""
