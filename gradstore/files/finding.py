"""Decide from names which files make one checkpoint, and in which order checkpoints follow each other."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from gradstore.errors import InvalidInputError
from gradstore.files.inputs import FilePath, InputFile, reading
from gradstore.files.kinds import tensor_kind
from gradstore.files.loading import read_contents
from gradstore.files.shards import INDEX_SUFFIX, Shards
from gradstore.runtime.text import listed

_STEP = re.compile(r"(?i)(checkpoint|ckpt|step|global_step|iter|iteration|epoch)[-_=]?([0-9]+)")
_WRITTEN_LAST = ("trainer_state.json", ".metadata")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")


@dataclass
class Checkpoint:
    """The files of one version."""

    path: Path
    """The folder, or the first file."""
    files: dict[str, InputFile] = field(default_factory=dict)
    """By their names in the folder."""
    empty_folders: list[str] | None = None
    """None for a file that is stored by itself."""
    step: int | None = None
    """The number in the folder's name."""
    keys: set[object] = field(default_factory=set)
    """For files that were named directly, the keys at the top of their trees."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def find_checkpoints(paths: Iterable[FilePath], store_path: FilePath) -> list[Checkpoint]:
    """The checkpoints that `paths` name, in the order in which they are to be stored. Reads only headers."""
    named, shards = list(map(_checked_path, paths)), Shards()
    if not named:
        raise InvalidInputError("name a file or folder to store")
    checkpoints, store_folder = [], os.path.realpath(os.path.expanduser(store_path))
    if _is_folder_listing(named):
        files = {path.name: InputFile(path) for path in sorted(named)}
        checkpoints.append(Checkpoint(named[0].parent, files, [], _step_of(named[0].parent)))
    else:
        groups: dict[object, list[Path]] = defaultdict(list)
        for position, path in enumerate(named):
            groups[shards.family(path) or position].append(path)
        for group in groups.values():
            checkpoints += _in_folder(group[0], store_folder) if os.path.isdir(group[0]) else [_of_files(group)]
    shards.warn_of_missing({Path(file.path): None for each in checkpoints for file in each.files.values()})
    for checkpoint in checkpoints:
        _warn_of_steps_in_one_version(checkpoint)
    _warn_of_unrelated(checkpoints)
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
    first, keys = paths[0], set()
    if any(path.suffix == ".distcp" for path in paths):
        expected = {*first.parent.glob("*.distcp"), *first.parent.glob("*.metadata")}
        files = {path.name: InputFile(path) for path in (*paths, *first.parent.glob("*.metadata"))}
        if missing := sorted(path.name for path in expected if path.name not in files):
            raise InvalidInputError(f"{first} is part of a distributed checkpoint with {missing[0]}; put their folder")
        if not any(name.endswith(".metadata") for name in files):
            raise InvalidInputError(f"{first} is part of a distributed checkpoint, and the file .metadata is missing")
    else:
        files = {path.name: InputFile(path) for path in paths}
        for name, file in files.items():
            if not name.endswith(INDEX_SUFFIX) or len(files) == 1:
                tree = read_contents(file, tensor_kind(file)).tree  # a file that was named must hold tensors
                keys |= set(tree if isinstance(tree, dict) else ())
    return Checkpoint(first, dict(sorted(files.items())), None if len(files) == 1 else [], keys=keys)


def _warn_of_unrelated(checkpoints: list[Checkpoint]) -> None:
    for before, after in pairwise(checkpoints):
        if before.keys and after.keys and before.keys.isdisjoint(after.keys):
            warnings.warn(
                f"{before.path} and {after.path} have no name in common, and are stored as two steps; "
                "if they are parts of one checkpoint, put their folder",
                stacklevel=1,
            )
            return


def _in_folder(folder: Path, store_folder: str) -> list[Checkpoint]:
    """The folder as one checkpoint or, if it holds numbered ones, as a run."""
    with reading(folder):
        entries = [entry for entry in sorted(folder.iterdir()) if os.path.realpath(entry) != store_folder]
    series = defaultdict(list)
    for entry in entries:
        if (numbered := _STEP.fullmatch(entry.name)) and os.path.isdir(entry):
            series[numbered[1].lower()].append(entry)
    # A Trainer leaves its final model beside checkpoint-N. But DeepSpeed's global_stepN lies inside one checkpoint.
    if "checkpoint" in series:
        steps = series["checkpoint"]
    elif len(series) == 1 and not any(entry.suffix in _WEIGHT_SUFFIXES for entry in entries):
        [steps] = series.values()
    else:
        return [_of_folder(folder, store_folder)]
    run = sorted((_of_folder(step, store_folder, may_be_empty=True) for step in steps), key=lambda each: each.step or 0)
    if others := [entry.name for entry in entries if entry not in steps]:
        message = f"only the numbered checkpoints in {folder} are stored, and not {listed(others, 8)}"
        warnings.warn(f"{message}; to store those too, name them in another put", stacklevel=1)
    if len(run) > 1 and any(name in run[-2].files and name not in run[-1].files for name in _WRITTEN_LAST):
        warnings.warn(f"{run.pop().path} is left out, since it seems to be unfinished", stacklevel=1)
    for empty in (each for each in run if not each.files):
        warnings.warn(f"{empty.path} is left out, since it holds no files", stacklevel=1)
    if not any(each.files for each in run):
        raise InvalidInputError(f"the checkpoints in the folder {folder} hold no files")
    return [each for each in run if each.files]


def _warn_of_steps_in_one_version(checkpoint: Checkpoint) -> None:
    weights = (name for name in checkpoint.files if name.endswith(_WEIGHT_SUFFIXES))
    steps = {name[: found.end()]: name for name in weights if (found := _STEP.search(name))}
    if len(steps) > 1:
        first, second, *_ = steps.values()
        warnings.warn(
            f"{checkpoint.path} is stored as one version, though {first} and {second} look like steps; "
            "to store a run, name each step",
            stacklevel=1,
        )


def _of_folder(folder: Path, store_folder: str, may_be_empty: bool = False) -> Checkpoint:
    """Follows symbolic links, of which a snapshot in the Hugging Face cache consists."""
    files, empty_folders = {}, []

    def add(current: Path, ancestors: tuple[str, ...]) -> None:
        with reading(current):
            entries = sorted(current.iterdir())
        if not entries and current != folder:
            empty_folders.append(current.relative_to(folder).as_posix())
        for entry in entries:
            if (real := os.path.realpath(entry)) == store_folder:
                continue
            with reading(entry):
                is_file, is_folder = entry.is_file(), entry.is_dir()
            if is_file:
                files[entry.relative_to(folder).as_posix()] = InputFile(entry)
            elif is_folder and not any(Path(each).is_relative_to(real) for each in ancestors):
                add(entry, (*ancestors, real))
            else:
                warnings.warn(f"{entry} is left out: it is a broken or circular link, a pipe or a device", stacklevel=1)

    if os.path.realpath(folder) == store_folder:
        raise InvalidInputError(f"the folder {folder} is the store itself")
    add(folder, (os.path.realpath(folder),))
    if not files and not may_be_empty:
        raise InvalidInputError(f"the folder {folder} holds no files")
    return Checkpoint(folder, files, empty_folders, _step_of(folder))


def _step_of(folder: Path) -> int | None:
    numbered = _STEP.fullmatch(os.path.basename(os.path.abspath(folder)))
    return int(numbered[2]) if numbered else None


def _in_order(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Numbered folders are sorted, since their numbers become their steps. Files keep the order that was given."""
    if any(each.step is None for each in checkpoints):
        for before, after in pairwise(each.path for each in checkpoints):
            (text, numbers), (next_text, next_numbers) = _split_numbers(before), _split_numbers(after)
            if text == next_text and numbers > next_numbers:
                message = f"{before} is stored before {after}: the order given contradicts their numbers"
                warnings.warn(f"{message}; `ls -v` sorts names by number", stacklevel=1)
                break
        return checkpoints
    ordered = sorted(checkpoints, key=lambda each: each.step or 0)
    for first, second in pairwise(ordered):
        if first.step == second.step:
            raise InvalidInputError(f"{first.path} and {second.path} are both step {first.step}; give each a ref")
    if ordered != checkpoints:
        warnings.warn("the folders are stored in the order of their numbers, not in the order given", stacklevel=1)
    return ordered


def _split_numbers(path: Path) -> tuple[list[str], list[int]]:
    parts = re.split("([0-9]+)", str(path))
    return parts[::2], list(map(int, parts[1::2]))
