"""Damage is noticed, named and contained."""

import pytest

import gradstore
from gradstore import CorruptError, FormatVersionError
from gradstore.blocks.batch import Batch
from gradstore.history import refs
from tests.helpers import assert_same, block_key, cold, first_block, flip, gradient, overwrite, snapshot, trajectory


@pytest.fixture
def steps(store, rng):
    values = [{"w": weights, "g": gradient(rng, (200, 200))} for weights in trajectory(rng, 5, (200, 200))]
    for value in values:
        store.put(value, ref="run")
    return values


def test_a_sound_store_verifies_and_reports_progress(store, steps):
    calls = []
    report = store.verify(deep=True, progress=lambda *call: calls.append(call))
    assert (report.ok, report.problems, report.versions, calls[-1]) == (True, [], 5, (5, 5))


@pytest.mark.parametrize("cause", ["damaged", "missing"])
def test_a_bad_chunk_is_reported_for_every_version_that_needs_it_and_the_rest_reads(store, steps, cause):
    block = first_block(store, "run@2", "w")
    if cause == "missing":
        overwrite(store, block_key(block), None)
    else:
        flip(store, block_key(block))
    problems = store.verify("run").problems
    assert [(problem.step, problem.tensor) for problem in problems] == [(2, "w"), (3, "w"), (4, "w")]
    assert all(f"{block} is {cause}" in str(problem) for problem in problems)
    with pytest.raises(CorruptError, match=f"'w' of run: block {block} is {cause}"):
        cold(store).get("run")
    assert_same(cold(store).get("run", names="g"), {"g": steps[4]["g"]})
    assert_same(cold(store).get("run@1"), steps[1])
    assert store.verify("run@1", deep=True).ok


def test_a_flip_in_any_block_is_found_and_never_returned(store, rng):
    values = [{f"t{n}": each + n for n in range(9)} for each in trajectory(rng, 4, (40, 40))]
    cids = [store.put(value, ref="run", attachments={"note": str(value)}) for value in values]
    for key in (key for key in snapshot(store) if key.startswith(b"b")):
        flip(store, key)
        assert not store.verify().ok
        refused = 0
        for cid, value in zip(cids, values, strict=True):
            try:
                cold(store).info(cid)
                assert_same([cold(store).get(cid), cold(store).get(cid, attachment="note")], [value, str(value)])
            except CorruptError:
                refused += 1
        assert refused
        flip(store, key)
    assert store.verify(deep=True).ok


def test_a_new_put_does_not_inherit_damage(store, steps):
    flip(store, block_key(first_block(store, "run@3", "w")))
    with gradstore.open(store.path) as fresh:
        value = {"w": steps[4]["w"] * 1.0001}
        assert_same(cold(store).get(fresh.put(value, parent="run")), value)
        fresh.put(steps[3], parent="run@2")
    assert store.verify(deep=True).ok


def test_the_walk_goes_on_past_a_damaged_version(store):
    cids = [store.put(n, ref="run") for n in range(8)]
    flip(store, block_key(cids[6]))
    report = store.verify("run")
    assert [problem.version for problem in report.problems] == [cids[6]]
    assert report.versions > 1
    assert not store.verify(cids[6]).ok


def forge(store, revision, change):
    """Rewrite a version node, with correct hashes, as the ref "forged"."""
    node = store.info(revision)._node
    fields = node.fields
    fields["value"]["payload"] = node.value._payload.items()
    change(fields)
    with Batch(store._database) as batch:
        link = batch.add_node(fields)
        batch.commit(lambda view: refs.move_ref(view.held, "forged", None, link))


def test_only_a_deep_verify_finds_a_swapped_payload(store, steps):
    forge(store, "run@0", lambda node: node["value"]["payload"].reverse())
    assert store.verify("forged").ok
    assert [problem.tensor for problem in store.verify("forged", deep=True).problems] == ["w", "g"]


FORGERIES = {
    "history digest": lambda node: node.update(step=9),
    "height": lambda node: node.update(height=2),
    "skip link": lambda node: node.update(skip=node["parents"][0]),
    "value's digest": lambda node: node["value"].update(digest=bytes(32)),
    "malformed": lambda node: node.update(parents=7),
    "meta is malformed": lambda node: node.update(meta={"dict": [1]}),
    "schema is malformed": lambda node: node["value"].update(schema=[[None, "dict", 2]]),
    "1 entries for 2": lambda node: node["value"]["payload"].pop(),
    "0 chunks for its 1": lambda node: node["value"]["payload"][1].update(chunks=[]),
    "past the end": lambda node: node["value"]["payload"][1]["chunks"][0].__setitem__(1, 5),
    "cannot be a base": lambda node: node["value"]["payload"][0].update(cost=8),
}


@pytest.mark.parametrize("finding", FORGERIES)
def test_a_well_hashed_but_wrong_node_is_found(store, steps, finding):
    forge(store, "run", FORGERIES[finding])
    assert any(finding in problem.message for problem in store.verify().problems)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda node: node.update(gradstore=2), "format 2"),
        (lambda node: node["value"]["payload"][0].update(codec="future"), "codec 'future'"),
        (lambda node: node["value"]["schema"][1].__setitem__(2, "float3"), "dtype 'float3'"),
    ],
)
def test_what_a_newer_release_wrote_is_not_called_corrupt(store, steps, change, named):
    forge(store, "run", change)
    with pytest.raises(FormatVersionError, match=f"{named}.*upgrade"):
        store.get("forged")
