"""Folders that the real Trainer, peft, Lightning and torch.distributed.checkpoint wrote."""

import subprocess
import sys

import lightning
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from gradstore import InvalidInputError, files

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*kept as bytes")


def new_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=2, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def train(model, folder, resume=None):
    ids = torch.randint(64, (32, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder, max_steps=12, save_steps=4, per_device_train_batch_size=4, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def assert_equal(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


def test_the_trainer_resumes_to_the_same_bits(store, tmp_path, assert_comes_back):
    final = train(new_model(), out := tmp_path / "out")
    files.put(store, out, ref="run")
    assert [version.step for version in store.log("run")] == [12, 8, 4]
    tensors = store.info("run").tensors
    assert tensors["transformer.wte.weight"].delta
    assert tensors["optimizer.pt/state/0/exp_avg"].shape == (64, 32)
    assert_equal(train(new_model(), tmp_path / "again", assert_comes_back("run@8", out / "checkpoint-8")), final)


def test_a_sharded_model_has_the_digest_of_the_same_model_in_one_file(store, tmp_path, assert_comes_back):
    (model := new_model()).save_pretrained(sharded := tmp_path / "sharded", max_shard_size="30KB")
    model.save_pretrained(tmp_path / "whole")
    ways = [sharded, sorted(sharded.glob("model*")), tmp_path / "whole", tmp_path / "whole" / "model.safetensors"]
    cids = [cid for paths in ways for cid in files.put(store, paths).versions]
    assert (len(cids), len({store.info(cid).digest for cid in cids})) == (4, 1)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(assert_comes_back(cids[0], sharded))
    assert_equal(loaded.state_dict(), model.state_dict())


def test_a_peft_adapter_loads_again(store, tmp_path, assert_comes_back):
    model = peft.get_peft_model(new_model(), peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False))
    model.save_pretrained(folder := tmp_path / "adapter")
    [cid] = files.put(store, folder).versions
    assert set(store.get(cid)) == set(peft.get_peft_model_state_dict(model))
    loaded = peft.PeftModel.from_pretrained(new_model(), assert_comes_back(cid, folder))
    assert_equal(loaded.state_dict(), model.state_dict())


class Module(lightning.LightningModule):
    def __init__(self, data, dtype):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def test_lightning_resumes_to_the_same_bits(store, tmp_path, assert_comes_back):
    batches = torch.utils.data.DataLoader(torch.randn(24, 4), 8)

    def fit(folder, **options):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1)
        trainer = lightning.Trainer(max_epochs=4, callbacks=[saver], logger=False, enable_progress_bar=False)
        trainer.fit(module := Module(tmp_path, torch.float32), batches, **options)
        return module.state_dict()

    final, paths = fit(folder := tmp_path / "checkpoints"), sorted(folder.iterdir())
    files.put(store, paths, ref="run")
    assert store.get("run")["hyper_parameters"] == {"data": str(tmp_path), "dtype": "torch.float32"}
    assert_equal(fit(tmp_path / "again", ckpt_path=assert_comes_back("run@1", paths[1]), weights_only=False), final)
    with pytest.warns(UserWarning, match="look like steps"):
        assert_comes_back(*files.put(store, folder).versions, folder)


@pytest.fixture
def distributed(tmp_path):
    state = {"model": torch.nn.Linear(8, 8).state_dict(), "epoch": 3}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "dcp", thread_count=2), no_dist=True)
    return state, tmp_path / "dcp"


def test_a_distributed_checkpoint_has_its_tensors_by_name_and_loads_again(store, distributed, assert_comes_back):
    state, folder = distributed
    [cid] = files.put(store, folder).versions
    assert_equal(store.get(cid, framework="torch"), {f"model.{k}": v for k, v in state["model"].items()} | {"epoch": 3})
    loaded = {"model": torch.nn.Linear(8, 8).state_dict(), "epoch": 0}
    dcp.load(loaded, checkpoint_id=assert_comes_back(cid, folder), no_dist=True)
    assert_equal(loaded, state)
    assert files.put(store, sorted(folder.glob("*.distcp"))).versions == (cid,)


def test_a_part_of_a_distributed_checkpoint_is_never_taken_for_the_whole(store, distributed, tmp_path):
    largest = max(distributed[1].glob("*.distcp"), key=lambda path: path.stat().st_size)
    (tmp_path / "renamed.pt").write_bytes(largest.read_bytes())
    for path in (largest, tmp_path / "renamed.pt"):
        with pytest.raises(InvalidInputError, match="distributed checkpoint"):
            files.put(store, path)
        with pytest.raises(InvalidInputError, match="distributed checkpoint"):
            files.load(path)
    largest.unlink()
    with pytest.warns(UserWarning, match=f"lacks {largest.name}"):
        files.put(store, largest.parent)


def test_a_distributed_checkpoint_and_a_file_beside_it_are_not_taken_for_steps_without_a_warning(store, distributed):
    torch.save({"epoch": 3}, distributed[1] / "meta.pt")
    with pytest.warns(UserWarning, match="put their folder"):
        files.put(store, sorted(distributed[1].iterdir()))


def test_a_distributed_checkpoint_in_another_serialization_is_not_called_damaged(store, tmp_path, assert_comes_back):
    writer = dcp.FileSystemWriter(tmp_path / "dcp", serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(3), "epoch": 3}, storage_writer=writer, no_dist=True)
    with pytest.warns(UserWarning, match="written with serialization_format=SAFETENSORS"):
        assert_comes_back(*files.put(store, tmp_path / "dcp").versions, tmp_path / "dcp")


TWO_RANKS = """
import sys
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

torch.distributed.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[1]), world_size=2)
weight = distribute_tensor(torch.arange(15.0).reshape(5, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
dcp.save({"weight": weight, "bias": torch.ones(2)}, checkpoint_id="dcp")
torch.distributed.destroy_process_group()
"""


def test_the_parts_that_two_ranks_wrote_are_named_by_their_offsets(store, tmp_path, assert_comes_back, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = (tmp_path / "meeting").as_uri()
    ranks = [subprocess.Popen([sys.executable, "-c", TWO_RANKS, rank, meeting], cwd=tmp_path) for rank in "01"]
    assert [each.wait() for each in ranks] == [0, 0]
    [cid], weight = files.put(store, tmp_path / "dcp").versions, torch.arange(15.0).reshape(5, 3)
    expected = {"weight@0,0": weight[:3], "weight@3,0": weight[3:], "bias": torch.ones(2)}
    assert_equal(store.get(cid, framework="torch"), expected)
    assert_comes_back(cid, tmp_path / "dcp")
