"""A remote on a Kubo (IPFS) node. Each ref names a manifest, and a pin that protects its blocks from Kubo's gc.

A complete history is pinned through its manifest. A partial or expired history has dangling links, so Kubo cannot pin
it recursively. It is pinned through *keeper* nodes instead, which link to each block as a raw block: Kubo stores blocks
by hash alone, and does not follow links inside raw blocks.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from gradstore.blocks.database import BadBlockError
from gradstore.blocks.lmdb.batch import node_block
from gradstore.blocks.remote import packs
from gradstore.blocks.remote.kubo import ANSWER_SECONDS, PIN_SECONDS, Kubo, KuboFiles
from gradstore.blocks.remote.reflog import RefLog
from gradstore.errors import InvalidInputError, NotFoundError, parsing, typed
from gradstore.history.walk import Progress
from gradstore.ipld.link import Block, Link
from gradstore.runtime.threads import overlapped
from gradstore.transfer.external import RefPush, Remote, RemoteRef
from gradstore.transfer.manifest import Manifest, ManifestDatabase
from gradstore.transfer.report import Totals

PART_BYTES = 16 << 20
LINK_COST = 1 << 10  # added to each block's size when forming parts, so that a part's keeper fits in one block
PROBED_BYTES = 1 << 14  # sending a smaller block again is as fast as asking whether Kubo has it
KEEPER_LINKS = 1 << 14


class IpfsRemote(ManifestDatabase, Remote):
    def __init__(self, kubo: Kubo, root: Link | None) -> None:
        """With `root`, the remote is read-only and has only the refs and heads of that manifest."""
        self._kubo, self._root, self._log = kubo, root, RefLog(KuboFiles(kubo))
        super().__init__(kubo.where)

    def reset(self) -> None:
        super().reset()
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

    def ref_names(self) -> list[str]:
        return super().ref_names() if self._root else self._log.names()

    def tip(self, name: str) -> Link | None:
        return super().tip(name) if self._root else Remote.tip(self, name)

    def read_ref(self, name: str) -> RemoteRef | None:
        if self._root:
            raise InvalidInputError(f"{self._root} names a history that cannot change; push to the node, without a CID")
        if not (update := self._log.read(name)):
            return None
        with parsing("the ref", repr(name), "of", self.where):
            manifest = self._manifest(typed(update.value["manifest"], Link))
            tip, _ = manifest.refs[name], typed(update.value["pin"], Link)
        return RemoteRef(tip, {link: self.outlines[link] for link in manifest.outlines}, update)

    def expired_versions(self, ref: RemoteRef) -> set[Link]:
        return set(self._manifest(ref.update.value["manifest"]).expired)

    def confirm(self, ref: RemoteRef, totals: Totals) -> None:
        self._log.publish(ref.update.name)
        totals.roots.append(ref.update.value["manifest"])

    def send(self, push: RefPush, totals: Totals, progress: Progress) -> bool:
        name, old, outlines = push.name, push.old, push.outgoing.outlines
        blocks = Manifest({name: push.tip}, (), sorted(push.expired), sorted(outlines)).to_blocks()
        root = manifest = next(iter(blocks))
        keepers = [*self._send_parts(push, totals, progress), self._add_keeper(name, [], {**blocks, **outlines})]
        old_pins = [old.update.value["pin"]] if old else []
        if push.expired or outlines:  # pin a chain of keepers, which leads to the new keepers and the previous pin
            previous, parts = old_pins, list(keepers)
            for start in range(0, len(parts), KEEPER_LINKS):
                root = self._add_keeper(name, [*previous, *parts[start : start + KEEPER_LINKS]], {}, PIN_SECONDS)
                keepers.append(root)
                previous = [root]
        self._kubo.pin(root, f"gradstore/{name}")
        has_won = self._log.swap(name, old.update if old else None, {"manifest": manifest, "pin": root})
        current = self._log.read(name)
        for link in dict.fromkeys([*keepers, root, *(old_pins if has_won else [])]):
            if not current or link != current.value["pin"]:
                self._kubo.unpin(link)
        if has_won:
            totals.roots.append(manifest)
        return has_won

    def _send_parts(self, push: RefPush, totals: Totals, progress: Progress) -> list[Link]:
        """Upload the blocks in parts, and return each part's keeper. Pinning those lets an interrupted push resume."""
        links = [*push.outgoing.blocks, *push.outgoing.versions]
        costs = {link: (push.source.size(link) or 0) + LINK_COST for link in links}
        parts, keepers, done = packs.group([costs], PART_BYTES), [], 0
        for part, (keeper, sizes) in zip(parts, overlapped(partial(self._send_part, push), parts), strict=True):
            keepers.append(keeper)
            totals.add_blocks(sizes)
            progress(done := done + len(part), len(links))
        return keepers

    def _send_part(self, push: RefPush, costs: Mapping[Link, int]) -> tuple[Link, list[int]]:
        """Return the part's keeper, and the sizes of the blocks that had to be sent."""
        present = [link for link, cost in costs.items() if cost >= PROBED_BYTES and self._kubo.has(link)]
        blocks = {link: push.source.get(link) for link in costs if link not in present}
        return self._add_keeper(push.name, list(map(Link.as_raw, present)), blocks), list(map(len, blocks.values()))

    def _add_keeper(
        self, name: str, links: list[Link], blocks: Mapping[Link, bytes], seconds: int = ANSWER_SECONDS
    ) -> Link:
        """Upload `blocks` with a pinned keeper that links to them and to `links`."""
        keeper, data = node_block({"for": name, "keeps": sorted([*links, *map(Link.as_raw, blocks)])})
        self._kubo.add(keeper, [(keeper, data), *blocks.items()], seconds)
        return keeper

    def _manifest(self, link: Link) -> Manifest:
        if link not in self._manifests:
            self._manifests[link] = self.load_manifest([link])
        return self._manifests[link]
