"""Do a hook's work on PyTorch's own threads.

After each operation they spin for some milliseconds. Where they fill the machine, any other thread gets half a core.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradstore.runtime import workers
from gradstore.runtime.pool import default_threads
from gradstore.runtime.workers import LARGE_BYTES, Job

MAX_THREADS = 8  # OpenMP keeps its threads only while all take part, and more would queue for the GIL
MIN_BYTES = 2 << 20

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _parallel() -> Callable[..., None] | None:
    """What `#pragma omp parallel` compiles to, in the runtime that PyTorch is linked with."""
    function: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes, function.restype = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function  # type: ignore[no-any-return]


def fills_machine() -> bool:
    """Whether PyTorch's threads leave too few cores for others, and `run` can use them."""
    return max(default_threads() // 2, 1) < torch.get_num_threads() <= MAX_THREADS and bool(_parallel())


def run(jobs: list[Job]) -> None:
    """Do all jobs, in any order."""
    large = sorted((job for job in jobs if job.size >= LARGE_BYTES), key=lambda job: -job.size)
    if sum(job.size for job in large) < MIN_BYTES or not (parallel := _parallel()):
        return workers.run(jobs, 1)
    workers.run([job for job in jobs if job.size < LARGE_BYTES], 1)  # these are mostly Python
    pending, errors = iter(large), []

    def work(_: object) -> None:
        try:
            for job in pending:
                job.work()
        except BaseException as error:  # none can pass through C
            errors.append(error)

    parallel(_Task(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return None
