import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

KERNELS = """
from gradstore.runtime.jit import kernel

@kernel
def double(number):
    return 2 * number

@kernel
def quadruple(number):
    return double(double(number))

print(quadruple(3), sum(quadruple.stats.cache_hits.values()))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, tmp_path / "kernels.py"]
    return lambda: subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(("files", "share"), [("*.nb?", 0), ("*.nbi", 0.5), ("*.nbc", 0.5)])
def test_a_damaged_kernel_cache_is_rebuilt(run, tmp_path, files, share):
    assert run().stdout == "12 0\n"
    for file in tmp_path.rglob(files):
        os.truncate(file, int(share * file.stat().st_size))
    assert run().stdout == "12 0\n"
    assert run().stdout == "12 1\n"


def test_a_kernel_cache_that_cannot_be_rebuilt_is_named(run, tmp_path):
    run()
    for file in list(tmp_path.rglob("*.nbi")):
        file.unlink()
        file.mkdir()
    last_line = run().stderr.splitlines()[-1]
    assert f"StorageError: cannot use the cache of compiled kernels in {tmp_path / 'cache'}" in last_line
