"""Random access to a CAR file, for reading it in place, pulling from it or repairing from it."""

from pathlib import Path

from gradstore.blocks.database import BadBlockError, verify_block
from gradstore.blocks.remote.objects import Folder
from gradstore.errors import CorruptError
from gradstore.ipld import car
from gradstore.ipld.link import Link
from gradstore.transfer.manifest import ManifestDatabase, check_roots


class CarFile(ManifestDatabase):
    """The constructor scans the file once to index its blocks. The intact blocks of a damaged file stay readable."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._folder, self._name = Folder(path.parent), path.name
        self._spans: dict[Link, tuple[int, int]] = {}  # offset and length
        self._faults: list[str] = []
        with open(path, "rb") as file:
            reader = car.Reader(file, self.where)
            check_roots(reader.roots, self.where)
            try:
                for link, data, offset, is_damaged in reader:
                    if not is_damaged or link not in self._spans:
                        self._spans[link] = offset, len(data)
            except CorruptError as error:
                self._faults.append(str(error))
        self.load_manifest(reader.roots)

    def read_block(self, link: Link) -> memoryview:
        if link not in self._spans or (data := self._folder.read(self._name, *self._spans[link])) is None:
            raise BadBlockError(link, f"missing from {self.where}")
        return verify_block(link, data, self.where)

    def size(self, link: Link) -> int | None:
        return self._spans[link][1] if link in self._spans and link not in self.outlines else None

    def ending_in(self, ending: bytes) -> list[Link]:
        return [link for link in self._spans if link.binary.endswith(ending) and self.has(link)]

    def faults(self) -> list[str]:
        return self._faults
