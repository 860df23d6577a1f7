import pytest

import gradstore


@pytest.fixture
def store(tmp_path):
    with gradstore.open(tmp_path / "store", trust_tapes=True) as store:
        yield store


@pytest.fixture
def untrusting(store):
    with gradstore.open(store.path) as other:
        yield other
