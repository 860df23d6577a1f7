import http.server
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import obstore
import pytest

import gradstore
from gradstore import CorruptError, InvalidInputError, NotFoundError, StorageError
from gradstore import tensorlogic as tl
from gradstore.blocks.remote import bucket, index, packs
from gradstore.blocks.remote.objects import Folder, RangeReader
from gradstore.ipld.link import Link
from gradstore.runtime.threads import overlapped
from stress import servers
from tests.helpers import ROOT, python
from tests.transfer.histories import assert_copy, bulky, grow, is_empty, sections

KILLED_PUSH = """
import os, sys, gradstore
from gradstore.blocks.remote import packs
packs.PACK_BYTES = 1 << 20
store = gradstore.open(sys.argv[1], "r")
store.push(sys.argv[2], "run", progress=lambda done, total: 2 * done > total and os.kill(os.getpid(), 9))
"""


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 1 << 20)


@pytest.fixture
def few_retries(monkeypatch):
    monkeypatch.setitem(bucket.RETRIES, "max_retries", 1)


def fingerprints(store, rng, count, ref="run"):
    for _ in range(count):
        store.put({f"layer{layer}": rng.random(4) for layer in range(8)}, ref=ref, codec="fingerprint")


def step_at(remote):
    with gradstore.open(remote, "r") as there:
        assert there.verify(deep=True).problems == []
        return there.info("run").step


def test_many_versions_take_few_requests_and_so_does_each_further_step(store, other, rng, watched_s3):
    url, proxy = watched_s3
    fingerprints(store, rng, 300)
    store.push(url, "run")
    assert 0 < len(proxy.requests) <= 10
    for _ in range(40):
        fingerprints(store, rng, 1)
        proxy.reset()
        store.push(url, "run")
        assert 0 < len(proxy.requests) <= 10, proxy.requests
    other.pull(url, "run")
    assert other.verify().versions == 340


def test_diverge_between_remote_runs_downloads_kilobytes_and_a_get_just_its_tensor(store, rng, watched_s3):
    url, proxy = watched_s3
    for step in range(400):
        store.put({"small": np.full(4, step), "large": rng.random(8192)}, ref="good", codec="raw")
    store.set_ref("bad", "good@249")
    for step in range(250, 400):
        store.put({"small": np.full(4, -step)}, ref="bad")
    assert store.push(url).moved_bytes > 25e6
    with gradstore.open(url, "r") as there:
        proxy.reset()
        assert tl.diverge(there, "good", "bad").step == 250
        assert proxy.bytes_down < 150e3
        version = there.info("good@100")
        proxy.reset()
        assert there.get(version, names="small")["small"][0] == 100
        assert 0 < proxy.bytes_down < 10e3
        proxy.reset()
        there.get(version, names="small")
        assert proxy.requests == []
        assert len(list(there.log("good"))) == 400
        assert len(proxy.requests) < 400
    with gradstore.open(url, "r") as there:
        assert there.info(str(version)[-8:]) == version


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_killed_push_leaves_the_ref_valid_and_resumes(store, other, rng, kind, request, small_packs):
    remote = request.getfixturevalue(kind)
    bulky(store, rng, 1)
    store.push(remote, "run")
    bulky(store, rng, 24)
    done = subprocess.run([sys.executable, "-c", KILLED_PUSH, store.path, remote], cwd=ROOT, check=False)
    assert (done.returncode, step_at(remote)) == (-signal.SIGKILL, 0)
    bulky(store, rng, 1)
    assert store.push(remote, "run").moved_bytes < 14 << 20
    other.pull(remote, "run")
    assert_copy(other, store)


def test_a_server_that_dies_halfway_leaves_the_ref_valid_and_both_ways_resume(
    store, other, rng, own_minio, use_s3, small_packs, few_retries
):
    url = use_s3(own_minio.port)
    bulky(store, rng, 1)
    store.push(url, "run")
    bulky(store, rng, 32)

    def kill_midway(done, total):
        if 3 * done > total:
            own_minio.kill()

    with pytest.raises(StorageError, match=f"cannot (write to|read) {url}"):
        store.push(url, "run", progress=kill_midway)
    own_minio.start()
    assert step_at(url) == 0
    assert store.push(url, "run").moved_bytes < 23 << 20
    with pytest.raises(StorageError, match=f"cannot read {url}"):
        other.pull(url, "run", progress=kill_midway)
    assert is_empty(other)
    own_minio.start()
    assert other.pull(url, "run").moved_bytes < 23 << 20
    assert_copy(other, store)


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("gets_through", [False, True])
def test_whichever_write_fails_the_ref_is_old_or_new_and_the_next_push_ends_well(
    store, rng, folder, monkeypatch, failing, gets_through
):
    grow(store, rng, 2)
    store.push(folder, "run")
    grow(store, rng, 2)
    names = []

    def flaky(method):
        def write(objects, name, data):
            names.append(name)
            result = method(objects, name, data) if gets_through or len(names) != failing + 1 else None
            if len(names) == failing + 1:
                raise StorageError("the answer was lost")
            return result

        return write

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", flaky(Folder.write))
        patch.setattr(Folder, "create", flaky(Folder.create))
        if (failing, gets_through) == (2, True):  # it reads the ref back, and finds that it has moved
            store.push(folder, "run")
        else:
            with pytest.raises(StorageError, match="the answer was lost"):
                store.push(folder, "run")
    assert [name.split("/")[0] for name in names[: failing + 1]] == ["packs", "index", "log", "refs"][: failing + 1]
    assert step_at(folder) == (3 if failing + gets_through > 2 else 1)
    store.push(folder, "run")
    assert step_at(folder) == 3
    assert (folder / "refs" / "run").read_bytes() == (folder / "log" / "run" / "1").read_bytes()


def test_any_damage_to_a_remote_gives_the_right_data_or_a_corrupt_error(store, rng, folder, tmp_path):
    grow(store, rng, 3, shape=(4, 4))
    store.push(folder, "run")
    refused = 0
    for file in [path for path in folder.rglob("*") if path.is_file() and "log" not in path.parts]:
        sound = file.read_bytes()
        places = rng.integers(len(sound), size=12)
        flipped = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in places]
        for data in [*flipped, *(sound[:at] for at in places[:4]), bytes(len(sound)), b""]:
            file.write_bytes(data)
            with gradstore.open(tmp_path / rng.bytes(8).hex()) as other:
                try:
                    other.pull(folder, "run")
                except CorruptError:
                    refused += 1
                    assert is_empty(other)
                else:
                    assert_copy(other, store)
        file.write_bytes(sound)
    assert refused > 40


@pytest.mark.parametrize("damage", ["flipped", "cut", "lost"])
def test_wrong_bytes_in_a_bucket_are_a_corrupt_error(store, other, rng, s3, minio, damage):
    bulky(store, rng, 2)
    store.push(s3, "run")
    client = minio.client(s3.rpartition("/")[2])
    [name] = [each["path"] for each in client.list("packs").collect()]
    data = bytes(client.get(name).bytes())
    assert len(sections(data)[1]) == 4
    client.delete(name)
    if damage != "lost":
        client.put(name, data[:-1] + bytes([data[-1] ^ 1]) if damage == "flipped" else data[:5000])
    with pytest.raises(CorruptError):
        other.pull(s3, "run")
    assert is_empty(other)
    with gradstore.open(s3, "r") as there:
        with pytest.raises(CorruptError):
            there.get("run")
        assert not there.verify().ok


def test_a_dropped_connection_is_tried_again(store, other, rng, watched_s3):
    url, proxy = watched_s3
    grow(store, rng, 3)
    answers = iter(range(10_000))

    def drop_some(data):
        if data.startswith(b"HTTP/1.1") and next(answers) % 2:
            raise OSError
        return data

    proxy.edit = drop_some
    store.push(url, "run")
    other.pull(url, "run")
    assert_copy(other, store)


def test_a_conditional_write_that_s3_answers_with_409_is_tried_again(store, other, watched_s3, minio):
    """obstore reports that answer as it does an object that exists, although nothing was written."""
    url, proxy = watched_s3
    store.put(1, ref="run")
    refused = []

    def conflict_once(data):
        if not refused and proxy.requests[-1].startswith("PUT") and "/log/run/0 " in proxy.requests[-1]:
            refused.append(minio.client(url.rpartition("/")[2]).delete("log/run/0"))
            return b"HTTP/1.1 409 Conflict\r\nContent-Length: 0\r\n\r\n"
        return data

    proxy.edit = conflict_once
    store.push(url, "run")
    assert refused
    assert other.pull(url, "run").refs == dict(store.refs)


def test_a_listing_covers_every_page_of_the_answer(watched_s3):
    url, proxy = watched_s3
    objects, names = bucket.Bucket(url), [f"{number:04}" for number in range(1001)]
    list(overlapped(lambda name: objects.write(f"packs/{name}", b""), names))
    proxy.reset()
    assert sorted(objects.names("packs")) == names
    assert len(proxy.requests) > 1
    assert len(objects.listing("packs")) == len(names)


def test_credentials_are_never_stored_or_printed(store, s3, minio, monkeypatch):
    store.put(1, ref="run")
    store.push(s3, "run")
    client = minio.client(s3.rpartition("/")[2])
    stored = b"".join(bytes(client.get(each["path"]).bytes()) for each in client.list().collect())
    assert servers.SECRET.encode() not in stored + (store.path / "data.mdb").read_bytes()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", hidden := "wrong-" + "secret")
    for address, error, words in [
        (s3, StorageError, "SignatureDoesNotMatch"),
        (f"s3://{servers.KEY}:{hidden}@runs/x", InvalidInputError, "takes no credentials"),
        (f"s3://{servers.KEY}:12/{hidden}@runs/x", InvalidInputError, "takes no credentials"),
        (f"s3://runs/x?sig={hidden}", InvalidInputError, "takes no credentials"),
    ]:
        with pytest.raises(error, match=words) as raised:
            store.push(address, "run")
        printed = "".join(traceback.format_exception(raised.value))
        assert hidden not in printed
        assert servers.KEY not in printed


def test_a_missing_bucket_and_an_empty_prefix_are_named(store, s3):
    store.put(1, ref="run")
    with pytest.raises(NotFoundError, match="bucket of s3://nothing/x does not exist"):
        store.push("s3://nothing/x", "run")
    with pytest.raises(NotFoundError, match=f"nothing has been pushed to {s3}"):
        gradstore.open(s3, "r")
    with pytest.raises(NotFoundError, match="has no ref"):
        store.pull(s3)


def test_an_obstore_store_serves_as_a_remote(store, other, rng, minio):
    grow(store, rng, 2)
    store.push(client := minio.client("given"), "run")
    other.pull(client)
    assert_copy(other, store)
    with gradstore.open(client, "r") as there:
        assert_copy(there, store)


def test_a_forked_child_is_told_to_use_spawn_and_the_parent_reads_on(store, s3):
    store.put(7, ref="run")
    store.push(s3, "run")
    code = """
import multiprocessing, sys, gradstore
def child():
    try:
        print(there.get("run"))
    except gradstore.InvalidInputError as error:
        print(error)
there = gradstore.open(sys.argv[1], "r")
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join(60)
process.kill()
print(there.get("run"))
"""
    child, parent = python(code, s3).splitlines()
    assert parent == "7"
    assert "spawn" in child


def test_the_index_finds_every_block_and_stays_a_few_segments(tmp_path, rng):
    table, segments, known = index.Index(RangeReader(Folder(tmp_path))), [], {}
    for number in range(120):
        links = [Link.to_raw(rng.bytes(8)) for _ in range(3000 if number == 5 else rng.integers(1, 30))]
        known |= (new := {link: index.Location(rng.bytes(16), at, number) for at, link in enumerate(links)})
        table.segments = segments = table.extend(segments, new)
        assert len(segments) <= math.log2(len(known)) + 2
    assert {link: table.find(link) for link in list(known)[::7]} == dict(list(known.items())[::7])
    assert table.find_all([*known, Link.to_raw(b"")]) == known
    assert table.find_all(few := list(known)[100:102]) == {link: known[link] for link in few}
    assert [table.find(Link.to_raw(bytes([number]))) for number in range(50)] == [None] * 50


def test_a_step_on_top_of_expired_ones_takes_few_requests_too(store, rng, watched_s3):
    url, proxy = watched_s3
    grow(store, rng, 3, shape=(4, 4))
    store.expire("run", keep_last=1)
    store.push(url, "run")
    for _ in range(8):
        fingerprints(store, rng, 1)
        proxy.reset()
        store.push(url, "run")
        assert 0 < len(proxy.requests) <= 10, proxy.requests


def test_a_damaged_list_of_expired_versions_stops_a_push(store, rng, folder):
    grow(store, rng, 3)
    store.expire("run", keep_last=0)
    store.push(folder)
    [file] = (folder / "expired").iterdir()
    file.write_bytes(file.read_bytes()[:36])
    with pytest.raises(CorruptError, match=r"expired/.* is damaged"):
        store.push(folder)


def test_a_path_in_a_bucket_may_hold_an_at_sign(store, other, s3):
    store.put(1, ref="run")
    store.push(f"{s3}/me@example.org")
    assert other.pull(f"{s3}/me@example.org").refs == dict(store.refs)


@pytest.mark.parametrize("silent_from", [b"GET", b"PUT"])
def test_ctrl_c_ends_a_push_to_a_silent_server(store, watched_s3, silent_from):
    url, proxy = watched_s3
    store.put(1, ref="run")
    is_silent, may_answer = threading.Event(), threading.Event()

    def hold_back(data):
        if proxy.requests[-1].encode().startswith(silent_from):
            is_silent.set()
            may_answer.wait()
        return data

    proxy.edit = hold_back
    code = "import signal, gradstore.cli; signal.signal(2, signal.default_int_handler); gradstore.cli.main()"
    command = [sys.executable, "-c", code, "-s", store.path, "push", url]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as push:
        try:
            assert is_silent.wait(120)
            push.send_signal(signal.SIGINT)
            assert (push.wait(50), push.stderr.read().strip()) == (3, b"gradstore: interrupted")
        finally:
            may_answer.set()
            push.kill()


def test_a_large_upload_is_not_subject_to_the_read_timeout(store, rng, watched_s3, monkeypatch, few_retries):
    url, proxy = watched_s3
    monkeypatch.setitem(bucket.TIMEOUTS, "read_timeout", "100ms")
    proxy.edit = lambda data: time.sleep(0.3) or data  # to the client, like a request that is long on its way
    objects = bucket.Bucket(url)
    objects.write("pack", rng.bytes(1 << 20))
    assert objects.create("entry", rng.bytes(1 << 20))
    with pytest.raises(StorageError, match="cannot read"):
        objects.read("pack")


def test_environment_variables_set_the_options_of_the_client(store, minio, use_s3, monkeypatch):
    store.put(1, ref="run")
    with servers.Proxy(minio.port) as proxy:
        url = use_s3(minio.port)
        monkeypatch.setenv("AWS_PROXY_URL", f"http://{servers.HOST}:{proxy.port}")
        store.push(url)
    assert any(request.startswith(f"PUT http://{servers.HOST}:{minio.port}/") for request in proxy.requests)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}", "AWS_ENDPOINT_URL must be a URL"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:{port} ", "AWS_ENDPOINT_URL must be a URL"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:{port}/<", "as it is set up"),
        ("AWS_ACCESS_KEY_ID", "from-a-dos-file\r", "AWS_ACCESS_KEY_ID holds a line break"),
        ("AWS_SESSION_TOKEN", "a-token\n", "AWS_SESSION_TOKEN holds a line break"),
        ("AWS_CONDITIONAL_PUT", "disabled", "as it is set up: .* conditional put is disabled"),
        ("AWS_TIMEOUT", "soon", "cannot use s3://"),
    ],
)
def test_an_invalid_environment_variable_is_named(store, s3, minio, monkeypatch, name, value, words):
    store.put(1, ref="run")
    monkeypatch.setenv(name, value.format(port=minio.port))
    with pytest.raises(InvalidInputError, match=words):
        store.push(s3)


def test_a_server_in_place_of_a_bucket_and_an_object_that_is_no_store_are_refused(store, s3, minio):
    with pytest.raises(InvalidInputError, match="AWS_ENDPOINT_URL"):
        store.pull(f"s3://{servers.HOST}:{minio.port}/runs")
    with pytest.raises(InvalidInputError, match="expected a path or a URL"):
        store.pull(obstore.Bytes(b""))


AZURE = {"AZURE_STORAGE_ACCOUNT_NAME": "account", "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk="}
GOOGLE = {
    "GOOGLE_SERVICE_ACCOUNT_KEY": '{"disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}'
}


@pytest.mark.parametrize(
    ("url", "keys", "endpoint", "code"),
    [
        ("az://runs/x", AZURE, "AZURE_ENDPOINT", "ContainerNotFound"),
        ("az://runs/x", AZURE, "AZURE_STORAGE_ENDPOINT", "ContainerNotFound"),
        ("gs://runs/x", GOOGLE, "GOOGLE_BASE_URL", "NoSuchBucket"),
    ],
)
def test_the_other_clouds_reach_an_emulator_and_name_a_missing_bucket(store, monkeypatch, url, keys, endpoint, code):
    class NoBucket(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode())

    store.put(1, ref="run")
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    with http.server.HTTPServer((servers.HOST, 0), NoBucket) as server:
        for name, value in (keys | {endpoint: f"http://{servers.HOST}:{server.server_port}"}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for call in (store.push, store.pull):
                with pytest.raises(NotFoundError, match=f"the bucket of {url} does not exist"):
                    call(url)
        finally:
            server.shutdown()
