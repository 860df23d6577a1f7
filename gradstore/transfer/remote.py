"""What a push asks of a remote, and what it hands over."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from gradstore.blocks.database import Database
from gradstore.history.walk import Progress
from gradstore.ipld.link import Link
from gradstore.transfer.foreign import Foreign
from gradstore.transfer.report import Tally
from gradstore.transfer.selection import Cargo


@dataclass(frozen=True, slots=True)
class RemoteRef:
    """What a pusher needs to know of a remote's ref."""

    tip: Link
    outlines: dict[Link, bytes]
    entry: Any
    """The remote's own record of it."""


@dataclass(frozen=True, slots=True)
class Shipment:
    source: Database
    name: str
    tip: Link
    cargo: Cargo
    """Its outlines are all that the ref will have."""
    expired: set[Link]
    """All that the ref will have without their payloads."""
    was: RemoteRef | None
    relative: str | None
    """For a new ref: the remote's ref that is likely to share most of its history."""


class Remote(Foreign):
    """One that can be pushed to."""

    waits = True

    @abstractmethod
    def ref(self, name: str) -> RemoteRef | None: ...

    @abstractmethod
    def expired(self, ref: RemoteRef) -> set[Link]:
        """The versions of its history that came without their payloads."""

    @abstractmethod
    def send(self, shipment: Shipment, tally: Tally, progress: Progress) -> bool:
        """Blocks first, and the ref last. False if another push has moved that meanwhile."""

    @abstractmethod
    def confirm(self, name: str, ref: RemoteRef, tally: Tally) -> None:
        """The ref is where it should be; finish what the push that moved it may have left undone."""

    def tip(self, name: str) -> Link | None:
        return ref.tip if (ref := self.ref(name)) else None
