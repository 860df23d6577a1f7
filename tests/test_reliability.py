"""The quick forms of the stress tests. Each runs in a process of its own, and fails if a promise is broken."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from gradstore.codecs import registry
from stress import full
from tests.helpers import ROOT
from tests.transfer.conftest import need

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the stress tests fork, preload and read /proc"),
]


@pytest.fixture
def stress(tmp_path):
    def run(section):
        command = [sys.executable, "-m", "stress", section, "--quick", "--here", "--work", tmp_path]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_the_store_agrees_with_a_plain_model(stress):
    seen = stress("model")
    assert min(seen[what] for what in ("puts", "versions expired", "blocks freed", "compactions")) > 0


def test_kills_and_ctrl_c_lose_no_acknowledged_version(stress):
    seen = stress("kills")
    assert min(seen[how][operation] for how in ("SIGKILL", "SIGINT") for operation in ("put", "gc", "compact")) > 0


@pytest.mark.skipif(not shutil.which("cc"), reason="the library that fails system calls needs a C compiler")
def test_failing_any_write_leaves_the_store_sound(stress):
    seen = stress("faults")
    assert min(seen[name]["refused"] for name in ("create", "put", "set_ref", "drop", "expire", "gc", "compact")) > 3


def test_writing_resumes_after_a_full_disk(stress, tmp_path):
    if not full.is_possible(tmp_path):
        pytest.skip("this machine lets no user namespace mount a tmpfs")
    assert stress("full")["resumed after expire and gc alone"]


def test_writers_readers_and_a_gc_loop_lose_no_update_and_read_nothing_wrong(stress):
    seen = stress("crowd")
    assert min(seen["appends"], seen["reads"]["right"], seen["gc"]["rounds"]) > 0


def test_a_run_with_a_budget_and_a_remote_survives_kills_and_outages(stress):
    need("minio")
    seen = stress("soak")
    assert min(seen["local steps checked"], seen["steps restorable from the remote"]) > 100
    assert seen["restorable at the end"].count("(") > 2  # the budget has thinned the run


def test_a_flipped_bit_never_gives_wrong_data_and_never_misleads_gc(stress):
    assert stress("flips")["in pages of keys"]["gc refused"]


def test_cut_and_flipped_payloads_of_every_codec_raise_only_our_errors(stress):
    seen = stress("payloads")
    assert seen["codecs"] == len(registry._BUILT_IN) - 1  # a fingerprint has none
    assert min(seen["cut"]["CorruptError"], seen["flipped"]["CorruptError"]) > 500


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="atheris is not installed")
def test_fuzzed_nodes_and_payloads_raise_only_our_errors(stress):
    seen = stress("fuzz")
    assert min(seen["nodes"]["edges"], seen["payloads"]["edges"]) > 500


def test_fuzzed_tapes_run_or_raise_only_our_errors(stress):
    assert {"ran", "CorruptError", "ReplayError"} <= set(stress("tapes")["outcomes"])
