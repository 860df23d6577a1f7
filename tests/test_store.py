"""The contract of put, get, info, log and replay."""

import gc
import weakref

import numpy as np
import pytest
from multiformats import CID

import gradstore
from gradstore import Attachment, InvalidInputError, LimitError, NotFoundError
from gradstore.values import names
from gradstore.values.dtypes import DTYPES
from gradstore.values.forms import Form, Source
from tests.helpers import assert_same, cold, gradient, python, snapshot, trajectory

ONE = np.ones(2, np.float32)
ABSENT = "bafyreihdb57fdysx5h35urvxz64ros7zvywshber7id6t6c6fek37jgyfe"


def test_a_history_outlives_its_handle(tmp_path, rng):
    first, second = ({"w": gradient(rng), "b": gradient(rng)[0]} for _ in range(2))
    with gradstore.open(tmp_path / "a" / "runs.gs") as store:
        a = store.put(first)
        b = store.put(second, parent=a, meta={"loss": 1.9})
        info = store.info(b)
    store.close()
    assert isinstance(b, CID)
    assert str(b).startswith("bafyrei")
    assert (info.cid, info.parents, info.step, info.meta, list(info.tensors)) == (b, (a,), 1, {"loss": 1.9}, ["w", "b"])
    with pytest.raises(InvalidInputError, match="closed"):
        store.get(b)
    with gradstore.open(tmp_path / "a" / "runs.gs", mode="r") as store:
        assert_same([store.get(a), store.get(b)], [first, second])
        assert [version.cid for version in store.log(b)] == [b, a]
        with pytest.raises(InvalidInputError, match="mode='r'"):
            store.put(first)
        with pytest.raises(InvalidInputError, match="mode='r'"):
            store.set_ref("main", a)


def test_arrays_going_in_and_coming_out_are_never_shared_with_the_cache(store, rng):
    steps, buffer = trajectory(rng, 4, (800, 800)), np.empty((800, 800), np.float32)
    for step in steps:
        buffer[:] = step
        store.put(buffer, ref="run")
        store.get("run")[:] = 0
    for (_, value), step in zip(store.replay("run"), steps, strict=True):
        assert_same(value, step)
        value[:] = 0
    assert_same([store.get(f"run@{n}") for n in range(4)], steps)
    assert_same(cold(store).get("run"), steps[-1])


def cyclic():
    value = []
    value.append(value)
    return value


REFUSED = [
    ({"value": {"x": [np.array([None])]}}, InvalidInputError, "'x/0'.*dtype, object"),
    ({"value": {"x": np.array(["a"])}}, InvalidInputError, "'x'.*not numeric"),
    ({"value": {"x": np.zeros(2, "i4,f4")}}, InvalidInputError, "'x'.*not numeric"),
    ({"value": {"x": np.zeros(2, "M8[s]")}}, InvalidInputError, "'x'.*not numeric"),
    ({"value": {"x": np.ma.masked_array([1])}}, InvalidInputError, "'x'.*mask"),
    ({"value": {"x": {1, 2}}}, InvalidInputError, "'x'.*type, set"),
    ({"value": {"x": {1.5: ONE}}}, InvalidInputError, "'x'.*key 1.5"),
    ({"value": {"k" * 5000: ONE}}, LimitError, "key is longer"),
    ({"value": cyclic()}, LimitError, "contains itself"),
    ({"parent": ABSENT}, NotFoundError, ABSENT),
    ({"parent": ["main", "mian"]}, NotFoundError, "'mian'; did you mean 'main'"),
    ({"parent": 3}, InvalidInputError, "a revision is"),
    ({"codec": "losless"}, InvalidInputError, "'losless'; did you mean 'lossless'"),
    ({"codec": "raw:bits=3"}, InvalidInputError, "'bits=3': raw takes no options"),
    ({"codec": {"never.*": "zip"}}, InvalidInputError, "'zip'"),
    ({"codec": None}, InvalidInputError, "a codec must be .* not None"),
    ({"ref": "a b"}, InvalidInputError, "'a b' cannot name a ref"),
    ({"ref": "main", "parent": "main~1"}, gradstore.ConflictError, "'main' is at"),
    ({"ref": "main", "parent": []}, gradstore.ConflictError, "expected not to exist"),
    ({"ref": "main", "step": 1}, InvalidInputError, "step 1 is too small.* is 2"),
    ({"step": -1}, InvalidInputError, "step -1"),
    ({"step": 1.5}, InvalidInputError, "step must be an integer"),
    ({"step": 2**60}, LimitError, "over the limit"),
    ({"meta": {"when": object()}}, InvalidInputError, "'when' in meta"),
    ({"meta": {"w": ONE}}, InvalidInputError, "make it an attachment"),
    ({"meta": {"log": "x" * 2**19}}, LimitError, "meta takes"),
    ({"meta": []}, InvalidInputError, "meta must be a dict"),
    ({"attachments": {"w": {"x": object()}}}, InvalidInputError, "'x' in the attachment 'w'"),
    ({"attachments": {"w": Attachment(ONE, codec="zip")}}, InvalidInputError, "'zip'"),
    ({"attachments": {"w": Attachment(ONE, against="nowhere")}}, NotFoundError, "'nowhere'"),
    ({"attachments": {3: ONE}}, InvalidInputError, "cannot name an attachment"),
]


@pytest.mark.parametrize(("options", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_cannot_be_stored_is_named_and_nothing_is_written(store, rng, options, error, message):
    store.put(ONE, store.put(ONE), ref="main")
    before, large = snapshot(store), gradient(rng, (1024, 1024))
    options = options | {
        "value": {"large": large, **options["value"]}
        if isinstance(options.get("value"), dict)
        else options.get("value", large)
    }
    with pytest.raises(error, match=message):
        store.put(**options)
    assert snapshot(store) == before


def test_errors_are_also_the_builtin_ones_that_callers_expect():
    assert issubclass(NotFoundError, KeyError)
    assert issubclass(InvalidInputError, ValueError)
    assert str(NotFoundError("no 'x'")) == "no 'x'"


def test_a_loss_goes_into_meta_as_it_is(store):
    torch = pytest.importorskip("torch")

    meta = {"a": torch.tensor(1.5, requires_grad=True), "b": np.float32("nan"), "c": np.array([3]), "d": np.bool_(True)}
    assert_same(store.info(store.put(ONE, meta=meta)).meta, {"a": 1.5, "b": float("nan"), "c": 3, "d": True})


def test_attachments_have_their_own_codec_and_base(store, rng):
    first, second, third = trajectory(rng, 3)
    store.put(ONE, ref="run", codec="fingerprint", attachments={"weights": first})
    store.put(ONE, ref="run", attachments={"weights": second, "note": Attachment({"n": ONE}, "raw")})
    store.put(ONE, ref="run")
    store.put(ONE, ref="run", attachments={"weights": Attachment(third, against="run@1")})
    found = [(version.step, value) for version, value in cold(store).replay("run", attachment="weights")]
    assert_same(found, [(0, first), (1, second), (3, third)])
    assert_same(store.get("run@1", attachment="note"), {"n": ONE})
    assert store.info("run@1").attachments["note"].tensors["n"].codec == "raw"
    assert [store.info(f"run@{n}").attachments["weights"].tensors[""].delta for n in (0, 1, 3)] == [False, True, True]
    with pytest.raises(NotFoundError, match="run has no attachment 'weight'; did you mean 'weights'"):
        store.get("run", attachment="weight")


def test_the_history_digest_covers_the_computation_and_no_more(store):
    def history(root=1, last=2, step=None, settings=3, **options):
        attachments = {"settings": Attachment(settings, chained=True), **options.pop("extra", {})}
        return store.info(
            store.put(ONE * last, store.put(ONE * root, **options), step=step, attachments=attachments, **options)
        ).history_digest

    assert history() == history(codec="fingerprint", meta={"host": "b"}, extra={"snapshot": ONE})
    assert len({history(), history(root=0), history(last=0), history(step=5), history(settings=0)}) == 5


def test_replay_takes_a_range_of_steps_and_checks_its_arguments_at_once(store):
    store.put({}, ref="run")
    for step in (10, 20, 30):
        store.put({"a": ONE * step, "b": ONE}, ref="run", step=step)

    def steps(**options):
        return [version.step for version, _ in store.replay("run", **options)]

    assert (steps(), steps(start=10, stop=30), steps(start=11), steps(stop=21)) == (
        [0, 10, 20, 30],
        [10, 20],
        [20, 30],
        [0, 10, 20],
    )
    assert steps(start=31) == steps(stop=0) == []
    assert_same([value for _, value in store.replay("run", stop=11, names="a")], [{}, {"a": ONE * 10}])
    for options in (
        {"start": -1},
        {"stop": "run"},
        {"names": "c"},
        {"attachment": "c", "start": 1},
        {"framework": "mxnet"},
    ):
        with pytest.raises(gradstore.GradStoreError):
            store.replay("run", **options)


def test_log_is_lazy_and_reads_no_payload(store, rng, reads):
    for _ in range(20):
        store.put(gradient(rng), ref="run")
    reads.clear()
    assert next(store.log("run")).step == 19
    assert len(reads) == 1
    assert sum(version.tensors[""].stored_bytes > 0 for version in store.log("run")) == 20
    assert all(link.is_node for link in reads)


def test_stats_count_shared_bytes_once(store, rng):
    frozen, one, two = (gradient(rng, (200, 200)) for _ in range(3))
    root = store.put({"frozen": frozen, "w": one}, ref="a", codec="raw")
    store.put({"frozen": frozen, "w": two}, root, ref="b", codec="raw", attachments={"x": {"w": np.zeros_like(one)}})
    stats, size = store.stats(), frozen.nbytes
    assert stats.tensors == {
        "frozen": gradstore.Usage(2, 2 * size, size),
        "w": gradstore.Usage(2, 2 * size, 2 * size),
        "x:w": gradstore.Usage(1, size, 1),
    }
    assert stats.codecs["raw"].ratio == 4 / 3
    assert stats.runs == {"a": store.stats("a").total, "b": stats.total}
    assert stats.total.stored_bytes == sum(len(data) for key, data in snapshot(store).items() if key.startswith(b"b"))


def test_reading_history_imports_nothing_heavy(store, rng):
    store.put(gradient(rng), ref="run")
    code = "import sys, gradstore.cli; s = gradstore.open(sys.argv[1]); s.info('run'); s.verify(); print(*sys.modules)"
    assert not {"numba", "torch", "jax", "ml_dtypes", "rich"} & set(python(code, store.path).split())


def test_no_array_is_kept_waiting_for_the_garbage_collector(store, rng):
    gc.disable()
    try:
        for _ in range(2):  # the first round also imports and compiles
            array = gradient(rng, (700, 700))
            watched = [weakref.ref(array), weakref.ref(store.get(store.put(array, ref="run")))]
            del array
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def test_no_output_can_take_the_place_of_a_stores_own_file(store, tmp_path):
    store.put(np.arange(3), ref="run")
    (tmp_path / "link.car").symlink_to(store.path / "data.mdb")
    for target in (store.path / "data.mdb", store.path / "lock.mdb", tmp_path / "link.car"):
        with pytest.raises(gradstore.InvalidInputError, match="a store's own files"):
            store.export_car("run", target)
    store.close()
    with gradstore.open(store.path) as again:
        assert again.get("run").tolist() == [0, 1, 2]


def test_a_progress_that_is_no_function_is_refused_before_any_work(store):
    tl = gradstore.tensorlogic
    store.put(np.ones(3), ref="run")
    for call, *arguments in [
        (store.verify,),
        (store.stats,),
        (store.gc,),
        (store.recompress, "run", "other"),
        (tl.scan, store, "run"),
        (tl.table, store, "run"),
        (tl.diverge, store, "run", "run"),
        (tl.aggregate, store, ["run"]),
    ]:
        with pytest.raises(gradstore.InvalidInputError, match="progress must be a function"):
            call(*arguments, progress=True)


@pytest.mark.parametrize(
    "options",
    [
        {"attachments": {"huge": np.broadcast_to(ONE[0], (2**20, 2**20))}},
        {"attachments": {"text": [b"x" * 2**26] * 33}},
        {"meta": {"log": "x" * 2**19}},
        {"step": 2**60},
    ],
    ids=["array", "bytes", "meta", "step"],
)
def test_limits_are_checked_before_any_tensor_is_encoded(store, options):
    with pytest.raises(LimitError):
        store.put(Source(Form("dense", DTYPES["float32"], (2,)), pytest.fail), **options)


def test_a_huge_name_is_refused_without_a_search_for_similar_ones(store, monkeypatch):
    monkeypatch.setattr(names, "get_close_matches", pytest.fail)
    with pytest.raises(NotFoundError) as caught:
        store.get(store.put({"ab": ONE}), names="ab" * 5000)
    assert len(str(caught.value)) < 500
