"""The trainers, DDP and FSDP2 on one GPU."""

import lightning
import pytest
import torch
import transformers
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradstore.torch import audit, record, restore, weights_at
from gradstore.torch.lightning import GradStoreCallback as LightningCallback
from gradstore.torch.transformers import GradStoreCallback as TrainerCallback
from tests.torch.loops import assert_equal_bits, network, train_built
from tests.torch.regression import Regression

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_hugging_faces_trainer(store, tmp_path, precision):
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, logging_steps=2, save_strategy="no", report_to="none", **{precision: True}
    )
    data = [{"input_ids": x, "labels": x} for x in torch.randint(50, (200, 8))]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[TrainerCallback(store, "run")]).train()
    assert model.device.type == "cuda"
    assert audit(store, "run").replayed == 8
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning(store, tmp_path, precision):
    trainer = lightning.Trainer(
        max_steps=8, accelerator="cuda", devices=1, precision=precision, default_root_dir=tmp_path, logger=False,
        enable_progress_bar=False, enable_model_summary=False, callbacks=[LightningCallback(store, "run")],
    )  # fmt: skip
    trainer.fit(model := Regression(), torch.utils.data.DataLoader(torch.randn(64, 8), 8))
    assert audit(store, "run").replayed == 8
    assert store.info("run").meta["loss"] > 0
    assert_equal_bits(weights_at(store, "run"), model.state_dict())


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_one_rank_under_nccl(store, device, tmp_path, monkeypatch, wrap):
    def make():
        model = wrap(network().to(device))
        return model, optim.AdamW(model.parameters(), fused=True)

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with record(store, "run", *(first := make()), snapshot_every=3, rank_fingerprints=True):
            train_built(*first, 5)
        fresh = make()
        assert restore(store, "run", *fresh).exact
        with record(store, "run", *fresh):
            train_built(*fresh, 2)
    finally:
        torch.distributed.destroy_process_group()
    assert audit(store, "run").replayed == 7
