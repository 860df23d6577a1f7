"""Blocks and refs on other machines: in a bucket, a shared folder or a Kubo (IPFS) node."""
