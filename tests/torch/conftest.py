import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def uncompiled():
    """torchao compiles its update for each shape, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield
