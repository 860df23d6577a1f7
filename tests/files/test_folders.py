import json
import os
import shutil
import zipfile
from pathlib import PureWindowsPath

import numpy as np
import pytest
import torch

import gradstore
from gradstore import ConflictError, CorruptError, FormatVersionError, InvalidInputError, NoPayloadError, files
from gradstore.files.layout import ATTACHMENT
from tests.helpers import assert_same, block_key, first_block, flip, gradient
from tests.reference.reader import Reader

pytestmark = pytest.mark.usefixtures("no_warnings")


@pytest.fixture
def write(tmp_path, rng):
    def write_checkpoint(name):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        files.save({"w": gradient(rng)}, folder / "model.safetensors")
        files.save({"state": {0: gradient(rng)}, "lr": 0.1}, folder / "optimizer.pt")
        (folder / "trainer_state.json").write_text("{}")
        return folder

    return write_checkpoint


def steps(store):
    return [version.step for version in store.log("run")][::-1]


def test_nothing_in_a_folder_is_left_out(store, write, rng, assert_comes_back, monkeypatch):
    monkeypatch.setattr("gradstore.files.layout.PIECE_BYTES", 1000)
    folder, array = write("model"), gradient(rng)
    (folder / "empty" / "deeper").mkdir(parents=True)
    for name in (".hidden", "no bytes", "back\\slash\n", "index", os.fsdecode(b"\xff")):
        (folder / name).write_bytes(rng.bytes(0 if name == "no bytes" else 2500))
    np.save(folder / "fortran.npy", np.asfortranarray(array.reshape(4, 24, -1)))
    np.savez(folder / "stored.npz", a=array, big=array.astype(">f4"), long=np.ones(3, np.longdouble))
    np.savez_compressed(folder / "compressed.npz", a=array)
    np.save(folder / "objects.npy", np.array([{}]))
    (folder / "cut.pt").write_bytes((folder / "optimizer.pt").read_bytes()[:999])
    (folder / "flipped.npz").write_bytes((folder / "stored.npz").read_bytes().replace(array[-1].tobytes(), bytes(640)))
    with pytest.warns(UserWarning, match=r"(cut\.pt|flipped\.npz|objects\.npy).*kept as bytes"):
        [cid] = files.put(store, folder).versions
    assert set(store.get(cid)) == {"w", "optimizer.pt", "fortran.npy", "stored.npz"}
    assert_same(store.get(cid)["fortran.npy"], array.reshape(4, 24, -1))
    assert_comes_back(cid, folder)


def test_links_are_followed_and_what_is_no_file_is_named(store, write, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "model.safetensors").symlink_to(write("blobs") / "model.safetensors")
    (folder / "loop").symlink_to(tmp_path)
    (folder / "broken").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    with pytest.warns(UserWarning, match="is left out") as warned:
        files.put(store, folder, ref="run")
    files.get(store, "run", tmp_path / "back")
    assert (len(warned), os.listdir(tmp_path / "back"), list(store.get("run"))) == (3, ["model.safetensors"], ["w"])


def test_a_second_put_adds_only_the_new_checkpoints(store, write, tmp_path, assert_comes_back):
    first = [write(f"out/checkpoint-{step}") for step in (5, 10)]
    seen = []
    report = files.put(store, tmp_path / "out", ref="run", progress=lambda *pair: seen.append(pair))
    assert report.file_bytes == sum(path.stat().st_size for folder in first for path in folder.iterdir())
    assert report.stored_bytes == pytest.approx(store.stats().total.stored_bytes, rel=0.01)
    assert (seen, seen[-1]) == (sorted(seen), (report.file_bytes,) * 2)
    shutil.rmtree(first[0])
    newest = write("out/checkpoint-100")
    report = files.put(store, tmp_path / "out", ref="run")
    assert (len(report.versions), report.skipped, steps(store)) == (1, (10,), [5, 10, 100])
    store.expire("run", keep_last=1)
    assert files.put(store, tmp_path / "out", ref="run").versions == ()
    assert_comes_back("run", newest)


@pytest.mark.parametrize(
    ("name", "cause"), [("10/trainer_state.json", "differs from run@10"), ("7/x", "cannot be added")]
)
def test_a_checkpoint_that_the_ref_does_not_hold_is_never_skipped(store, write, tmp_path, name, cause):
    files.put(store, [write("out/checkpoint-5"), write("out/checkpoint-10")], ref="run")
    (changed := tmp_path / f"out/checkpoint-{name}").parent.mkdir(exist_ok=True)
    changed.write_text("[]")
    with pytest.raises(ConflictError, match=cause):
        files.put(store, tmp_path / "out", ref="run")
    assert steps(store) == [5, 10]


def test_a_checkpoint_whose_weights_differ_is_never_skipped(store, write, tmp_path, rng):
    files.put(store, folder := write("checkpoint-1"), ref="run", codec="topk:ratio=0.1")
    assert files.put(store, folder, ref="run").skipped == (1,)
    files.save({"w": gradient(rng)}, folder / "model.safetensors")
    with pytest.raises(ConflictError, match="differs from run@1"):
        files.put(store, folder, ref="run")


def test_files_that_were_deleted_from_or_added_to_old_checkpoints_do_not_stop_a_run(store, write, tmp_path):
    files.put(store, old := [write("out/checkpoint-1"), write("out/checkpoint-2")], ref="run")
    store.expire("run", keep_last=1)
    store.gc()
    (old[0] / "optimizer.pt").unlink()
    (old[1] / "scores.json").write_text("{}")
    write("out/checkpoint-3")
    with pytest.warns(UserWarning, match="checkpoint-2 has gained scores.json"):
        assert files.put(store, tmp_path / "out", ref="run").skipped == (1,)
    assert steps(store) == [1, 2, 3]


def test_a_checkpoint_that_is_down_to_one_tensor_file_is_still_recognized(store, write):
    folder = write("checkpoint-1")
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    files.put(store, folder, ref="run")
    (folder / "optimizer.pt").unlink()
    assert files.put(store, folder, ref="run").skipped == (1,)


@pytest.mark.parametrize(
    ("has_trainer", "name", "size"),
    [
        (True, "trainer_state.json", None),
        (True, "trainer_state.json", 0),
        (True, "optimizer.pt", 999),
        (False, "optimizer.pt", None),
        (False, "model.safetensors", 0),
        (False, "model.safetensors", 999),
    ],
)
def test_a_checkpoint_that_is_still_being_written_waits_for_the_next_put(
    store, write, tmp_path, has_trainer, name, size
):
    first, path = write("out/checkpoint-1"), write("out/checkpoint-2") / name
    if not has_trainer:
        (first / "trainer_state.json").unlink()
    path.unlink() if size is None else os.truncate(path, size)
    with pytest.warns(UserWarning, match="checkpoint-2 is left out"):
        files.put(store, tmp_path / "out", ref="run")
    write("out/checkpoint-2")
    assert files.put(store, tmp_path / "out", ref="run").skipped == (1,)
    assert steps(store) == [1, 2]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "__0_0.distcp"])
def test_the_first_checkpoint_waits_too_while_it_is_being_written(store, write, tmp_path, name):
    with (write("out/checkpoint-1") / name).open("ab") as file:
        file.truncate(999)
    with pytest.warns(UserWarning, match="checkpoint-1 is left out"):
        assert files.put(store, tmp_path / "out", ref="run") == files.PutReport((), (), 0, 0)
    shutil.rmtree(tmp_path / "out")
    files.put(store, write("out/checkpoint-1").parent, ref="run")
    assert steps(store) == [1]


def test_a_finished_checkpoint_may_have_fewer_files_than_the_one_before(store, write, tmp_path):
    write("out/checkpoint-1")
    (write("out/checkpoint-2") / "optimizer.pt").unlink()
    assert len(files.put(store, tmp_path / "out").versions) == 2


def test_a_file_that_changes_while_it_is_read_is_not_stored(store, write):
    folder = write("model")
    with pytest.raises(ConflictError, match="changed while"):
        files.put(store, folder, ref="run", progress=lambda *_: os.truncate(folder / "model.safetensors", 100))
    assert not store.refs


def test_other_numbered_folders_are_a_run_unless_they_are_part_of_a_checkpoint(
    store, write, tmp_path, assert_comes_back
):
    for name in ("out/step_20", "out/step_100", "best", "best/global_step7"):
        write(name)
    files.put(store, tmp_path / "out", ref="run")
    assert steps(store) == [20, 100]
    assert_comes_back(*files.put(store, tmp_path / "best").versions, tmp_path / "best")
    (write("checkpoint-7/global_step7").parent / "latest").write_text("global_step7")
    assert_comes_back(*files.put(store, tmp_path / "checkpoint-7").versions, tmp_path / "checkpoint-7")


def test_an_order_that_contradicts_the_numbers_gets_a_warning(store, write, tmp_path):
    folders = sorted(write(f"out/checkpoint-{step}") for step in (5, 10))
    with pytest.warns(UserWarning, match="stored in the order of their numbers"):
        files.put(store, [*folders, write("out/final")], ref="run")
    assert steps(store) == [5, 10, 11]
    with pytest.warns(UserWarning, match="contradicts their numbers"):
        report = files.put(store, [folder / "model.safetensors" for folder in folders])
    assert_same(store.get(report.versions[0]), files.load(folders[0] / "model.safetensors"))
    with pytest.raises(InvalidInputError, match="both step 5"):
        files.put(store, [folders[1], write("other/checkpoint-005")])


@pytest.mark.parametrize("name", ["pytorch_model-0000{}-of-00002.bin", "consolidated.0{}.pth", "model_rank{}.pt"])
def test_shards_with_the_same_tensor_names_are_one_version_and_lose_nothing(store, tmp_path, name, assert_comes_back):
    (folder := tmp_path / "model").mkdir()
    for number in (1, 2):
        torch.save({"w": torch.full((3,), number)}, folder / name.format(number))
    [cid] = files.put(store, folder.iterdir()).versions
    assert {key: tree["w"][0] for key, tree in store.get(cid).items()} == {name.format(n): n for n in (1, 2)}
    assert_comes_back(cid, folder)


def test_an_index_tells_shards_of_any_name_from_steps(store, tmp_path):
    for name in "ab":
        files.save({name: np.ones(2)}, tmp_path / f"{name}.safetensors")
    paths = sorted(tmp_path.glob("*.safetensors"))
    with pytest.warns(UserWarning, match="no name in common"):
        assert len(files.put(store, paths).versions) == 2
    index = {"weight_map": {path.stem: path.name for path in paths}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for given in (paths, tmp_path):
        assert list(store.get(*files.put(store, given).versions)) == ["a", "b"]
    with pytest.warns(UserWarning, match="only 1 of the 2 shards"):
        files.put(store, paths[0])


def test_epochs_of_a_total_are_steps_and_not_shards(store, tmp_path):
    for path in (paths := [tmp_path / f"epoch_{number}_of_2.pt" for number in (1, 2)]):
        files.save({"w": np.ones(2)}, path)
    assert len(files.put(store, paths).versions) == 2


def test_the_final_model_beside_a_run_is_named_and_can_be_put_by_its_files(store, write, tmp_path):
    out, _ = write("out"), write("out/checkpoint-1")
    with pytest.warns(UserWarning, match="and not model.safetensors, optimizer.pt, trainer_state.json"):
        files.put(store, out, ref="run")
    assert files.put(store, (out / "checkpoint-1").iterdir(), ref="run").skipped == (1,)
    files.put(store, paths := sorted(out.glob("*.*")), ref="run")
    files.get(store, "run@2", back := tmp_path / "back")
    assert [(back / path.name).read_bytes() for path in paths] == [path.read_bytes() for path in paths]


@pytest.mark.parametrize("name", ["a/checkpoint-{}", "{}00", "epoch=0-step={}.ckpt"])
def test_a_run_that_is_stored_as_one_version_gets_a_warning(store, write, tmp_path, name):
    for step in (1, 2):
        write(f"runs/{name.format(step)}")
    with pytest.warns(UserWarning, match="look like steps"):
        assert len(files.put(store, tmp_path / "runs").versions) == 1


def test_the_folders_of_ranks_are_not_taken_for_steps_without_a_warning(store, write):
    folders = [write(f"model/mp_rank_0{rank}") for rank in (0, 1)]
    for paths in (folders, [folder / "optimizer.pt" for folder in folders]):
        with pytest.warns(UserWarning, match="differ only in their rank"):
            files.put(store, paths)


def test_a_folder_comes_back_under_its_own_suffix_and_never_in_place_of_a_file(
    store, write, tmp_path, assert_comes_back
):
    files.put(store, folder := write("last.ckpt"), ref="run")
    assert_comes_back("run", folder)
    for name in ("tokenizer.json", "model.onnx"):
        with pytest.raises(InvalidInputError, match=f"has no file {name}"):
            files.get(store, "run", tmp_path / name)
    for name in ("Qwen2.5-7B", "model.bak/", "model.pt"):
        files.get(store, "run", f"{tmp_path}/{name}")
        assert (tmp_path / name).is_dir() == (name != "model.pt")


def test_a_missing_shard_gets_a_warning(store, tmp_path):
    files.save({"w": np.ones(2)}, path := tmp_path / "model-00001-of-00003.safetensors")
    for given in (path, tmp_path):
        with pytest.warns(UserWarning, match="only 1 of the 3 shards"):
            files.put(store, given)


def test_one_file_or_some_tensors_can_be_taken_from_a_stored_folder(store, write, tmp_path, assert_comes_back):
    files.put(store, folder := write("model"), ref="run")
    assert_comes_back("run", folder / "trainer_state.json")
    assert_comes_back("run", folder / "optimizer.pt")
    files.get(store, "run", tmp_path / "w.npz", names="w")
    assert_same(files.load(tmp_path / "w.npz"), files.load(folder / "model.safetensors"))
    for revision, options in (("run", {"names": "w"}), (store.put(np.ones(2)), {})):
        with pytest.raises(InvalidInputError, match="cannot be written as a folder"):
            files.get(store, revision, f"{tmp_path}/back/", **options)


def test_a_folder_comes_back_from_a_copy_and_from_a_car_file(store, write, tmp_path, assert_comes_back):
    files.put(store, folder := write("model"), ref="run")
    assert_comes_back(store.recompress("run", "copy", codec="raw"), folder)
    store.export_car("run", tmp_path / "run.car")
    with gradstore.open(tmp_path / "run.car", "r") as car:
        files.get(car, "run", tmp_path / "new" / "parents" / "back")
    assert (tmp_path / "new/parents/back/optimizer.pt").read_bytes() == (folder / "optimizer.pt").read_bytes()


def test_a_lossy_codec_gives_sound_files_with_the_decoded_values(store, write, tmp_path, rng):
    np.savez((folder := write("model")) / "extra.npz", a=gradient(rng))
    files.put(store, folder, ref="run", codec="topk:ratio=0.1")
    files.get(store, "run", back := tmp_path / "back")
    assert_same(torch.load(back / "optimizer.pt")["state"][0].numpy(), store.get("run")["optimizer.pt"]["state"][0])
    assert_same(np.load(back / "extra.npz")["a"], store.get("run")["extra.npz"]["a"])
    assert zipfile.ZipFile(back / "optimizer.pt").testzip() is None


def test_a_get_that_fails_leaves_nothing_and_replaces_nothing(store, write, tmp_path):
    files.put(store, folder := write("model"), ref="run")
    files.put(store, folder, ref="prints", codec="fingerprint")
    with pytest.raises(InvalidInputError, match="not an empty folder"):
        files.get(store, "run", folder)
    with pytest.raises(NoPayloadError):
        files.get(store, "prints", tmp_path / "back")
    flip(store, block_key(first_block(store, "run", "optimizer.pt/state/0")))
    with pytest.raises(CorruptError):
        files.get(store, "run", tmp_path / "new" / "back")
    assert sorted(os.listdir(tmp_path)) == ["model", "store"]


def forged(store, **fields):
    index = json.dumps({"format": 1, "files": {}, "folders": []} | fields).encode()
    return store.put({"w": np.ones(2)}, attachments={ATTACHMENT: {"index": np.frombuffer(index, np.uint8)}})


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{}/escaped", "", ".", "a//b", "a\0"])
def test_a_stored_name_never_leads_outside_the_folder(store, tmp_path, name):
    name = name.format(tmp_path)
    for cid in (forged(store, files={name: ["bytes", 0, []]}), forged(store, folders=[name])):
        with pytest.raises(CorruptError, match="inside a folder"):
            files.get(store, cid, tmp_path / "back")
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize("name", ["..\\escaped", "C:escaped", "\\escaped"])
def test_a_stored_name_never_leads_outside_under_the_rules_of_windows(store, tmp_path, name, monkeypatch):
    monkeypatch.setattr("gradstore.files.layout.PurePath", PureWindowsPath)
    with pytest.raises(CorruptError, match="inside a folder"):
        files.get(store, forged(store, folders=[name]), tmp_path / "back")


@pytest.mark.parametrize(
    "placement", [[0, 8, "w", 0, []], [0, 16, "v", 0, []], [4, 16, "w", 0, []], [0, 16, "w", 0, [3]]]
)
def test_a_layout_that_does_not_fit_its_version_is_corrupt(store, tmp_path, placement):
    with pytest.raises(CorruptError, match="list of files"):
        files.get(store, forged(store, files={"x": ["bytes", 16, [placement]]}), tmp_path / "back")
    with pytest.raises(FormatVersionError):
        files.get(store, forged(store, format=2), tmp_path / "back")


def test_the_format_page_is_enough_to_write_a_folder_again(store, write):
    torch.save({"t": (tied := torch.randn(3, 4, 5).permute(2, 0, 1)), "u": tied}, (folder := write("model")) / "t.pt")
    files.put(store, folder, ref="run")
    store.close()
    [node] = (reader := Reader(store.path)).history("run")
    value, layout = reader.value(node["value"]), reader.value(node["attachments"]["gradstore.files"])
    tensors = {"w": value["w"], "optimizer.pt/state/0": value["optimizer.pt"]["state"][0], "t.pt/t": value["t.pt"]["t"]}
    written = {}
    for name, (_, size, placements) in json.loads(layout["index"].tobytes())["files"].items():
        data = written[name] = bytearray(layout[f"0/{name}"].tobytes())
        for offset, _, tensor, _, axes in placements:
            data[offset:offset] = tensors[tensor].transpose(axes or (0, 1)).tobytes()
        assert len(data) == size
    assert written == {path.name: path.read_bytes() for path in folder.iterdir()}
