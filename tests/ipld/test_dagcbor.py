import json

import libipld
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradstore import CorruptError, InvalidInputError
from gradstore.ipld import dagcbor
from gradstore.ipld.link import Link
from tests.helpers import ROOT

FIXTURES = ROOT.parent / "shared" / "ipld-fixtures" / "dag-cbor-fixtures.json"

leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False)
nodes = st.recursive(
    leaves | st.text() | st.binary(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@pytest.mark.skipif(not FIXTURES.exists(), reason="the public IPLD fixtures are not beside the checkout")
def test_the_public_fixtures_round_trip_to_their_cids():
    fixtures = json.loads(FIXTURES.read_text())
    assert len(fixtures) > 100
    for fixture in fixtures:
        encoded = dagcbor.encode(dagcbor.decode(bytes.fromhex(fixture["hex"])))
        assert (encoded.hex(), str(Link.to_node(encoded))) == (fixture["hex"], fixture["cid"]), fixture["name"]


@given(nodes)
def test_encoding_agrees_with_libipld(node):
    assert dagcbor.encode(node) == libipld.encode_dag_cbor(node)
    assert dagcbor.decode(dagcbor.encode(node)) == node


@pytest.mark.parametrize(
    "node",
    [
        "\ud800",
        {"\ud800": 1},
        float("nan"),
        [float("inf")],
        {1: 2},
        {1, 2},
        (1,),
        2**64,
        np.float64(1),
        memoryview(b"a"),
        bytearray(1),
    ],
)
def test_what_is_outside_the_data_model_is_not_encoded(node):
    with pytest.raises(InvalidInputError, match="DAG-CBOR cannot hold"):
        dagcbor.encode(node)


SLOPPY = {
    "a long integer": "1801",
    "a short float": "f93c00",
    "a NaN": "fb7ff8000000000000",
    "undefined": "f7",
    "an integer key": "a10102",
    "unsorted keys": "a2616201616102",
    "a repeated key": "a2616101616102",
    "an indefinite list": "9f01ff",
    "a date": "c100",
    "a big integer": "c24101",
    "a shared value": "d81c80",
    "a link without its zero": "d82a420171",
    "trailing bytes": "0101",
    "a cut string": "6361",
    "bad UTF-8": "61ff",
    "deep nesting": "81" * 1000 + "01",
    "nothing": "",
}


@pytest.mark.parametrize("name", SLOPPY)
def test_sloppy_cbor_is_refused(name):
    with pytest.raises(CorruptError):
        dagcbor.decode(bytes.fromhex(SLOPPY[name]))
