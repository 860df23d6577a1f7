"""The generations of a remote. Each gc that deletes objects starts one, by creating the object `gc/N`.

An object's name depends on the generation in which it was written. So a name that a gc has chosen to delete is never
written again, and a delete that arrives late can do no harm. docs/format.md has the whole protocol.
"""

from collections.abc import Iterable

from blake3 import blake3

from gradstore.blocks.records import CHECK_BYTES, seal
from gradstore.blocks.remote.objects import Objects
from gradstore.errors import CorruptError

NAME_BYTES = 16

_SEAL_KEY = b"gc"


def content_name(data: bytes | memoryview, generation: int = 0) -> bytes:
    """The name of a segment or a list of expired versions: the hash of its bytes, followed by its generation."""
    return blake3(data).digest(NAME_BYTES) + generation_bytes(generation)


def generation_bytes(generation: int) -> bytes:
    return generation.to_bytes((generation.bit_length() + 7) // 8, "little")


def current_generation(objects: Objects) -> int:
    return max((int(name) for name in objects.names("gc") if name.isascii() and name.isdigit()), default=0)


def start_generation(objects: Objects, generation: int, condemned: Iterable[bytes]) -> bool:
    """Announce a gc that may delete the packs with those names. Return False if another gc has taken the number."""
    return objects.create(f"gc/{generation}", seal(_SEAL_KEY, b"".join(sorted(condemned))))


def condemned_packs(objects: Objects, after: int, last: int) -> set[bytes]:
    """The packs that may have been deleted by the gcs that started the generations from `after + 1` to `last`."""
    names: set[bytes] = set()
    for generation in range(after + 1, last + 1):
        sealed = bytes(objects.read(f"gc/{generation}") or b"")
        if seal(_SEAL_KEY, data := sealed[:-CHECK_BYTES]) != sealed:
            raise CorruptError(f"gc/{generation} in {objects.where} is lost or damaged; try again")
        names.update(data[at : at + NAME_BYTES] for at in range(0, len(data), NAME_BYTES))
    return names
