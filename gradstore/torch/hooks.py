"""Hook into an optimizer's step, closer to the update than any hook of the user's: those may edit what it sees."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradstore.torch.intercepting import intercepting


@contextmanager
def around_update(optimizer: Any, before: Callable[..., Any], after: Callable[..., None]) -> Iterator[None]:
    def register_ahead(register: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        handle = register(*arguments, **options)
        optimizer._optimizer_step_pre_hooks.move_to_end(pre.id)
        return handle

    # Where the step is compiled, the hooks must not be.
    with (
        optimizer.register_step_pre_hook(torch.compiler.disable(before)) as pre,
        optimizer.register_step_post_hook(torch.compiler.disable(after)) as post,
        intercepting(optimizer, "register_step_pre_hook", register_ahead),
    ):
        optimizer._optimizer_step_post_hooks.move_to_end(post.id, last=False)
        yield
