import gc
import sys
import weakref

import numpy as np
import pytest
from multiformats import CID

from gradstore.ipld import compat
from gradstore.ipld import link as links
from gradstore.ipld.link import Link


def test_links_agree_with_multiformats():
    link = Link.to_node(b"\x80")
    cid = link.cid()
    assert cid == CID.decode(str(link))
    assert (cid.version, cid.codec.name, cid.hashfun.name, str(cid)) == (1, "dag-cbor", "sha2-256", str(link))
    assert Link.of(cid) == Link.parse(str(link)) == link
    assert Link.parse(str(link)[:-1] + "1") is None


def test_a_cid_of_version_0_is_spelled_as_ipfs_spells_it():
    text = "QmfEoLyB5NndqeKieExd1rtJzTduQUPEV8TwAYcUiy3H5Z"
    assert str(Link.parse(text)) == text


@pytest.mark.parametrize("base", ["base2", "base16upper", "base32upper", "base36", "base58btc", "base64urlpad"])
def test_a_cid_is_read_in_any_base(base):
    link = Link.to_node(b"\x80")
    assert Link.parse(link.cid().encode(base)) == link


@pytest.mark.parametrize("call", [Link.to_node(b"\x80").cid, lambda: Link.parse("mnist/experiment/number/12345")])
def test_a_step_of_a_loop_keeps_none_of_its_tensors_alive(call):
    def step():
        tensor = np.zeros(1)
        call()
        return weakref.ref(tensor)

    gc.disable()
    try:
        step()
        assert step()() is None
    finally:
        gc.enable()


def test_a_multiformats_whose_private_constructor_has_changed_will_do(monkeypatch):
    link, private = Link.to_node(b"\x80"), CID._new_instance

    def only_for_its_own(kind, base, version, codec, hashfun, digest):
        if sys._getframe(1).f_globals["__name__"] == links.__name__:
            raise TypeError("it takes other arguments now")
        return private(kind, base, version, codec, hashfun, digest)

    monkeypatch.setattr(CID, "_new_instance", only_for_its_own)
    assert str(compat._cid_constructor()(link.binary[2:])) == str(link)
