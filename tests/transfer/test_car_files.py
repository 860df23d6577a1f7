import gzip
import io
import os
import random
import struct
import threading

import numpy as np
import pytest

import gradstore
from gradstore import ConflictError, CorruptError, FormatVersionError, InvalidInputError, NoPayloadError, NotFoundError
from gradstore.blocks.lmdb.batch import node_block
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from gradstore.transfer import receive_blocks
from tests.helpers import assert_same, block_key, first_block, flip, snapshot
from tests.transfer.histories import assert_copy, bulky, exported, grow, is_empty, joined, sections


def test_a_history_comes_back_with_its_cids_and_its_name(store, other, rng, tmp_path):
    grow(store, rng, 20)
    store.put(1, ref="another")
    sent, got = store.export_car("run", tmp_path / "run.car"), other.import_car(tmp_path / "run.car")
    assert sent.refs == got.refs == dict(other.refs) == {"run": store.refs["run"]}
    assert (sent.versions, got.versions, got.roots) == (20, 20, sent.roots)
    assert_copy(other, store)
    assert exported(other) == (tmp_path / "run.car").read_bytes()
    again = other.import_car(tmp_path / "run.car")
    assert (again.versions, again.blocks, other.gc().blocks) == (0, 0, 0)


def test_everything_travels_with_merges_heads_and_lossy_chains(store, other, rng):
    grow(store, rng, 3, "a/b")
    for _ in range(3):
        store.put(rng.random(500), ref="läuft", codec="topk:ratio=0.1", feedback="ef21")
    merge = store.put(0, ["a/b", "läuft"])
    other.import_car(io.BytesIO(exported(store, None)))
    assert (dict(other.refs), other.heads) == (dict(store.refs), [merge])
    for revision in ("a/b", "läuft", merge):
        assert_copy(other, store, revision)


def test_patterns_pick_refs_and_a_step_of_a_ref_keeps_its_name(store, other, rng):
    for name in ("run/rank0", "run/rank1", "other"):
        grow(store, rng, 3, name)
    other.import_car(io.BytesIO(exported(store, ["run/*", "other@1", "other~2"])))
    assert {name: other.info(name).step for name in other.refs} == {"other": 1, "run/rank0": 2, "run/rank1": 2}
    assert other.heads == []


@pytest.mark.parametrize("seed", range(3))
def test_blocks_may_come_in_any_order_twice_and_in_version_2(store, other, rng, seed):
    grow(store, rng, 8)
    roots, blocks = sections(exported(store))
    inner = joined(roots, random.Random(seed).sample(blocks * 2, 2 * len(blocks)))
    other.import_car(
        io.BytesIO(b"\x0a\xa1\x67version\x02" + struct.pack("<16x3Q", 51, len(inner), 0) + inner + b"index")
    )
    assert_copy(other, store)


def test_an_export_streams_through_a_named_pipe_without_replacing_it(store, other, rng, tmp_path):
    bulky(store, rng, 3)
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=store.export_car, args=("run", pipe))).start()
    with open(pipe, "rb", buffering=0) as stream:
        other.import_car(stream)
    writer.join()
    assert pipe.is_fifo()
    assert_copy(other, store)


def test_expiry_travels_but_takes_no_payload_away(store, other, rng, tmp_path):
    values = grow(store, rng, 30)
    whole = exported(store)
    store.expire("run", keep_last=2, keep_every=10)
    thinned = exported(store)
    other.import_car(io.BytesIO(thinned))
    assert_copy(other, store)
    with pytest.raises(NoPayloadError, match="expired"):
        other.get("run@3")
    other.import_car(io.BytesIO(whole))
    other.import_car(io.BytesIO(thinned))
    other.gc()
    assert_same([value for _, value in other.replay("run")], values)


def test_since_holds_only_what_is_new_and_names_what_it_needs(store, other, rng):
    grow(store, rng, 30)
    first, rest = exported(store, "run@27"), exported(store, since="run@27")
    assert len(rest) < len(first) / 5
    with pytest.raises(NotFoundError, match=f"only what is new since version {store.info('run@27').cid}"):
        other.import_car(io.BytesIO(rest))
    assert is_empty(other)
    other.import_car(io.BytesIO(first))
    assert other.import_car(io.BytesIO(rest)).versions == 2
    assert_copy(other, store)
    assert other.import_car(io.BytesIO(exported(store, since="run"))).versions == 0


def test_a_ref_moves_only_forward_unless_forced_or_renamed(store, other, rng):
    grow(store, rng, 3)
    other.import_car(io.BytesIO(exported(store)))
    ahead = other.put(1, ref="run")
    assert other.import_car(io.BytesIO(exported(store))).refs == {"run": ahead}
    theirs = store.put(2, ref="run")
    with pytest.raises(ConflictError, match=r"'run' is at .* `to`"):
        other.import_car(io.BytesIO(exported(store)))
    with pytest.raises(NotFoundError):
        other.info(theirs)
    assert other.import_car(io.BytesIO(exported(store)), to="theirs").refs == {"theirs": theirs}
    other.import_car(io.BytesIO(exported(store)), force=True)
    assert (other.refs["run"], other.heads) == (theirs, [ahead])


def test_a_file_that_lacks_any_one_block_leaves_nothing_visible(store, tmp_path, rng):
    grow(store, rng, 3)
    roots, blocks = sections(exported(store))
    for at in range(len(blocks)):
        with gradstore.open(tmp_path / f"without-{at}") as other:
            with pytest.raises(CorruptError, match=f"cut or damaged.*{blocks[at][0]} is missing"):
                other.import_car(io.BytesIO(joined(roots, blocks[:at] + blocks[at + 1 :])))
            assert is_empty(other)


def test_a_file_that_is_cut_or_flipped_at_any_byte_leaves_nothing_visible(store, other):
    store.put(np.arange(4.0), store.put(np.arange(3)), ref="run")
    data = exported(store)
    for at in range(len(data)):
        with pytest.raises(CorruptError):
            other.import_car(io.BytesIO(data[:at]))
    assert is_empty(other)
    for at in range(len(data)):
        if (
            b"\x12\x20" in data[at : at + 3]
        ):  # a flip in a CID's codes may name a stray block, and ours is just left out
            other.gc()
        with pytest.raises(gradstore.GradStoreError):
            other.import_car(io.BytesIO(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]))
    assert is_empty(other)


@pytest.mark.parametrize("root", [node_block({"name": "a website"}), (Link.to_raw(b"text"), b"text")])
def test_a_car_of_something_else_is_refused(other, root):
    before = snapshot(other)
    with pytest.raises(InvalidInputError, match="holds no gradstore history"):
        other.import_car(io.BytesIO(joined([root[0]], [root])))
    assert snapshot(other) == before


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"history": bytes(32)}, CorruptError, "history digest cannot follow"),
        ({"height": 1}, CorruptError, "height"),
        ({"parents": [Link.to_node(b"")]}, CorruptError, "missing"),
        ({"gradstore": 3}, FormatVersionError, "upgrade"),
    ],
)
def test_a_forged_version_is_refused_though_its_hash_is_right(store, other, rng, change, error, words):
    grow(store, rng, 3)
    _, blocks = sections(exported(store))
    forged = node_block(dagcbor.decode(blocks[-1][1]) | change)
    with pytest.raises(error, match=words):
        other.import_car(io.BytesIO(joined([forged[0]], [*blocks[1:], forged])))
    assert is_empty(other)


def test_a_forged_manifest_is_refused(store, other, rng):
    grow(store, rng, 2)
    _, blocks = sections(exported(store))
    tip, schema = blocks[-1][0], next(link for link, data in blocks[1:] if link.is_node and b"gradstore" not in data)
    sloppy = b"\xa2\x68manifest\x01\x64refs\xa0"
    for data, error in [
        (dagcbor.encode({"manifest": 3, "refs": {}}), FormatVersionError),
        (dagcbor.encode({"manifest": 1, "refs": {"../up": tip}}), CorruptError),
        (dagcbor.encode({"manifest": 1, "refs": {"run": 5}}), CorruptError),
        (dagcbor.encode({"manifest": 1, "refs": {"run": schema}}), CorruptError),
        (dagcbor.encode({"manifest": 1, "refs": {"run": tip}, "outlines": [tip]}), CorruptError),
        (sloppy, CorruptError),
    ]:
        with pytest.raises(error):
            other.import_car(io.BytesIO(joined([Link.to_node(data)], [(Link.to_node(data), data), *blocks[1:]])))
        assert is_empty(other)


def test_a_failed_export_leaves_the_old_file_alone(store, rng, tmp_path):
    grow(store, rng, 3)
    (path := tmp_path / "out" / "run.car").parent.mkdir()
    path.write_text("old")
    flip(store, block_key(first_block(store, "run", "moving")))
    with pytest.raises(CorruptError, match="damaged"):
        store.export_car("run", path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_an_import_raises_a_conflict_if_a_gc_deletes_blocks_that_it_relies_on(store, other, rng, monkeypatch):
    grow(store, rng, 5)
    other.import_car(io.BytesIO(exported(store, "run@3")), to="old")
    flush, calls = receive_blocks.Receiver.flush, []

    def sweep_at_last(receiver):
        flush(receiver)
        calls.append(receiver)
        if len(calls) == 2:
            other.drop("old")
            other.gc()

    monkeypatch.setattr(receive_blocks.Receiver, "flush", sweep_at_last)
    with pytest.raises(ConflictError, match=r"gc .* try again"):
        other.import_car(io.BytesIO(exported(store)))
    assert is_empty(other)
    other.import_car(io.BytesIO(exported(store)))
    assert_copy(other, store)


def test_a_car_file_can_be_read_in_place_and_pulled_from(store, other, rng, tmp_path):
    grow(store, rng, 6)
    grow(store, rng, 2, "second")
    store.export_car(None, path := tmp_path / "all.car")
    with gradstore.open(path, "r") as inside:
        assert_copy(inside, store)
        assert inside.info(str(store.refs["second"])[-8:]).step == 1
    assert list(other.pull(path, "second").refs) == list(other.refs) == ["second"]
    with pytest.raises(InvalidInputError, match="is a CAR file, which can only be read"):
        gradstore.open(path)


def test_wrong_calls_say_what_is_wrong(store, tmp_path):
    store.put(1, ref="a"), store.put(2, ref="b")
    for call, error, words in [
        (lambda: store.export_car("a", io.StringIO()), InvalidInputError, "binary mode"),
        (lambda: store.export_car("a", "s3://bucket/a.car"), InvalidInputError, "use push"),
        (lambda: store.export_car("a", tmp_path / "no" / "a.car"), gradstore.StorageError, "cannot write"),
        (lambda: store.export_car("a", io.BytesIO(), depth=0), InvalidInputError, "depth"),
        (lambda: store.export_car([], io.BytesIO()), InvalidInputError, "empty"),
        (lambda: store.export_car("c*", io.BytesIO()), NotFoundError, "no ref that matches"),
        (lambda: store.import_car(tmp_path / "none.car"), NotFoundError, "no file"),
        (lambda: store.import_car(tmp_path), InvalidInputError, "folder"),
        (lambda: store.import_car(b"bytes"), InvalidInputError, "binary mode"),
        (lambda: store.import_car(io.BytesIO(exported(store, None)), to="c"), InvalidInputError, "only one history"),
        (lambda: gradstore.open(store.path, "r").import_car(io.BytesIO()), InvalidInputError, "mode='r'"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_since_names_what_it_needs_even_across_a_gap_and_in_a_pull(store, other, rng, tmp_path):
    grow(store, rng, 9)
    store.export_car("run", file := tmp_path / "rest.car", since="run@3", depth=2)
    for call in (other.import_car, other.pull):
        with pytest.raises(NotFoundError, match=f"only what is new since version {store.info('run@3').cid}"):
            call(file)
    other.pull(store.path, "run@3")
    assert other.pull(file, to="newer").versions == 2
    assert other.verify(deep=True).ok


def test_a_base_that_has_expired_on_the_receiving_side_is_not_called_damage(store, other, rng):
    grow(store, rng, 6)
    other.pull(store.path, "run@3")
    other.expire("run", keep_last=0)
    other.gc()
    with pytest.raises(NotFoundError, match="export without `since`"):
        other.import_car(io.BytesIO(exported(store, since="run@3")))


def test_a_car_of_something_else_is_known_by_its_root_wherever_that_is(other):
    root, large = node_block({"something": "else"}), bytes((1 << 20) + 1)
    with pytest.raises(InvalidInputError, match="holds no gradstore history"):
        other.import_car(io.BytesIO(joined([root[0]], [(Link.to_raw(large), large), root])))


def test_two_manifests_with_the_same_ref_name_both_keep_their_history(store, other):
    cids = [store.put(1, ref="run")]
    first = sections(exported(store))
    store.drop("run")
    cids.append(store.put(2, ref="run"))
    second = sections(exported(store))
    other.import_car(io.BytesIO(joined(first[0] + second[0], first[1] + second[1])))
    assert [other.refs["run"], *other.heads] == cids


def test_truncated_closed_and_non_blocking_streams_raise_gradstore_errors(store, other, rng):
    store.put(rng.bytes(300_000), ref="run")
    with pytest.raises(CorruptError, match="cut"), gzip.open(io.BytesIO(gzip.compress(exported(store))[:999])) as file:
        other.import_car(file)
    with pytest.raises(InvalidInputError, match="open in binary mode"):
        other.import_car(file)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with open(reading, "rb"), open(writing, "wb", 0) as full, pytest.raises(InvalidInputError, match="non-blocking"):
        store.export_car("run", full)


SLOPPY = b"\x18\x01"
STRAYS = {
    "of a kind that no history holds": (Link(b"\x01\x55\x00\x03abc"), b"abc"),
    "longer than the limit": (Link.to_raw(bytes(2 << 20)), bytes(2 << 20)),
    "not DAG-CBOR": (Link.to_node(SLOPPY), SLOPPY),
}


@pytest.mark.parametrize("fault", STRAYS)
def test_an_invalid_block_is_an_error_only_if_a_root_leads_to_it(store, other, rng, fault):
    grow(store, rng, 2)
    roots, blocks = sections(exported(store))
    forged = node_block({"manifest": 1, "refs": {"run": STRAYS[fault][0]}})
    with pytest.raises(CorruptError, match=fault):
        other.import_car(io.BytesIO(joined([forged[0]], [forged, STRAYS[fault]])))
    other.import_car(io.BytesIO(joined(roots, [STRAYS[fault], *blocks])))
    assert_copy(other, store)
    assert not other._database.has(STRAYS[fault][0])


def test_a_root_counts_once_and_a_file_without_any_holds_no_history(store, other, tmp_path):
    cid = store.put(1, ref="run")
    _, blocks = sections(exported(store))
    assert other.import_car(io.BytesIO(joined([Link.of(cid)] * 2, blocks)), to="run").refs == {"run": cid}
    (path := tmp_path / "rootless.car").write_bytes(joined([], blocks))
    for call in (other.import_car, other.pull, lambda path: gradstore.open(path, "r")):
        with pytest.raises(InvalidInputError, match="it has no root"):
            call(path)
