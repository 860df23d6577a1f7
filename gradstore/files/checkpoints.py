"""Read the files of one checkpoint as the value, layout and meta of a version."""

import json
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gradstore.errors import CorruptError, InvalidInputError, LimitError
from gradstore.files import layout
from gradstore.files.archives import check_checksums
from gradstore.files.distributed import Item, read_distcp, read_metadata
from gradstore.files.inputs import Checkpoint, FileTensor
from gradstore.files.kinds import TENSOR_KINDS, kind_of, tensor_kind
from gradstore.files.loading import Contents, read_contents
from gradstore.files.shards import Shards
from gradstore.history.meta import MAX_META_BYTES
from gradstore.runtime.text import listed
from gradstore.values.tree import flatten

_DISTRIBUTED = "distcp"
_MODEL_NAMES = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model", _DISTRIBUTED)


class VersionParts(NamedTuple):
    value: Any
    attachments: dict[str, Any]
    meta: dict[str, Any]


def read_checkpoint(checkpoint: Checkpoint) -> VersionParts:
    if checkpoint.is_folder:
        contents, kinds = _read_folder(checkpoint)
    else:
        [(name, file)] = checkpoint.files.items()
        kinds = {name: tensor_kind(file)}
        contents = read_contents(file, kinds[name])
        if kinds[name] in ("npy", "npz"):  # these hold nothing but their arrays
            return VersionParts(contents.tree, {}, {})
        if contents.unknown:
            warnings.warn(
                f"{file.path} holds {listed(sorted(contents.unknown)):.300}, which gradstore does not load or run; "
                "the file comes back unchanged",
                stacklevel=1,
            )
    attachments = {layout.ATTACHMENT: layout.describe(contents.tree, checkpoint, kinds)}
    fits_meta = contents.metadata and len(json.dumps(contents.metadata)) < MAX_META_BYTES // 2
    return VersionParts(contents.tree, attachments, {"safetensors": contents.metadata} if fits_meta else {})


def _read_folder(checkpoint: Checkpoint) -> tuple[Contents, dict[str, str]]:
    """Returns the kind of each file too. A file that cannot be read as tensors has the kind "bytes"."""
    kinds, shards = dict.fromkeys(checkpoint.files, "bytes"), Shards()
    families: dict[str, dict[str, Contents]] = defaultdict(dict)
    items: dict[str, dict[str, list[Item]]] = {}  # of the distributed checkpoint in each folder
    for name, file in checkpoint.files.items():
        folder, base = posixpath.dirname(name), shards.whole_name(Path(file.path))
        try:
            if (kind := kind_of(file)) == "distcp":
                if folder not in items:
                    items[folder] = _distributed_items(checkpoint, folder)
                contents, base = Contents(read_distcp(file, items[folder]), set(), {}), _DISTRIBUTED
            elif kind in TENSOR_KINDS:
                if kind == "npz":  # or damage would show only while an array is encoded, and end the whole put
                    check_checksums(file, kind)
                contents = read_contents(file, kind)
            else:
                if kind.startswith("a Git LFS"):
                    warnings.warn(f"{file.path} is only {kind}", stacklevel=1)
                continue
            tensors = flatten(contents.tree, file.path).tensors
        except (CorruptError, InvalidInputError, LimitError) as error:
            warnings.warn(f"{error} (it is kept as bytes)", stacklevel=1)
            continue
        kinds[name] = kind
        # A file whose tensors have no extent, such as a compressed one, would be stored twice.
        if any(isinstance(tensor, FileTensor) and any(tensor.extents) for tensor in tensors):
            families[posixpath.join(folder, base)][name] = contents
    return _as_one_value(families), kinds


def _as_one_value(families: Mapping[str, dict[str, Contents]]) -> Contents:
    """The model's tensors go under their own names, and each other file's tree under the file's name.

    `families` has the shards of each file, by the name of the unsplit file. They are joined if their keys allow it.
    """
    trees: dict[str, Contents] = {}
    for whole, shards in families.items():
        joined = _joined(list(shards.values()))
        trees |= {whole: joined} if joined else shards
    value = {name: contents.tree for name, contents in trees.items()}
    models = [name for wanted in _MODEL_NAMES for name in trees if name.rsplit(".", 1)[0] == wanted]
    for name in models[:1] or (trees if len(trees) == 1 else ()):
        others = {other: tree for other, tree in value.items() if other != name}
        if joined := _joined([trees[name], Contents(others, set(), {})]):
            return joined
    return Contents(value, set(), {})


def _distributed_items(checkpoint: Checkpoint, folder: str) -> dict[str, list[Item]]:
    files = {
        posixpath.basename(name): file for name, file in checkpoint.files.items() if posixpath.dirname(name) == folder
    }
    items = read_metadata([file for name, file in files.items() if name.endswith(".metadata")])
    if missing := sorted(items.keys() - files.keys()):
        warnings.warn(f"the distributed checkpoint in {checkpoint.path} lacks {listed(missing):.300}", stacklevel=1)
    return items


def _joined(parts: list[Contents]) -> Contents | None:
    """One dict with the entries of all parts. None if one is no dict, or if two have the same key."""
    if not all(isinstance(part.tree, dict) for part in parts):
        return None
    tree = {key: child for part in parts for key, child in part.tree.items()}
    return Contents(tree, set(), parts[0].metadata) if len(tree) == sum(len(part.tree) for part in parts) else None
