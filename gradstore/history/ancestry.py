"""Walk and search a version's line of first parents. In a partial history it ends where they are left out."""

from collections.abc import Callable, Iterator

from gradstore.blocks.database import Database, RecordReader
from gradstore.errors import CorruptError
from gradstore.history.node import Node, skip_height
from gradstore.history.version_records import OUTLINES


def line(node: Node | None) -> Iterator[Node]:
    """`node` and its first parents, newest first."""
    while node:
        yield node
        node = node.parent()


def first_height(node: Node) -> int:
    """Of the oldest version on the line of `node`: 0, unless the history is partial."""
    for height in sorted(_heights_left_out(node.database), reverse=True):
        if height < node.height:
            node = _oldest_where(node, lambda each: True, height + 1)
            if not node.parent():
                return node.height
    return 0


def _heights_left_out(database: Database) -> set[int]:
    """From the outlines alone: asking for the versions would send a remote looking for those of other histories."""

    def read(records: RecordReader) -> Iterator[int]:
        for key in records.keys(OUTLINES.prefix):
            if (height := database.parsed.get(key)) is None:
                if not (link := OUTLINES.version_of(key)) or not (outline := records.get(key)):
                    continue
                database.parsed.add(key, height := Node(database, link, outline).height, 0)
            yield height

    return database.records(lambda records: set(read(records)))


def oldest_where(node: Node, holds: Callable[[Node], bool]) -> Node:
    """The oldest version on the line of `node` for which `holds` is true, in O(log n) reads.

    It must hold for `node` and for every version down to the result, and for none below.
    """
    return _oldest_where(node, holds, first_height(node))


def _oldest_where(node: Node, holds: Callable[[Node], bool], lowest: int) -> Node:
    while node.parents and node.height > lowest:
        if node.skip and (not lowest or skip_height(node.height) >= lowest) and holds(far := node.far()):
            node = far
        elif (parent := node.parent()) and holds(parent):
            node = parent
        else:
            break
    return node


def newest_before(node: Node, step: int) -> Node | None:
    """The newest version on the line of `node` with a step below `step`."""
    return node if node.step < step else oldest_where(node, lambda each: each.step >= step).parent()


def at_height(node: Node, height: int) -> Node:
    """The version of that height on the line of `node`, or the nearest to it."""
    return oldest_where(node, lambda each: each.height >= height)


def is_on_line(ancestor: Node, node: Node) -> bool:
    return at_height(node, ancestor.height).link == ancestor.link


def onward(node: Node, height: int = 0) -> Iterator[Node]:
    """The line of `node` from `height` up, oldest first. It reads each version once, and holds O(log n) of them.

    `height` must not be below its `first_height`. Skip links make the line a row of binary trees, of which this is
    the walk in postorder.
    """
    waiting = [node] if height <= node.height else []
    while waiting:
        if (top := waiting[-1]).height == height:
            yield waiting.pop()
            height += 1
            continue
        lower = top.far() if top.skip and skip_height(top.height) >= height else top.parent()
        if not lower or not height <= lower.height < top.height:
            raise CorruptError(f"the height of version {top.link} does not fit its ancestors")
        waiting.append(lower)


def shared_length(a: Node, b: Node, identity: Callable[[Node], object]) -> int:
    """For how many versions from their roots two lines agree, in O(log n) reads.

    `identity` must cover a version's first parents, as its link and its history digest do. It gives 0 where partial
    histories already differ at the oldest height that both have.
    """
    lowest = max(first_height(a), first_height(b))
    if min(a.height, b.height) < lowest:
        return 0
    a, b = at_height(a, b.height), at_height(b, a.height)
    if identity(a) == identity(b):
        return a.height + 1
    while a.height > lowest:  # at one height, both skip links lead equally far
        may_skip = a.skip and b.skip and skip_height(a.height) >= lowest
        if may_skip and identity(far_a := a.far()) != identity(far_b := b.far()):
            a, b = far_a, far_b
        elif (parent_a := a.parent()) and (parent_b := b.parent()) and identity(parent_a) != identity(parent_b):
            a, b = parent_a, parent_b
        else:
            return a.height
    return 0
