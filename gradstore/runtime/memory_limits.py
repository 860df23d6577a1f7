"""A few bytes can declare a huge array, so its size is held against this machine's memory before it is allocated."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradstore.errors import LimitError

SURE_BYTES = 64 << 20  # not worth asking the system about

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@contextmanager
def check_memory(size: int, what: str) -> Iterator[None]:
    """Refuse `size` bytes that cannot fit. Where less is free than there is, the allocation's failure is reported."""
    if size > SURE_BYTES and size > (most := memory_bytes()):
        raise LimitError(f"{what} decodes to {size} bytes, and this process can have {most}; ask for fewer tensors")
    try:
        yield
    except MemoryError:
        raise LimitError(f"{what} decodes to {size} bytes, and memory ran out; ask for fewer tensors") from None


def memory_bytes() -> int:
    """The least of the machine's memory, the container's, and the cap on this process's address space."""
    limits = [sys.maxsize]
    if os.name == "posix":
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limit for limit in limits if limit > 0)
