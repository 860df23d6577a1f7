"""The names of a tree's leaves, and choosing among them by name or pattern."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from gradstore.errors import InvalidInputError, NotFoundError

Key = str | int
Path = tuple[Key, ...]


def plain_name(path: Path) -> str:
    return "/".join(map(str, path))


def escaped_name(path: Path) -> str:
    r"""A name that is unique in the tree. An int key is written `#1`, and a str key escapes `\`, `/` and `#`."""
    return "/".join(
        key.replace("\\", "\\\\").replace("/", "\\/").replace("#", "\\#") if isinstance(key, str) else f"#{key}"
        for key in path
    )


def unique_names(paths: Sequence[Path]) -> list[str]:
    """Plain names, escaped where they would collide. The result does not depend on the order of `paths`."""
    names = [str(path[0]) if len(path) == 1 else plain_name(path) for path in paths]
    while len(set(names)) < len(names):
        counts = Counter(names)
        escaped = [escaped_name(path) if counts[name] > 1 else name for name, path in zip(names, paths, strict=True)]
        if escaped == names:
            raise ValueError("two leaves have one path")
        names = escaped
    return names


def patterns_of(names: str | Iterable[str]) -> list[str]:
    """The user's `names=` argument as a list."""
    patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if wrong := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise InvalidInputError(f"names must be strings, not {wrong[0]!r}")
    return patterns


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """`pattern` itself if it is one of the names; otherwise the names that it matches, as in `fnmatch`."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def select(patterns: Iterable[str], names: Collection[str], where: str) -> set[str]:
    """The names that `patterns` match. Each pattern must match something, or a typo would go unnoticed."""
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matches := matching(pattern, names)):
            raise NotFoundError(f"{where} has no tensor that matches {pattern!r:.300}{suggestion(pattern, names)}")
        chosen.update(matches)
    return chosen


def suggestion(wrong: str, names: Collection[str]) -> str:
    """A "did you mean" ending for an error message, or nothing if no name is close."""
    is_quick = len(wrong) <= 300 and len(names) <= 5000  # comparing two names takes quadratic time
    close = get_close_matches(wrong, names, n=1) if is_quick else []
    return f"; did you mean {close[0]!r}?" if close else ""
