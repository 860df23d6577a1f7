"""A remote on a Kubo node. A ref names a manifest, and a pin that keeps its blocks from the node's gc.

A whole history is pinned by its manifest. One with links that lead nowhere cannot be, so *keepers* list its blocks as
raw ones: the node stores blocks by their hashes alone, and does not look inside those.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.batch import node_block
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.kubo import ANSWER_SECONDS, PIN_SECONDS, Files, Kubo
from gradstore.blocks.remote.reflog import RefLog
from gradstore.errors import InvalidInputError, NotFoundError, parsing, typed
from gradstore.history.walk import Progress
from gradstore.ipld.link import Block, Link
from gradstore.runtime.threads import overlapped
from gradstore.transfer.foreign import Manifested
from gradstore.transfer.manifest import Manifest
from gradstore.transfer.remote import Remote, RemoteRef, Shipment
from gradstore.transfer.report import Tally

PART_BYTES = 16 << 20
LINK_COST = 1 << 10  # counted for each block of a part, so that its keeper fits in a block
PROBED_BYTES = 1 << 14
KEEPER_LINKS = 1 << 14


class Ipfs(Manifested, Remote):
    def __init__(self, kubo: Kubo, root: Link | None) -> None:
        """With `root`, it has just the refs and heads of that manifest."""
        self._kubo, self._root, self._log = kubo, root, RefLog(Files(kubo))
        super().__init__(kubo.where)

    def forget(self) -> None:
        super().forget()
        self._manifests: dict[Link, Manifest] = {}
        if self._root and self._root.is_node and not self.has(self._root):
            raise NotFoundError(f"{self.where} cannot find {self._root}")
        if self._root:
            self._manifest(self._root)

    def close(self) -> None:
        super().close()
        self._kubo.close()

    def read_block(self, link: Link) -> memoryview:
        return self._kubo.get(link)

    def size(self, link: Link) -> int | None:
        try:
            return len(self.get(link))
        except BadBlockError as error:
            if error.args[1].startswith("damaged"):
                raise
            return None

    def fetch(self, links: Iterable[Link]) -> Iterator[Block]:
        return overlapped(lambda link: (link, self.read_block(link)), links)

    def names(self) -> list[str]:
        return list(self._manifest(self._root).refs) if self._root else self._log.names()

    def tip(self, name: str) -> Link | None:
        return self._manifest(self._root).refs.get(name) if self._root else super().tip(name)

    def ref(self, name: str) -> RemoteRef | None:
        if self._root:
            raise InvalidInputError(f"{self._root} names a history that cannot change; push to the node, without a CID")
        if not (entry := self._log.read(name)):
            return None
        with parsing("the ref", repr(name), "of", self.where):
            manifest = self._manifest(typed(entry.value["manifest"], Link))
            tip, _ = manifest.refs[name], typed(entry.value["pin"], Link)
        return RemoteRef(tip, {link: self.outlines[link] for link in manifest.outlines}, entry)

    def expired(self, ref: RemoteRef) -> set[Link]:
        return set(self._manifest(ref.entry.value["manifest"]).expired)

    def confirm(self, name: str, ref: RemoteRef, tally: Tally) -> None:
        self._log.publish(name)
        tally.roots.append(ref.entry.value["manifest"])

    def send(self, shipment: Shipment, tally: Tally, progress: Progress) -> bool:
        cargo, name, was, expired = shipment.cargo, shipment.name, shipment.was, shipment.expired
        own = Manifest({name: shipment.tip}, (), sorted(expired), sorted(cargo.outlines)).blocks()
        manifest, pins = next(iter(own)), self._send_parts(shipment, tally, progress)
        pins.append(self._keep(name, [], {**own, **cargo.outlines}))
        root, earlier = manifest, [was.entry.value["pin"]] if was else []
        if expired or cargo.outlines:
            below = earlier
            for start in range(0, len(parts := list(pins)), KEEPER_LINKS):
                pins.append(root := self._keep(name, [*below, *parts[start : start + KEEPER_LINKS]], {}, PIN_SECONDS))
                below = [root]
        self._kubo.pin(root, f"gradstore/{name}")
        has_won = self._log.swap(name, was.entry if was else None, {"manifest": manifest, "pin": root})
        current = self._log.read(name)
        for link in dict.fromkeys([*pins, root, *earlier * has_won]):
            if not current or link != current.value["pin"]:
                self._kubo.unpin(link)
        tally.roots += [manifest] * has_won
        return has_won

    def _send_parts(self, shipment: Shipment, tally: Tally, progress: Progress) -> list[Link]:
        """The keepers, which are pinned, of all the blocks. So an interrupted push has only the rest to send."""
        source, links = shipment.source, [*shipment.cargo.held, *shipment.cargo.versions]
        costs = {link: (source.size(link) or 0) + LINK_COST for link in links}
        parts, keepers, done = packs.grouped([costs], PART_BYTES), [], 0
        sent = overlapped(partial(self._send_part, shipment), parts)
        for part, (keeper, sizes) in zip(parts, sent, strict=True):
            keepers.append(keeper)
            tally.count(sizes)
            progress(done := done + len(part), len(links))
        return keepers

    def _send_part(self, shipment: Shipment, costs: Mapping[Link, int]) -> tuple[Link, list[int]]:
        there = [link for link, cost in costs.items() if cost >= PROBED_BYTES and self._kubo.holds(link)]
        blocks = {link: shipment.source.get(link) for link in costs if link not in there}
        return self._keep(shipment.name, list(map(Link.as_raw, there)), blocks), list(map(len, blocks.values()))

    def _keep(self, name: str, links: list[Link], blocks: Mapping[Link, bytes], seconds: int = ANSWER_SECONDS) -> Link:
        """Add `blocks`, and pin them with all that `links` lead to."""
        keeper, data = node_block({"for": name, "keeps": sorted([*links, *map(Link.as_raw, blocks)])})
        self._kubo.add(keeper, [(keeper, data), *blocks.items()], pin=True, seconds=seconds)
        return keeper

    def _manifest(self, link: Link) -> Manifest:
        if link not in self._manifests:
            self._manifests[link] = self.learn([link])
        return self._manifests[link]
