import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_warnings():
    """A warning of gradstore is an error, since only a run without one is promised to restore."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="gradstore")
        yield


@pytest.fixture
def uncompiled():
    """torchao compiles its update for each shape, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield
