"""Drop versions, expire payloads and free their blocks. docs/reliability.md explains how writers stay safe."""
