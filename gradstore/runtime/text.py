"""Format values for messages. Names and meta come from whoever wrote the store, so they are never trusted."""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Escape terminal control codes, line breaks, text-direction characters and lone surrogates."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(value: Any) -> str:
    """Like `str`, but bytes are shown in hex, and so are integers that Python refuses to print in decimal."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, bytes):
        return value.hex()
    return hex(value) if isinstance(value, int) and value.bit_length() > 4096 else str(value)


def listed(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(text: str, most: int) -> str:
    """Cut a name to `most` characters. More of its end is kept, since that is where layers' names differ."""
    return text if len(text) <= most else f"{text[: most // 3]}...{text[most // 3 + 3 - most :]}"


def size(count: int) -> str:
    power = min(len(str(count)) - 1, 15) // 3
    return f"{count / 1000**power:.1f} {'kMGTP'[power - 1]}B" if power else f"{count} B"


def share(stored: int, raw: int) -> str:
    return f"{stored / raw:.1%}" if raw else "-"
