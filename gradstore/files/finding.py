"""Decide which of the given paths make one checkpoint, and in which order the checkpoints follow each other."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from gradstore.errors import InvalidInputError
from gradstore.files.folders import STEP_NAME, WEIGHT_SUFFIXES, checkpoints_in, step_of
from gradstore.files.inputs import Checkpoint, FilePath, InputFile
from gradstore.files.kinds import tensor_kind
from gradstore.files.loading import read_contents
from gradstore.files.shards import INDEX_SUFFIX, Shards, without_rank

_BARE_NUMBER = re.compile("^[0-9]+/")  # such a folder may be a step, as Orbax names them, or a seed or a rank


def find_checkpoints(paths: Iterable[FilePath], store_path: FilePath) -> list[Checkpoint]:
    """The checkpoints that `paths` name, in the order in which they are to be stored. Reads only headers."""
    named, shards = list(map(_checked_path, paths)), Shards()
    if not named:
        raise InvalidInputError("name a file or folder to store")
    checkpoints, store_folder = [], os.path.realpath(os.path.expanduser(store_path))
    if _is_folder_listing(named):
        files = {path.name: InputFile(path) for path in sorted(named)}
        checkpoints.append(Checkpoint(named[0].parent, files, is_folder=True, step=step_of(named[0].parent)))
    else:
        groups: dict[object, list[Path]] = defaultdict(list)
        for position, path in enumerate(named):
            groups[shards.family(path) or position].append(path)
        for group in groups.values():
            checkpoints += checkpoints_in(group[0], store_folder) if os.path.isdir(group[0]) else [_of_files(group)]
    shards.warn_of_missing({Path(file.path): None for each in checkpoints for file in each.files.values()})
    for checkpoint in checkpoints:
        _warn_of_steps_in_one_version(checkpoint)
    _warn_of_parts_as_steps(checkpoints)
    return _in_order(checkpoints)


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInputError(f"expected the path of a file or folder, not {path!r:.80}")
    return Path(os.path.expanduser(path))


def _is_folder_listing(paths: list[Path]) -> bool:
    """Whether these are files of one folder with a JSON file among them, as `model/*` gives them."""
    has_json = any(path.suffix == ".json" and not path.name.endswith(INDEX_SUFFIX) for path in paths)
    return (
        has_json and len(paths) > 1 and all(path.parent == paths[0].parent and os.path.isfile(path) for path in paths)
    )


def _of_files(paths: list[Path]) -> Checkpoint:
    """One file, or the shards of one checkpoint."""
    first, keys = paths[0], set[object]()
    if any(path.suffix == ".distcp" for path in paths):
        files = {path.name: InputFile(path) for path in (*paths, *first.parent.glob("*.metadata"))}
        if missing := sorted(path.name for path in first.parent.glob("*.distcp") if path.name not in files):
            raise InvalidInputError(f"{first} is part of a distributed checkpoint with {missing[0]}; put their folder")
        if not any(name.endswith(".metadata") for name in files):
            raise InvalidInputError(f"{first} is part of a distributed checkpoint, and the file .metadata is missing")
        keys.add(".distcp")
    else:
        files = {path.name: InputFile(path) for path in paths}
        for name, file in files.items():
            if not name.endswith(INDEX_SUFFIX) or len(files) == 1:
                tree = read_contents(file, tensor_kind(file)).tree  # a file that was named must hold tensors
                keys |= set(tree if isinstance(tree, dict) else ())
    return Checkpoint(first, dict(sorted(files.items())), is_folder=len(files) > 1, keys=keys)


def _warn_of_parts_as_steps(checkpoints: list[Checkpoint]) -> None:
    for before, after in pairwise(checkpoints):
        if before.keys and after.keys and before.keys.isdisjoint(after.keys):
            sign = "have no name in common"
        elif before.path != after.path and without_rank(str(before.path)) == without_rank(str(after.path)):
            sign = "differ only in their rank"
        else:
            continue
        warnings.warn(
            f"{before.path} and {after.path} {sign}, and are stored as two steps; "
            "if they are parts of one checkpoint, put their folder",
            stacklevel=1,
        )
        return


def _warn_of_steps_in_one_version(checkpoint: Checkpoint) -> None:
    steps = {}
    for name in checkpoint.files:
        numbers = _BARE_NUMBER.findall(name) or (name.endswith(WEIGHT_SUFFIXES) and STEP_NAME.findall(name))
        if numbers:  # there may be several, as in Lightning's epoch=0-step=100.ckpt
            steps[tuple(numbers)] = name
    if len(steps) > 1:
        first, second, *_ = steps.values()
        warnings.warn(
            f"{checkpoint.path} is stored as one version, though {first} and {second} look like steps; "
            "to store a run, name each step",
            stacklevel=1,
        )


def _in_order(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Numbered folders are sorted, since their numbers become their steps. Everything else keeps its position."""
    numbered = sorted((each for each in checkpoints if each.step is not None), key=lambda each: each.step or 0)
    for first, second in pairwise(numbered):
        if first.step == second.step:
            raise InvalidInputError(f"{first.path} and {second.path} are both step {first.step}; give each a ref")
    remaining = iter(numbered)
    ordered = [each if each.step is None else next(remaining) for each in checkpoints]
    if ordered != checkpoints:
        warnings.warn("the folders are stored in the order of their numbers, not in the order given", stacklevel=1)
    for before, after in pairwise(each.path for each in ordered if each.step is None):
        (text, numbers), (next_text, next_numbers) = _split_numbers(before), _split_numbers(after)
        if text == next_text and numbers > next_numbers:
            message = f"{before} is stored before {after}: the order given contradicts their numbers"
            warnings.warn(f"{message}; `ls -v` sorts names by number", stacklevel=1)
            break
    return ordered


def _split_numbers(path: Path) -> tuple[list[str], list[int]]:
    parts = re.split("([0-9]+)", str(path))
    return parts[::2], list(map(int, parts[1::2]))
