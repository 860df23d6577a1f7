"""Find the tensors in the .distcp files of a checkpoint that `torch.distributed.checkpoint` wrote.

Such a file is a series of `torch.save` archives. Only the pickle in `.metadata` says where each lies and what it is.
"""

import os
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from gradstore.errors import InvalidInputError
from gradstore.files.inputs import InputFile
from gradstore.files.kinds import is_safetensors
from gradstore.files.pickles import unpickle
from gradstore.files.torch_save import read_torch_save


class Item(NamedTuple):
    """A tensor, one rank's part of a tensor, or another entry of the state dict."""

    name: str
    offset: int
    size: int
    is_transformed: bool


def read_metadata(files: list[InputFile]) -> dict[str, list[Item]]:
    """The items of each .distcp file, by name. A part of a tensor is named for its corner, as in "fc.weight@8,0"."""
    found = []
    for file in files:  # there is one for each rank if the ranks saved without collectives
        with file.parse("metadata") as stream:
            for index, place in unpickle(stream).state["storage_data"].items():
                corner = index.state["offset"].args[0] if index.state.get("offset") else ()
                path, offset, size = (place.state[key] for key in ("relative_path", "offset", "length"))
                item = Item(
                    str(index.state["fqn"]), int(offset), int(size), bool(place.state.get("transform_descriptors"))
                )
                found.append((str(path), ",".join(map(str, corner)), item))
    parts, items = Counter(item.name for _, _, item in found), defaultdict(list)
    for path, corner, item in found:
        items[path].append(item._replace(name=f"{item.name}@{corner}") if parts[item.name] > 1 else item)
    return items


def read_distcp(file: InputFile, items: dict[str, list[Item]]) -> dict[str, Any]:
    own = items.get(os.path.basename(file.path), [])
    if file.size and not own:
        raise InvalidInputError(f"{file.path} is part of a distributed checkpoint, but no .metadata beside it lists it")
    if any(item.is_transformed for item in own):
        raise InvalidInputError(f"{file.path} was compressed or encrypted by an extension")
    with file.parse("distcp") as stream:
        for item in own:
            stream.seek(item.offset)
            if is_safetensors(stream.read(9)):
                raise InvalidInputError(f"{file.path} was written with serialization_format=SAFETENSORS")
    return {item.name: read_torch_save(file, item.offset, item.size)[0] for item in own}
