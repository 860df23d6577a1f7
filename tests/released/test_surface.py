"""A program that was written against a release keeps working. No line of surface.txt is ever removed or changed."""

from pathlib import Path

from tests.released import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_every_released_name_argument_verb_and_flag_is_still_there():
    assert sorted(PINNED.difference(surface.lines())) == []


def test_nothing_becomes_public_without_being_pinned():
    assert [line for line in surface.lines() if line not in PINNED] == []
