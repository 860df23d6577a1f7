import json

import numpy as np
import pytest

import gradstore
from gradstore import files
from gradstore.comparison import compare
from tests.codecs.lossy.cases import relative_error, through
from tests.helpers import gradient


@pytest.fixture(autouse=True)
def steps(run, rng):
    for step in range(3):
        files.save({"w": gradient(rng), "n": np.arange(4)}, f"{step}.npz")


def test_compare_measures_every_codec_and_leaves_no_store(run, tmp_path):
    status, printed, _ = run("compare 0.npz 1.npz 2.npz --json")
    results = {each["codec"]: each for each in json.loads(printed)}
    assert status == 0
    assert {codec.partition(":")[0] for codec in results} == {"lossless"} | {
        kind.id for kind in gradstore.codecs.lossy.CODECS
    }
    steps = [files.load(f"{step}.npz")["w"] for step in range(3)]
    assert results["sign"]["error"] == pytest.approx(relative_error([through("sign", x) for x in steps], steps))
    assert results["lossless"]["error"] == 0
    assert 1 < results["sign"]["bits_per_value"] < 1.6 < 24 < results["lossless"]["bits_per_value"] < 32
    assert not (tmp_path / ".gradstore").exists()


def test_compare_takes_codecs_and_feedback_and_names_what_is_wrong(run):
    status, printed, _ = run("compare 0.npz 0.npz 0.npz 0.npz -c topk:k=5000 --feedback ef21")
    assert (status, [line.split()[0] for line in printed.splitlines()]) == (0, ["codec", "topk:k=5000"])
    x = files.load("0.npz")["w"]
    plain, fed = (compare([x] * 4, "topk:k=5000", feedback=feedback)[0].error for feedback in (None, "ef21"))
    assert fed < 0.6 * plain
    for line, message in {
        "nothing.npz": "nothing.npz",
        "0.npz -c top": "topk",
        "0.npz -c fingerprint": "no values",
    }.items():
        status, _, printed = run(f"compare {line}")
        assert (status, message in printed) == (2, True)
    with pytest.raises(gradstore.InvalidInputError, match=r"pass \[gradient\]"):
        compare(x)
    for wrong in ({"w": "sign"}, gradstore.Compressor("sign")):
        with pytest.raises(gradstore.InvalidInputError, match="a list of codecs"):
            compare([x], wrong)


def test_put_takes_a_lossy_codec_and_show_tells_its_error(run):
    assert run("put 0.npz 1.npz -r run -c topk:ratio=0.1 --feedback ef21")[0] == 0
    with gradstore.open(".gradstore", "r") as store:
        error = store.info("run").tensors["w"].error
    [line] = [line for line in run("show run")[1].splitlines() if line.startswith("w ")]
    assert "topk:ratio=0.1, ef21, delta" in line
    assert line.endswith(f"{error:.4g}")
