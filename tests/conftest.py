import os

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


@pytest.fixture
def store(tmp_path):
    with gradstore.open(tmp_path / "store") as opened:
        yield opened


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def reads(monkeypatch):
    """The links of the blocks that have been read since the list was last cleared."""
    links, borrow = [], gradstore.blocks.local.LocalDatabase.borrow

    def recording(self, wanted, use):
        links.extend(wanted)
        return borrow(self, wanted, use)

    monkeypatch.setattr(gradstore.blocks.local.LocalDatabase, "borrow", recording)
    return links
