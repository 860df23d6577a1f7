import pytest
from multiformats import CID

import gradstore
from gradstore import InvalidInputError, NotFoundError
from gradstore.ipld.link import Link


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A ref with the steps 5, 8, 11, ..., and its CIDs."""
    with gradstore.open(tmp_path_factory.mktemp("run")) as store:
        yield store, [store.put(n, ref="run", step=5 + 3 * n) for n in range(1100)]


def test_a_cid_may_be_written_in_any_base_or_shortened_to_its_end(run):
    store, cids = run
    spellings = [cids[7].encode(base) for base in ("base58btc", "base64", "base32upper", "base36", "base16")]
    for revision in (cids[7], CID.decode(bytes(cids[7])), store.info(cids[7]), str(cids[7])[1:], *spellings):
        assert store.get(revision) == 7
    assert [store.get(str(cid)[-8:]) for cid in cids[:200]] == list(range(200))
    with pytest.raises(NotFoundError):
        store.get(str(cids[7])[-7:])
    with pytest.raises(NotFoundError, match="keep its last 8"):
        store.get(str(cids[7])[:16])


def test_every_step_and_every_distance_is_found_in_few_reads(run, reads):
    store, cids = run
    for n in range(len(cids)):
        for revision in (f"run@{5 + 3 * n}", f"run~{len(cids) - 1 - n}"):
            reads.clear()
            assert str(next(store.log(revision))) == str(cids[n])
            assert len(reads) <= 45


def test_suffixes_combine(run):
    store, cids = run
    assert [store.get(each) for each in ("run@35~2", "run~~", "run~0", f"{cids[9]}~1@8")] == [8, 1097, 1099, 1]


@pytest.mark.parametrize(
    ("revision", "error", "message"),
    [
        ("run@9", NotFoundError, "no run@9: the nearest steps are 8 and 11"),
        ("run@0", NotFoundError, "the first step is 5"),
        ("run@9999", NotFoundError, "run is at step 3302"),
        ("run~1100", NotFoundError, "begins at run~1099"),
        ("ru", NotFoundError, "did you mean 'run'"),
        ("x" * 600, NotFoundError, "no ref or version"),
        ("a b\ud800", NotFoundError, "no ref or version"),
        (str(Link.to_raw(b"")), NotFoundError, "no version"),
        *(
            (text, InvalidInputError, "not a revision")
            for text in ("", "run@", "run@-1", "@3", "run~x", "run@" + "9" * 5000)
        ),
        (None, InvalidInputError, "a revision is"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_revision_that_names_nothing_says_why(run, revision, error, message):
    with pytest.raises(error, match=message):
        run[0].get(revision)


def test_a_ref_wins_over_the_end_of_a_cid(store):
    ending = str(store.put(1))[-8:]
    store.put(2, ref=ending)
    assert store.get(ending) == 2


def test_a_node_that_is_no_version_is_not_found(store):
    [page] = store.info(store.put(dict.fromkeys(range(99))))._node.value.links()
    with pytest.raises(NotFoundError, match="not a version"):
        store.get(str(page))


def test_a_merge_follows_its_first_parent(store):
    left, right = store.put("left", step=3), store.put("right", step=9)
    merge = store.info(store.put("merge", [left, str(right)]))
    assert (merge.parents, merge.step, store.get(f"{merge}~1")) == ((left, right), 4, "left")
    assert store.verify(merge).versions == 3
