import itertools
import os
import shutil

import pytest

import gradstore
from stress import servers

_numbers = itertools.count()


def need(program):
    if not shutil.which(program):
        missing = f"`{program}` is not on the PATH; conda-forge has it, in kubo and minio-server"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)


@pytest.fixture
def other(tmp_path):
    with gradstore.open(tmp_path / "other") as opened:
        yield opened


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    need("minio")
    with servers.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def own_minio(tmp_path):
    """A MinIO server that the test may kill."""
    need("minio")
    with servers.Minio(tmp_path / "minio") as server:
        yield server


@pytest.fixture(scope="session")
def kubo(tmp_path_factory):
    need("ipfs")
    with servers.Kubo(tmp_path_factory.mktemp("kubo")) as server:
        yield server


@pytest.fixture
def ipfs(kubo):
    """The URL of the node, with no refs, pins or blocks."""
    import httpx

    def call(command, **parameters):
        return httpx.post(f"{kubo.url.removeprefix('ipfs+')}/api/v0/{command}", params=parameters, timeout=120)

    call("files/rm", arg="/gradstore", force=True)
    for pin in call("pin/ls", type="recursive").json().get("Keys") or ():
        call("pin/rm", arg=pin)
    call("repo/gc")
    return kubo.url


@pytest.fixture
def use_s3(monkeypatch):
    """A function that points the AWS variables at a local port, and returns an unused URL there."""

    def use(port):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in servers.s3_environment(port).items():
            monkeypatch.setenv(name, value)
        return f"s3://{servers.BUCKET}/test-{next(_numbers)}"

    return use


@pytest.fixture
def s3(minio, use_s3):
    return use_s3(minio.port)


@pytest.fixture
def watched_s3(minio, use_s3):
    with servers.Proxy(minio.port) as proxy:
        yield use_s3(proxy.port), proxy


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "remote"


@pytest.fixture(params=["folder", "s3", "ipfs"])
def remote(request):
    return request.getfixturevalue(request.param)
