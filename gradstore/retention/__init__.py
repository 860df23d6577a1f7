"""Let versions and payloads go, and free their blocks. docs/reliability.md says why that is safe beside writers."""
