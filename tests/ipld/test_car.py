import io
import json
import struct

import libipld
import pytest

from gradstore import CorruptError, FormatVersionError, InvalidInputError
from gradstore.ipld import car, dagcbor
from gradstore.ipld.link import Link
from tests.helpers import ROOT

FIXTURES = ROOT.parent / "shared" / "ipld-fixtures"
BLOCKS = [(Link.to_node(data), data) for data in map(dagcbor.encode, [{"a": 1}, [b"x" * 200], "y" * 20000])]
FILE = b"".join(car.pieces(BLOCKS[0][0], BLOCKS))
PRAGMA = b"\x0a\xa1\x67version\x02"


def read(data):
    reader = car.Reader(io.BytesIO(data), "it")
    return reader.roots, [(section.link, bytes(section.data)) for section in reader]


@pytest.mark.skipif(not FIXTURES.exists(), reason="the public IPLD fixtures are not beside the checkout")
@pytest.mark.parametrize("name", ["carv1-basic", "carv2-basic"])
def test_the_public_fixtures_parse_as_their_descriptions_say(name):
    described = json.loads((FIXTURES / f"{name}.json").read_text())
    with open(FIXTURES / f"{name}.car", "rb") as file:
        reader = car.Reader(file, name)
        found = [(str(each.link.cid()), each.offset, len(each.data), each.is_damaged) for each in reader]
    assert [str(root.cid()) for root in reader.roots] == [root["/"] for root in described["header"]["roots"]]
    assert found == [
        (each["cid"]["/"], each["blockOffset"], each["blockLength"], False) for each in described["blocks"]
    ]


def test_an_independent_decoder_reads_what_we_write():
    header, blocks = libipld.decode_car(FILE)
    assert header == {"version": 1, "roots": [BLOCKS[0][0].binary]}
    assert blocks == {link.binary: dagcbor.decode(data) for link, data in BLOCKS}


def test_version_2_is_read_between_its_paddings_and_before_its_index():
    wrapped = PRAGMA + struct.pack("<16x3Q", 64, len(FILE), 70 + len(FILE)) + bytes(13) + FILE + b"\xff" * 50
    assert read(wrapped) == read(FILE) == ([BLOCKS[0][0]], BLOCKS)
    with pytest.raises(CorruptError, match="cut short"):
        read(wrapped[: 64 + len(FILE) - len(BLOCKS[2][1]) - 39])


def test_a_stream_that_gives_a_byte_at_a_time_will_do():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(1)

    assert [section.link for section in car.Reader(Trickle(FILE), "it")] == [link for link, _ in BLOCKS]


def test_a_file_that_is_cut_anywhere_but_between_blocks_says_so():
    between = {len(b"".join(car.pieces(BLOCKS[0][0], BLOCKS[:count]))) for count in range(3)}
    for length in set(range(500)) - between:
        with pytest.raises(CorruptError, match=f"cut short: it ends after {length} bytes"):
            read(FILE[:length])


@pytest.mark.parametrize("data", [b"step,loss\n1,2\n" * 9, b"PK\x03\x04" + bytes(99), bytes(99), b"\xff" * 99, b"hi\n"])
def test_another_kind_of_file_is_not_taken_for_a_damaged_one(data):
    with pytest.raises(InvalidInputError, match="it is not a CAR file"):
        read(data)


def test_a_later_version_and_a_huge_block_are_refused():
    with pytest.raises(FormatVersionError, match="version 3"):
        read(PRAGMA[:-1] + b"\x03")
    with pytest.raises(CorruptError, match="claims a length of 1099511627812"):
        read(car.header([BLOCKS[0][0]]) + car.block_start(BLOCKS[0][0], 1 << 40))
