"""Drop, expire and gc on a remote in a bucket or a shared folder. docs/format.md has the protocol."""
