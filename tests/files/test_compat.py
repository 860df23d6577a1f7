"""If one of these tests fails, a library writes other names into its pickles: add them to files/compat.py."""

import torch

from gradstore.files import compat


def test_pytorch_still_has_every_function_that_its_pickles_name():
    modules = (torch._utils, torch._tensor, torch.serialization)
    assert [name for name in compat.TORCH_BUILDERS if not any(hasattr(each, name) for each in modules)] == []
