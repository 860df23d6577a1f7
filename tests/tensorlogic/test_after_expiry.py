"""The analyses on a history whose older payloads have been expired and swept."""

import pytest

import gradstore
from gradstore import report
from gradstore import tensorlogic as tl
from gradstore.analysis.arguments import span_of
from gradstore.report.runs import read_run
from tests.helpers import gradient


@pytest.fixture
def swept(store, rng):
    for step in range(12):
        value = {"w": gradient(rng)}
        store.put(value, ref="good")
        if step == 4:
            value["w"][0, 0] = float("nan")
        store.put(value, ref="bad", codec="raw")
    store.expire("bad", keep_last=2)
    assert store.gc().freed_bytes > 9 * value["w"].nbytes
    return store


def test_what_needs_no_payload_gives_the_same_answers(swept, tmp_path):
    assert (tl.diverge(swept, "good", "bad").step, tl.scan(swept, "bad")[0].step) == (4, 4)
    assert tl.table(swept, "bad")["nonfinite"].tolist() == [0] * 4 + [1] + [0] * 7
    report.write(swept, "bad", path=tmp_path / "bad.html")
    [size] = read_run(span_of(swept, "bad"), None).sizes.values()
    assert size.stored == size.raw == 2 * swept.info("bad").tensors["w"].raw_bytes


def test_what_needs_one_says_that_it_has_expired(swept):
    assert [len(tl.explain(swept, f"bad@{step}").tensors[0].operations) for step in (4, 11)] == [0, 1]
    with pytest.raises(gradstore.NoPayloadError, match="expired"):
        tl.einsum("tij->ij", tl.history(swept, "bad", "w"))
    with pytest.raises(gradstore.NoPayloadError, match="expired"):
        tl.aggregate(swept, ["bad@3", "good@3"], "mean")
    assert [each.name for each in tl.diff(swept, "good@4", "bad@4")] == ["w"]
