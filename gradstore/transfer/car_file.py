"""A CAR file as a store, to read in place or to repair from."""

from pathlib import Path

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.remote.objects import Folder
from gradstore.blocks.remote.packs import checked
from gradstore.errors import CorruptError, StorageError
from gradstore.ipld import car
from gradstore.ipld.link import Link
from gradstore.transfer.foreign import Manifested


class CarFile(Manifested):
    """Making one reads the file once, to learn where its blocks lie. What is sound in a damaged file can be read."""

    def __init__(self, path: Path) -> None:
        self._folder, self._name = Folder(path.parent), path.name
        self._places: dict[Link, tuple[int, int]] = {}
        self._faults: list[str] = []
        try:
            with open(path, "rb") as file:
                reader = car.Reader(file, str(path))
                try:
                    for link, data, offset, is_damaged in reader:
                        if not is_damaged or link not in self._places:
                            self._places[link] = offset, len(data)
                except CorruptError as error:
                    self._faults.append(str(error))
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror or error}") from error
        super().__init__(str(path))
        self.manifest = self.learn(reader.roots)

    def read_block(self, link: Link) -> memoryview:
        if link not in self._places or (data := self._folder.read(self._name, *self._places[link])) is None:
            raise BadBlockError(link, f"missing from {self.where}")
        return checked(link, data, self.where)

    def size(self, link: Link) -> int | None:
        return self._places[link][1] if link in self._places and link not in self.outlines else None

    def ending_in(self, ending: bytes) -> list[Link]:
        return [link for link in self._places if link.binary.endswith(ending) and self.has(link)]

    def tip(self, name: str) -> Link | None:
        return self.manifest.refs.get(name)

    def names(self) -> list[str]:
        return list(self.manifest.refs)

    def faults(self) -> list[str]:
        return self._faults
