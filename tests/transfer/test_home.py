"""Every path that a transfer takes may start with `~`."""

import json
import os
from pathlib import Path

import obstore
import pytest

import gradstore
from gradstore.blocks.remote import bucket, kubo


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    yield home
    assert not (tmp_path / "~").exists()


class CustomPath:
    def __init__(self, text):
        self._text = text

    def __fspath__(self):
        return self._text


@pytest.mark.parametrize("kind", [str, Path, CustomPath])
def test_car_files_remotes_and_stores_may_be_named_from_home(store, home, kind):
    refs = {"run": store.put(1, ref="run")}
    store.export_car("run", kind("~/run.car"))
    store.push(kind("~/remote"))
    with gradstore.open(kind("~/copy")) as copy:
        assert copy.import_car(kind("~/run.car")).refs == store.push(kind("~/copy")).refs == refs
    for address in map(kind, ("~/run.car", "~/remote", "~/copy")):
        assert store.pull(address).refs == refs
        with gradstore.open(address, "r") as there:
            assert there.get("run") == 1
    assert sorted(os.listdir(home)) == ["copy", "remote", "run.car"]


def test_the_folder_of_a_kubo_node_may_be_named_from_home(home, monkeypatch):
    (home / "api").write_text("/ip4/127.0.0.1/tcp/1")
    monkeypatch.setenv("IPFS_PATH", "~")
    assert kubo.local_api() == "http://127.0.0.1:1"


@pytest.mark.parametrize("name", ["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"])
def test_obstore_reads_a_service_account_from_home(home, monkeypatch, name):
    """Creating the client reads the file, and sends no request."""
    monkeypatch.setenv(name, "~/key.json")
    with pytest.raises(gradstore.InvalidInputError, match="cannot use gs://runs"):
        bucket.Bucket("gs://runs")
    key = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    (home / "key.json").write_text(json.dumps(key))
    bucket.Bucket("gs://runs")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://runs", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("s3://runs", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        ("gs://runs", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("az://runs", "AZURE_FEDERATED_TOKEN_FILE"),
    ],
)
def test_obstore_is_given_the_expanded_path_of_a_credential_file(home, monkeypatch, url, name):
    user = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    (home / "token").write_text(json.dumps(user))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv(name, "~/token")
    clients, from_url = [], obstore.store.from_url
    monkeypatch.setattr(obstore.store, "from_url", lambda *url, **options: clients.append(from_url(*url, **options)))
    bucket.Bucket(url)  # the client is never used, so no request is sent
    assert str(home / "token") in clients[0].config.values()
