import os
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gradstore

# The tests run in several processes, whose idle OpenMP threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu", help="where tests/torch/device runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs only with --device=cuda")
    config.addinivalue_line("markers", "slow: `make test-slow` runs it, and `make test` does not")
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic algorithms ask for


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu":
        config.hook.pytest_deselected(items=[each for each in items if each.get_closest_marker("cuda")])
        items[:] = [each for each in items if not each.get_closest_marker("cuda")]


@pytest.fixture(autouse=True)
def no_terminal_width(monkeypatch):
    """`gradstore log` cuts its lines to $COLUMNS, which the shell or readline may have set."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def store(tmp_path):
    with gradstore.open(tmp_path / "store") as opened:
        yield opened


@pytest.fixture
def no_warnings():
    """A warning of gradstore is an error, since only a run without one is promised to restore."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="gradstore")
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def reads(monkeypatch):
    """The links of the blocks that have been read since the list was last cleared."""
    links, borrow = [], gradstore.blocks.lmdb.local.LocalDatabase.borrow

    def recording(self, wanted, use):
        links.extend(wanted)
        return borrow(self, wanted, use)

    monkeypatch.setattr(gradstore.blocks.lmdb.local.LocalDatabase, "borrow", recording)
    return links
