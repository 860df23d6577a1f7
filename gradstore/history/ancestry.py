"""Walk and search a version's line of first parents."""

from collections.abc import Callable, Iterator

from gradstore.history.node import Node


def line(node: Node | None) -> Iterator[Node]:
    """`node` and its first parents, newest first."""
    while node:
        yield node
        node = node.parent()


def oldest_where(node: Node, holds: Callable[[Node], bool]) -> Node:
    """The oldest version on the line of `node` for which `holds` is true, in O(log n) reads.

    It must hold for `node` and for every version down to the result, and for none below.
    """
    while node.parents:
        if node.skip and holds(far := node.far()):
            node = far
        elif (parent := node.parent()) and holds(parent):
            node = parent
        else:
            break
    return node


def newest_before(node: Node, step: int) -> Node | None:
    """The newest version on the line of `node` with a step below `step`."""
    return node if node.step < step else oldest_where(node, lambda each: each.step >= step).parent()


def is_on_line(ancestor: Node, node: Node) -> bool:
    return oldest_where(node, lambda each: each.height >= ancestor.height).link == ancestor.link
