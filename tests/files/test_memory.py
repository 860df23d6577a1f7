"""The peak resident size of a put and a get, which is measured in a new process."""

import subprocess
import sys

import numpy as np
import pytest

from gradstore import files

SCRIPT = """
import re
from pathlib import Path
import gradstore
from gradstore import files

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

with gradstore.open("store", threads=16) as store:
    for name in ("warm-up", "model"):
        before = peak()
        files.put(store, f"{name}.safetensors", ref=name)
        files.get(store, name, "back.safetensors")
        files.get(store, name, "converted.safetensors", names="*")
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("count", "mebibytes", "limit"), [(3, 96, 160), (24, 16, 100)])
def test_few_tensors_are_in_memory_at_a_time_however_many_threads_read_them(tmp_path, count, mebibytes, limit):
    tensor = np.ones(mebibytes << 18, np.float32)
    files.save({"w": tensor[: 1 << 22]}, tmp_path / "warm-up.safetensors")
    files.save(dict.fromkeys(map(str, range(count)), tensor), tmp_path / "model.safetensors")
    growth = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    assert int(growth) < limit
