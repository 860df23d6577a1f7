"""Recognize the files that are parts of one checkpoint, from their names and from the index beside them."""

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

INDEX_SUFFIX = ".index.json"

_NUMBERED = re.compile(r"(?<!epoch)(?<!step)(?<!iter)[-_.]\d+[-_]of[-_](\d+)(?=\.|$)")
_RANK = re.compile(r"(?i)((?<![a-z])(?:rank|shard)[-_]?|^consolidated\.)\d+")


def without_rank(name: str) -> str:
    return _RANK.sub(r"\1", name)


class Shards:
    """Reads the indexes of each folder once."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, str]] = {}

    def whole_name(self, path: Path) -> str:
        """The name of the unsplit file, such as "model.safetensors" for "model-00001-of-00004.safetensors"."""
        return self._indexed(path.parent).get(path.name) or _NUMBERED.sub("", path.name)

    def family(self, path: Path) -> tuple[str, str] | None:
        """What the shards, or the ranks' files, of one checkpoint have in common. None for any other path."""
        if path.suffix == ".distcp" or path.name.endswith(".metadata"):
            name = ".distcp"
        else:
            name = without_rank(self.whole_name(path).removesuffix(INDEX_SUFFIX))
        return None if name == path.name or os.path.isdir(path) else (os.path.abspath(path.parent), name)

    def warn_of_missing(self, paths: Iterable[Path]) -> None:
        found = defaultdict(list)
        for path in paths:
            found[path.parent / self.whole_name(path)].append(path.name)
        for whole, names in found.items():
            numbered = _NUMBERED.search(names[0])
            total = int(numbered[1]) if numbered else list(self._indexed(whole.parent).values()).count(whole.name)
            if len(names) < total and whole.name not in names:
                warnings.warn(f"storing only {len(names)} of the {total} shards of {whole}", stacklevel=1)

    def _indexed(self, folder: Path) -> dict[str, str]:
        """For each shard that an index in the folder lists, the name of the unsplit file."""
        if folder not in self._indexes:
            shards = self._indexes[folder] = {}
            with suppress(OSError):
                for index in sorted(filter(Path.is_file, folder.glob(f"*{INDEX_SUFFIX}"))):
                    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                        names = json.loads(index.read_bytes())["weight_map"].values()
                        shards |= dict.fromkeys(names, index.name.removesuffix(INDEX_SUFFIX))
        return self._indexes[folder]
