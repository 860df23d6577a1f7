from operator import attrgetter

import pytest

from gradstore.history.ancestry import onward, shared_length


def node(store, revision):
    return next(store.log(revision))._node


@pytest.fixture
def line(store):
    return [store.put(step, ref="run") for step in range(70)]


def test_the_onward_walk_reads_each_version_once_from_any_height_to_any(store, line, reads):
    for top in (0, 1, 2, 6, 7, 30, 62, 63, 69):
        head = node(store, line[top])
        for start in range(top + 2):
            reads.clear()
            assert [each.height for each in onward(head, start)] == list(range(start, top + 1))
            assert len(reads) == max(top - start, 0)


def test_shared_length_counts_the_versions_up_to_the_fork(store, line):
    for fork in (0, 1, 5, 6, 31, 62, 68):
        tip = line[fork]
        for length in range(1, 12):
            tip = store.put(f"branch {length}", parent=tip)
            assert shared_length(node(store, tip), node(store, "run"), attrgetter("link")) == fork + 1
    assert shared_length(node(store, "run@9"), node(store, "run"), attrgetter("link")) == 10
    assert shared_length(node(store, store.put("alone")), node(store, "run"), attrgetter("link")) == 0
