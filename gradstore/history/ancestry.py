"""Walk and search a version's *line*: the version, its first parent, that one's first parent, and so on.

Skip links make each search take O(log n) reads. In a partial history the line ends at the boundary.
"""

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
    """The height of the oldest version on the line of `node`: 0, unless the history is partial."""
    for height in sorted(_outline_heights(node.database), reverse=True):
        if height < node.height:
            node = _oldest_where(node, lambda each: True, height + 1)
            if not node.parent():
                return node.height
    return 0


def _outline_heights(database: Database) -> set[int]:
    """Read only the outline records. Asking for the versions would make a remote search for other histories' blocks."""

    def read(records: RecordReader) -> Iterator[int]:
        for key in records.keys(OUTLINES.prefix):
            if (height := database.parsed.get(key)) is None:
                if not (link := OUTLINES.version_of(key)) or not (outline := records.get(key)):
                    continue
                database.parsed.add(key, height := Node(database, link, outline).height, 0)
            yield height

    return database.records(lambda records: set(read(records)))


def oldest_where(node: Node, predicate: Callable[[Node], bool]) -> Node:
    """The oldest version on the line of `node` for which `predicate` is true.

    This is a binary search: `predicate` must be true from `node` down to the result, and false for all older versions.
    """
    return _oldest_where(node, predicate, first_height(node))


def _oldest_where(node: Node, predicate: Callable[[Node], bool], lowest: int) -> Node:
    while node.parents and node.height > lowest:
        if node.skip and (not lowest or skip_height(node.height) >= lowest) and predicate(far := node.skip_ancestor()):
            node = far
        elif (parent := node.parent()) and predicate(parent):
            node = parent
        else:
            break
    return node


def newest_before(node: Node, step: int) -> Node | None:
    """The newest version on the line of `node` with a step below `step`."""
    return node if node.step < step else oldest_where(node, lambda each: each.step >= step).parent()


def at_height(node: Node, height: int) -> Node:
    """The version at `height` on the line of `node`, or the nearer end of the line if `height` is outside it."""
    return oldest_where(node, lambda each: each.height >= height)


def is_on_line(ancestor: Node, node: Node) -> bool:
    return at_height(node, ancestor.height).link == ancestor.link


def onward(node: Node, height: int = 0) -> Iterator[Node]:
    """Yield the line of `node` from `height` up, oldest first. `height` must be at least `first_height(node)`.

    Skip links arrange the line as a row of binary trees, and this is their postorder walk. It reads each version once
    and keeps O(log n) of them in memory.
    """
    stack = [node] if height <= node.height else []
    while stack:
        if (top := stack[-1]).height == height:
            yield stack.pop()
            height += 1
            continue
        lower = top.skip_ancestor() if top.skip and skip_height(top.height) >= height else top.parent()
        if not lower or not height <= lower.height < top.height:
            raise CorruptError(f"the height of version {top.link} does not fit its ancestors")
        stack.append(lower)


def shared_length(a: Node, b: Node, identity: Callable[[Node], object]) -> int:
    """The length of the common prefix of two lines, comparing versions by `identity`.

    Equal identities must imply equal first parents, as links and history digests do. The result is 0 if two partial
    histories already differ at the oldest height that both have.
    """
    lowest = max(first_height(a), first_height(b))
    if min(a.height, b.height) < lowest:
        return 0
    a, b = at_height(a, b.height), at_height(b, a.height)
    if identity(a) == identity(b):
        return a.height + 1
    while a.height > lowest:  # versions of equal height have skip links of equal length
        may_skip = a.skip and b.skip and skip_height(a.height) >= lowest
        if may_skip and identity(far_a := a.skip_ancestor()) != identity(far_b := b.skip_ancestor()):
            a, b = far_a, far_b
        elif (parent_a := a.parent()) and (parent_b := b.parent()) and identity(parent_a) != identity(parent_b):
            a, b = parent_a, parent_b
        else:
            return a.height
    return 0
