"""List a folder as one checkpoint or, if it holds numbered folders, as the checkpoints of a run."""

import os
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from gradstore.errors import CorruptError, InvalidInputError, LimitError
from gradstore.files.inputs import Checkpoint, InputFile, reading
from gradstore.files.kinds import tensor_kind
from gradstore.files.loading import read_contents
from gradstore.runtime.text import listed

STEP_NAME = re.compile(r"(?i)(checkpoint|ckpt|step|global_step|iter|iteration|epoch)[-_=]?([0-9]+)")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".pth.tar", ".pt.tar", ".npz")
_WRITTEN_LAST = ("trainer_state.json", ".metadata")  # by the Trainer, and by torch.distributed.checkpoint


def checkpoints_in(folder: Path, store_folder: str) -> list[Checkpoint]:
    """`store_folder` is the real path of the store, which is left out if it lies inside `folder`."""
    if os.path.realpath(folder) == store_folder:
        raise InvalidInputError(f"the folder {folder} is the store itself")
    with reading(folder):
        entries = [entry for entry in sorted(folder.iterdir()) if os.path.realpath(entry) != store_folder]
    steps = _step_folders(folder, entries)
    found = sorted((_listed(each, store_folder) for each in steps or [folder]), key=lambda each: each.step or 0)
    if not (run := [each for each in found if each.files]):
        raise InvalidInputError(f"the folder {folder} holds no files" + " in its checkpoints" * bool(steps))
    if steps and (others := [entry.name for entry in entries if entry not in steps]):
        message = f"only the numbered checkpoints in {folder} are stored, and not {listed(others, 8)}"
        warnings.warn(f"{message}; to store those too, name them in another put", stacklevel=1)
    for empty in (each for each in found if not each.files):
        warnings.warn(f"{empty.path} is left out, since it holds no files", stacklevel=1)
    if steps and (_is_unfinished(run[-1], run[-2]) if len(run) > 1 else _is_cut_short(run[0])):
        message = f"{run.pop().path} is left out, since it seems to be unfinished"
        warnings.warn(f"{message}; to store it as it is, name it in another put", stacklevel=1)
    return run


def step_of(folder: Path) -> int | None:
    numbered = STEP_NAME.fullmatch(_own_name(folder))
    return int(numbered[2]) if numbered else None


def _own_name(folder: Path) -> str:
    return os.path.basename(os.path.abspath(folder))  # `folder` may be "."


def _step_folders(folder: Path, entries: list[Path]) -> list[Path]:
    """The entries that are the steps of a run. There are none if `folder` is one checkpoint."""
    series = defaultdict(list)
    for entry in entries:
        if (numbered := STEP_NAME.fullmatch(entry.name)) and os.path.isdir(entry):
            series[numbered[1].lower()].append(entry)
    if "checkpoint" in series:  # a Trainer leaves its final model beside these
        return series["checkpoint"]
    # DeepSpeed writes global_stepN inside a checkpoint.
    is_checkpoint = step_of(folder) is not None or any(entry.name.endswith(WEIGHT_SUFFIXES) for entry in entries)
    return [] if is_checkpoint or len(series) != 1 else series.popitem()[1]


def _listed(folder: Path, store_folder: str) -> Checkpoint:
    """Follows symbolic links, because a snapshot in the Hugging Face cache consists of them."""
    checkpoint = Checkpoint(folder, {}, is_folder=True, step=step_of(folder), suffix=Path(_own_name(folder)).suffix)

    def add(current: Path, ancestors: tuple[str, ...]) -> None:
        with reading(current):
            entries = sorted(current.iterdir())
        if not entries and current != folder:
            checkpoint.empty_folders.append(current.relative_to(folder).as_posix())
        for entry in entries:
            if (real := os.path.realpath(entry)) == store_folder:
                continue
            with reading(entry):
                is_file, is_folder = entry.is_file(), entry.is_dir()
            if is_file:
                checkpoint.files[entry.relative_to(folder).as_posix()] = InputFile(entry)
            elif is_folder and not any(Path(each).is_relative_to(real) for each in ancestors):
                add(entry, (*ancestors, real))
            else:
                warnings.warn(f"{entry} is left out: it is a broken or circular link, a pipe or a device", stacklevel=1)

    add(folder, (os.path.realpath(folder),))
    return checkpoint


def _is_unfinished(newest: Checkpoint, previous: Checkpoint) -> bool:
    """Whether `newest` may still be written. A step is never rewritten, so storing it now would lose the rest."""
    readable, expected = _readable_weights(newest), _readable_weights(previous)
    if any(name in newest.files for name in expected - readable):
        return True
    if last := [name for name in _WRITTEN_LAST if name in previous.files]:
        return not all(name in newest.files and newest.files[name].size for name in last)
    return readable < expected


def _is_cut_short(first: Checkpoint) -> bool:
    """Like `_is_unfinished`, for the first checkpoint of a run, which cannot be compared with an earlier one."""
    try:
        for name, file in first.files.items():
            if name.endswith(WEIGHT_SUFFIXES):
                with suppress(InvalidInputError, LimitError):
                    read_contents(file, tensor_kind(file))
    except CorruptError:
        return True
    has_parts, has_metadata = (any(name.endswith(end) for name in first.files) for end in (".distcp", ".metadata"))
    return has_parts and not has_metadata


def _readable_weights(checkpoint: Checkpoint) -> set[str]:
    names = set()
    for name, file in checkpoint.files.items():
        if name.endswith(WEIGHT_SUFFIXES):
            with suppress(CorruptError, InvalidInputError, LimitError):
                read_contents(file, tensor_kind(file))
                names.add(name)
    return names
