import io
import json
import re
import tempfile
from pathlib import Path

import pytest

import gradstore
from gradstore import CorruptError, InvalidInputError, NotFoundError, StorageError
from gradstore.blocks.remote import kubo as client
from gradstore.ipld.link import Link
from gradstore.transfer import ipfs as transfer
from stress import servers
from tests.helpers import first_block
from tests.transfer.conftest import need
from tests.transfer.histories import assert_copy, bulky, exported, grow, is_empty, sections


def pins(kubo):
    return kubo.run("pin", "ls", "--type=recursive", "--quiet").decode().split()


def test_kubo_imports_pins_and_walks_our_car_and_exports_the_same_blocks(store, other, rng, kubo, ipfs, tmp_path):
    grow(store, rng, 12)
    bulky(store, rng, 1, megabytes=2)
    [root] = store.export_car("run", tmp_path / "run.car").roots
    assert b"success" in kubo.run("dag", "import", tmp_path / "run.car")
    kubo.run("repo", "gc")
    assert pins(kubo) == [str(root)]
    assert json.loads(kubo.run("dag", "get", f"{root}/refs/run/parents/0/parents/0/step")) == 10
    theirs = kubo.run("dag", "export", root)
    assert sorted(sections(theirs)[1]) == sorted(sections(exported(store))[1])
    other.import_car(io.BytesIO(theirs))
    assert_copy(other, store)
    with gradstore.open(tmp_path / "third") as third:
        older = store.info("run@4").cid
        assert third.import_car(io.BytesIO(kubo.run("dag", "export", older))).heads == (older,)
        assert_copy(third, store, older)


@pytest.mark.parametrize("kind", ["whole", "expired", "shallow"])
def test_one_pin_keeps_a_ref_through_the_nodes_gc(store, other, rng, kubo, ipfs, tmp_path, kind):
    grow(store, rng, 8)
    other.pull(store.path, "run", depth=3 if kind == "shallow" else None)
    if kind == "expired":
        other.expire("run", keep_last=2)
    for _ in range(3):
        grow(other, rng, 2)
        [root] = other.push(ipfs, "run").roots
        kubo.run("repo", "gc")
    assert [each == str(root) for each in pins(kubo)] == [kind == "whole"]
    for number, address in enumerate([ipfs, f"{ipfs}/{root}"]):
        with gradstore.open(tmp_path / f"copy{number}") as copy:
            copy.pull(address)
            assert_copy(copy, other)


def test_a_gc_of_the_node_at_any_moment_of_a_push_leaves_the_ref_readable(store, other, kubo, ipfs, monkeypatch):
    def call_after_a_gc(self, *arguments, **options):
        call(self, "repo/gc")
        return call(self, *arguments, **options)

    call = client.Kubo.call
    store.put(1, ref="run")
    with monkeypatch.context() as patch:
        patch.setattr(client.Kubo, "call", call_after_a_gc)
        [root] = store.push(ipfs).roots
    assert pins(kubo) == [str(root)]
    other.pull(ipfs)
    assert_copy(other, store)


def test_a_bare_cid_is_fetched_from_the_daemon_of_this_machine(store, other, rng, kubo, ipfs, monkeypatch):
    monkeypatch.setenv("IPFS_PATH", str(kubo.folder))
    assert client.local_api() == ipfs.removeprefix("ipfs+")
    grow(store, rng, 4)
    store.push("ipfs://", "run")
    older = store.info("run@2").cid
    assert other.pull(f"ipfs://{older}", to="older").refs == {"older": older}
    with pytest.raises(InvalidInputError, match="without a CID"):
        store.push(f"ipfs://{older}", "run")
    with pytest.raises(NotFoundError, match="cannot find"):
        other.pull(f"ipfs://{Link.to_node(b'')}")
    with pytest.raises(InvalidInputError, match="no gradstore history"):
        other.pull(f"ipfs://{first_block(store, 'run', 'moving')}")


def test_a_block_that_the_node_has_lost_is_noticed_either_way(store, other, rng, kubo, ipfs):
    grow(store, rng, 4)
    [root] = store.push(ipfs, "run").roots
    kubo.run("pin", "rm", root)
    kubo.run("block", "rm", lost := first_block(store, "run@1", "moving"))
    with pytest.raises(CorruptError, match=f"{lost} is missing"):
        other.pull(ipfs, "run")
    assert is_empty(other)
    store.put(1, ref="run")
    with pytest.raises(StorageError, match="pin"):
        store.push(ipfs, "run")
    with gradstore.open(ipfs, "r") as there:
        assert there.info("run").step == 3


def test_wrong_bytes_and_a_failed_pin_behind_http_200_are_caught(store, other, rng, kubo, ipfs):
    store.put({"text": "a marker in a version"}, ref="run")
    store.push(ipfs, "run")
    with servers.Proxy(kubo.port) as proxy:
        url = f"ipfs+http://{servers.HOST}:{proxy.port}"
        proxy.edit = lambda data: data.replace(b"a marker", b"a forger")
        with pytest.raises(CorruptError, match="do not match"):
            other.pull(url, "run")
        proxy.edit = lambda data: re.sub(
            rb'"Cid":.*"PinErrorMsg":""', lambda m: b'"PinErrorMsg":"no"'.rjust(len(m[0])), data
        )
        store.put(2, ref="run")
        with pytest.raises(StorageError, match="did not take all blocks: no"):
            store.push(url, "run")
    assert is_empty(other)


def test_a_node_that_dies_halfway_leaves_the_ref_valid_and_the_push_resumes(store, other, rng, kubo, ipfs, monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 1 << 20)
    monkeypatch.setattr(client, "PAUSES", (0,))
    bulky(store, rng, 1)
    store.push(ipfs, "run")
    bulky(store, rng, 24)
    try:
        with pytest.raises(StorageError, match="cannot reach the Kubo node"):
            store.push(ipfs, "run", progress=lambda done, total: 6 * done > total and kubo.kill())
    finally:
        kubo.kill()
        kubo.start()
    assert other.pull(ipfs, "run").versions == 1
    assert store.push(ipfs, "run").moved_bytes < 18 << 20
    assert len(pins(kubo)) == 1
    other.pull(ipfs, "run")
    assert_copy(other, store)


def test_a_node_on_this_machine_is_not_asked_through_a_proxy(store, kubo, ipfs, monkeypatch):
    store.put(1, ref="run")
    with servers.Proxy(kubo.port) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{servers.HOST}:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        store.push(ipfs)
    assert proxy.requests == []


def test_a_whole_history_that_is_forced_over_a_partial_one_is_pinned_by_its_manifest(store, other, rng, kubo, ipfs):
    grow(store, rng, 5)
    other.pull(store.path, depth=3)
    other.expire("run", keep_last=1)
    other.push(ipfs)
    store.put(1, ref="new")
    [root] = store.push(ipfs, "new", to="run", force=True).roots
    assert pins(kubo) == [str(root)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("/ip6/::1/tcp/5/http\n", "http://[::1]:5"),
        ("/dns4/localhost/tcp/5/tls/http", "https://localhost:5"),
        ("/ip4/127.0.0.1/udp/5", InvalidInputError),
        (None, StorageError),
    ],
)
def test_ipfs_path_never_falls_back_to_the_default_port(tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("IPFS_PATH", str(tmp_path))
    if written:
        (tmp_path / "api").write_text(written)
    if isinstance(meant, str):
        assert client.local_api() == meant
    else:
        with pytest.raises(meant, match=re.escape(str(tmp_path / "api"))):
            client.local_api()


def test_a_node_is_reached_through_its_socket(store, other, rng, monkeypatch):
    need("ipfs")
    grow(store, rng, 2)
    with tempfile.TemporaryDirectory() as folder:  # a socket's path has to be short
        node = servers.Kubo(Path(folder))
        node.run(
            "config", "--json", "Addresses.API", f'["/unix{folder}/socket", "/ip4/{servers.HOST}/tcp/{node.port}"]'
        )
        monkeypatch.setenv("IPFS_PATH", folder)
        with node:
            assert client.local_api() == f"unix:{folder}/socket"
            store.push("ipfs://")
            other.pull(node.url)
    assert_copy(other, store)


def test_a_busy_gateway_is_tried_again_and_a_need_for_authorization_is_named(store, other, kubo, ipfs):
    store.put(1, ref="run")
    store.push(ipfs)
    with servers.Proxy(kubo.port) as proxy:
        url, statuses = f"ipfs+http://{servers.HOST}:{proxy.port}", iter([b"503"])
        proxy.edit = lambda data: re.sub(rb"(?<=^HTTP/1.1 )\d+", lambda found: next(statuses, found[0]), data)
        assert other.pull(url).refs == dict(store.refs)
        statuses = iter([b"403"])
        with pytest.raises(StorageError, match="HTTP 403; it needs authorization"):
            other.pull(url)
