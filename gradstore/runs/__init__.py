"""What a recorded run looks like in a store. docs/format.md specifies it."""
