"""Crashes, failing disks, damage and crowds, put to real stores. docs/reliability.md has the results."""
