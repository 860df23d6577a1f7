"""A reader written from docs/format.md in plain NumPy. It shares no code with the package."""
