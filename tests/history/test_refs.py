import pytest

from gradstore import ConflictError, CorruptError, InvalidInputError
from tests.helpers import flip, overwrite, snapshot


def test_a_ref_is_created_by_a_put_and_then_appended_to(store):
    refs, a = store.refs, store.put(1)
    b = store.put(2, parent=a, ref="main")
    c = store.put(3, ref="main")
    d = store.put(4, parent=c, ref="main")
    assert dict(refs) == {"main": d}
    assert [version.cid for version in store.log("main")] == [d, c, b, a]
    assert "other" not in refs
    assert 3 not in refs
    with pytest.raises(TypeError):
        refs["main"] = a


def test_set_ref_compares_and_swaps(store):
    a, b = store.put(1), store.put(2)
    store.set_ref("main", a, expect=None)
    for stale in (None, b):
        with pytest.raises(ConflictError, match=f"'main' is at {a}"):
            store.set_ref("main", b, expect=stale)
    with pytest.raises(ConflictError, match="'other' does not exist"):
        store.set_ref("other", b, expect=a)
    store.set_ref("main", b, expect=a)
    assert dict(store.refs) == {"main": b}


def test_no_version_is_ever_left_unreachable(store):
    a = store.put(1)
    b, c = store.put(2, a), store.put(3, a)
    assert set(store.heads) == {b, c}
    store.set_ref("main", a)
    store.set_ref("main", b)
    assert store.heads == [c]
    store.set_ref("copy", b)
    store.set_ref("main", c)
    assert store.heads == []
    store.set_ref("copy", "copy~1")
    assert store.heads == [b]
    store.put(4, [c, b], ref="main")
    assert store.heads == []
    assert store.verify().versions == 4


@pytest.mark.parametrize("name", ["run", "run/rank3", "v1.2-b_c", "größe", "42", "format", "x" * 255])
def test_good_ref_names(store, name):
    assert store.put(1, ref=name) == store.refs[name]
    assert list(store.refs) == [name]


BAD_NAMES = [
    "",
    "a@1",
    "a~",
    "a^",
    "a:b",
    "a?",
    "a*",
    "a[",
    "a\\b",
    "a b",
    "a\n",
    "\x1b[0m",
    "a..b",
    "a//b",
    "/a",
    "a/",
]
BAD_NAMES += ["a.", ".a", "a/.b", "a.lock", "a.lock/b", "-a", "é" * 128, "\ud800", 7]


@pytest.mark.parametrize("name", BAD_NAMES, ids=lambda name: ascii(name)[:20])
def test_bad_ref_names(store, name):
    with pytest.raises(InvalidInputError, match="cannot name a ref"):
        store.set_ref(name, store.put(1))


def test_a_ref_cannot_pose_as_a_cid(store):
    with pytest.raises(InvalidInputError, match="it is a CID"):
        store.put(2, ref=str(store.put(1)))


def test_a_damaged_or_misplaced_record_is_never_believed(store):
    store.put(1, ref="a")
    head = store.put(2)
    overwrite(store, b"ref:b", snapshot(store)[b"ref:a"])
    flip(store, b"ref:a", 10)
    flip(store, f"head:{head}".encode(), 10)
    for use in (lambda: store.get("a"), lambda: store.get("b"), lambda: store.put(3, ref="a"), lambda: store.heads):
        with pytest.raises(CorruptError, match="fails its checksum"):
            use()
    assert len(store.verify().problems) == 3
