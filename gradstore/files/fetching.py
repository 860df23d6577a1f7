"""Write a version to a file or a folder, a tensor at a time."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradstore.errors import InvalidInputError, StorageError
from gradstore.files.archives import update_checksums
from gradstore.files.inputs import FilePath
from gradstore.files.layout import ATTACHMENT, Layout, is_file_suffix
from gradstore.files.saving import check_file_path, is_metadata, kind_of_suffix, kind_to_write, save
from gradstore.history.node import Node
from gradstore.history.revisions import Revision, label, resolve
from gradstore.history.version import Version
from gradstore.history.walk import Progress, check_progress
from gradstore.runtime.disk import replacing, sync, temp_beside
from gradstore.store import Store, context_of
from gradstore.tensorlogic.context import Context
from gradstore.tensorlogic.get import streamed_leaves


def get(
    store: Store,
    revision: Revision,
    path: FilePath,
    *,
    names: str | Iterable[str] | None = None,
    attachment: str | None = None,
    approximate: bool = False,
    progress: Progress | None = None,
) -> list[str]:
    """Write a version to a folder or a file, whole or not at all.

    What `files.put` stored comes back byte for byte, unless its codec was lossy: a folder as the folder `path`, which
    must be new or empty, and a safetensors or `torch.save` file if `path` has a suffix of its format. A `path` that has
    the name of one file of a stored folder gets that file. A final slash always asks for a folder.

    In every other case the value is converted as by `save`, after the options of `Store.get` are applied. Returns the
    names of the scalars that the format could not hold. `progress` gets the bytes written and their total, unless the
    value is converted.

    Raises the errors of `Store.get` and of `save`, and InvalidInputError for a folder that is not empty.

        files.get(store, "run@500", "checkpoint-500/")
    """
    context, progress, where = context_of(store), check_progress(progress), label(revision)
    node, target = resolve(context.database, revision), Path(os.path.expanduser(path))
    is_whole = ATTACHMENT in node.attachments and names is None and attachment is None
    layout = Layout(streamed_leaves(context, node, where, None, ATTACHMENT), where) if is_whole else None
    is_folder = os.fspath(path).endswith("/") or os.path.isdir(target)
    if layout and not is_folder and (name := _file_for(layout, target)):
        check_file_path(path)
        with replacing(path) as partial:
            _write_files(context, node, where, layout, {name: partial}, progress)
    elif layout and (is_folder or _names_the_folder(layout, target)):
        with _new_folder(target) as partial:
            for name in [*layout.empty_folders, *map(os.path.dirname, layout.files)]:
                (partial / name).mkdir(parents=True, exist_ok=True)
            _write_files(context, node, where, layout, {name: partial / name for name in layout.files}, progress)
    elif is_folder:
        cause = "a part of a version" if ATTACHMENT in node.attachments else f"{where}, which holds only its tensors,"
        raise InvalidInputError(f"{cause} cannot be written as a folder; name a file, such as {target / 'x.pt'}")
    else:
        framework = "torch" if kind_to_write(path) == "pt" else "numpy"
        if node.tape_attachments and attachment is None:  # a tape rebuilds all of its gradients at once
            value = store.get(node.link.cid(), names=names, framework=framework, approximate=approximate)  # type: ignore[arg-type]
        else:
            leaves = streamed_leaves(context, node, where, names, attachment)
            value = node.content(attachment, where).schema.build(leaves)
        metadata = Version(node).meta.get("safetensors")
        return save(value, path, metadata=metadata if is_metadata(metadata) else None)
    return []


def _names_the_folder(layout: Layout, target: Path) -> bool:
    """Whether a name without a final slash asks for the stored folder, and not for a converted file."""
    if layout.is_folder and is_file_suffix(target.suffix) and target.suffix != layout.suffix:
        if kind_of_suffix(target):
            return False
        raise InvalidInputError(
            f"the stored folder has no file {target.name} at its top, and {target.suffix} is not a format that "
            f"gradstore writes; for the whole folder, write {target}/"
        )
    return layout.is_folder


def _file_for(layout: Layout, target: Path) -> str | None:
    """The stored file that `target` asks for, if any."""
    if layout.is_folder:
        return target.name if target.name in layout.files else None
    [(name, file)] = layout.files.items()
    kind = kind_of_suffix(target)
    has_same_suffix = target.suffix == Path(name).suffix and kind in (None, "pt")  # a .bin can be of any format
    return name if kind == file.kind or has_same_suffix else None


def _write_files(
    context: Context, node: Node, where: str, layout: Layout, paths: dict[str, Path], progress: Progress
) -> None:
    tensors = streamed_leaves(context, node, where, None, None)
    is_lossy = any(node.value.entry(array).loss for array in range(len(node.value.schema.arrays)))
    done, total = 0, sum(layout.files[name].size for name in paths)

    def on_write(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    for name, path in paths.items():
        layout.write(name, tensors, path, on_write)
        if is_lossy and layout.files[name].kind in ("pt", "npz") and path.is_file():
            update_checksums(path)


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `target` if the block raises no error."""
    try:
        real = Path(os.path.realpath(target))
        if real.exists() and (not real.is_dir() or any(real.iterdir())):
            raise InvalidInputError(f"{target} exists and is not an empty folder; name a new folder")
        if os.path.ismount(real) or real == Path.cwd():
            raise InvalidInputError(f"{target} is the current folder or a mount point; name a new folder inside it")
        top = next(folder for folder in (real, *real.parents) if folder.parent.exists())
        with temp_beside(top) as partial:
            try:
                partial.mkdir()
                yield partial
                for written in (*partial.rglob("*"), partial):
                    sync(written)
                real.parent.mkdir(parents=True, exist_ok=True)
                partial.rename(real)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        for folder in real.parents[: len(real.parts) - len(top.parts) + 1]:
            sync(folder)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error}") from error
