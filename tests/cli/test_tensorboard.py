import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradstore


@pytest.fixture
def store(run):
    with gradstore.open(".gradstore") as store:
        for step in (0, 10, 20):
            meta = {"loss": 1 / (step + 1), "val": {"acc": step}, "lr": [0.5, 0.25], "phase": "warm*up*"}
            store.put({"w": np.array([3.0, 4.0, 0.0]) * step, "b": np.zeros(2)}, ref="a/run", step=step, meta=meta)
        store.put({"w": np.array([np.nan, 2])}, ref="b", meta={"loss": math.nan, "norm": 7, "\ud800": 10**5000})
        store.put({"v": np.ones(1)}, ref="b", meta={"loss": "skipped"})
        yield store


def points(reader, tag):
    return [(each.step, each.value) for each in reader.Scalars(tag)]


def texts(reader, tag):
    return [(each.step, each.tensor_proto.string_val[0].decode().strip()) for each in reader.Tensors(tag)]


def test_tensorboard_reads_logged_values_and_each_tensors_statistics_even_after_expiry(run, store):
    store.expire("a/run", keep_last=1)
    store.gc()
    assert run("tensorboard a/* b -o logs").out.splitlines()[-1] == "view with: tensorboard --logdir logs"
    a, b = (EventAccumulator(f"logs/{name}").Reload() for name in ("a/run", "b"))
    assert points(a, "loss") == [(step, np.float32(1 / (step + 1))) for step in (0, 10, 20)]
    assert points(a, "w/norm") == points(a, "norm") == [(0, 0), (10, 50), (20, 100)]
    assert [points(a, tag)[-1][1] for tag in ("val/acc", "lr/1", "w/max_abs", "b/zeros")] == [20, 0.25, 80, 2]
    assert texts(a, "phase") == [(0, "warm*up*")]
    assert (math.isnan(points(b, "loss")[0][1]), texts(b, "loss/text")) == (True, [(1, "skipped")])
    assert (points(b, "norm"), points(b, "gradstore/norm")) == ([(0, 7)], [(0, 2), (1, 1)])
    assert (points(b, "w/nonfinite"), points(b, "v/norm")) == ([(0, 1)], [(1, 1)])


def test_a_second_export_replaces_the_first_also_for_an_open_reader_and_spares_other_files(run, store):
    run("tensorboard a/run -o logs")
    reader = EventAccumulator("logs/a/run").Reload()
    Path("logs/a/run/notes.txt").write_text("mine")
    store.put({"w": np.ones(1)}, ref="a/run", meta={"loss": 0})
    written = json.loads(run("tensorboard a/run -o logs -n w --every 20 --json").out)
    filled = {file for file in Path("logs/a/run").iterdir() if file.stat().st_size}
    assert filled == {Path(written["a/run"]), Path("logs/a/run/notes.txt")}
    assert [step for step, _ in points(reader.Reload(), "loss")] == [0, 10, 20, 21]
    fresh = EventAccumulator("logs/a/run").Reload()
    assert (points(fresh, "w/norm"), "b/norm" in fresh.Tags()["scalars"]) == ([(0, 0), (20, 100)], False)
    run("tensorboard a/run -o logs")
    assert len(list(Path("logs/a/run").iterdir())) == 3


@pytest.mark.parametrize(
    ("line", "status", "named"),
    [
        ("tensorboard b nothing -o logs", 2, "'nothing'"),
        ("tensorboard b -n nothing -o logs", 2, "'nothing'"),
        ("tensorboard b -o s3://bucket/logs", 2, "local folder"),
        ("tensorboard b -o .gradstore/data.mdb", 3, "Not a directory"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(run, store, line, status, named):
    result = run(line)
    assert (result.status, named in result.err, Path("logs").exists()) == (status, True, False)


def test_a_missing_package_is_named(run, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.record_writer", None)
    assert "gradstore[tensorboard]" in run("tensorboard -o logs").err
