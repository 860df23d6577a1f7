"""The callbacks, against the real trainers."""

import lightning
import pytest
import torch
import transformers

from gradstore.torch import audit, weights_at
from gradstore.torch.lightning import GradStoreCallback as LightningCallback
from gradstore.torch.transformers import GradStoreCallback as TrainerCallback
from tests.torch.loops import assert_equal_bits, network

pytestmark = pytest.mark.filterwarnings("ignore")


def fine_tune(store, folder, **resume):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, data = (
        transformers.GPT2LMHeadModel(config),
        [{"input_ids": x, "labels": x} for x in torch.randint(50, (200, 8))],
    )
    arguments = transformers.TrainingArguments(
        folder, max_steps=14, warmup_steps=3, per_device_train_batch_size=4, gradient_accumulation_steps=2,
        logging_steps=2, save_steps=5, use_cpu=True, report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[TrainerCallback(store.path, "run")])
    trainer.train(**resume)
    return trainer


def test_hugging_faces_trainer_is_recorded_and_resumes_from_its_own_checkpoint(store, tmp_path):
    trainer = fine_tune(store, tmp_path)
    assert audit(store, "run").replayed == trainer.state.global_step == 14
    assert_equal_bits(weights_at(store, "run"), trainer.model.state_dict())
    checkpoint = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-5")
    assert_equal_bits(weights_at(store, "run@5"), checkpoint.state_dict())
    assert store.info("run@4").meta["loss"] == trainer.state.log_history[1]["loss"]
    history = store.info("run").history_digest
    fine_tune(store, tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    assert store.info("run").history_digest == history
    assert audit(store, "run").ok


class Regression(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.net, self.fail_at = network(), fail_at

    def training_step(self, x, _):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError
        return (self.net(x) - x[:, :3]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}]


def fit(store, folder, model, steps, checkpoint=None):
    trainer = lightning.Trainer(
        max_steps=steps, accumulate_grad_batches=2, gradient_clip_val=0.01, accelerator="cpu", default_root_dir=folder,
        logger=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=[LightningCallback(store, "run")],
    )  # fmt: skip
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 8), 8), ckpt_path=checkpoint)
    return trainer


def test_lightning_is_recorded_after_clipping_and_resumes(store, tmp_path):
    fit(store, tmp_path, Regression(), 8).save_checkpoint(tmp_path / "8.ckpt")
    fit(store, tmp_path, model := Regression(), 14, tmp_path / "8.ckpt")
    assert audit(store, "run").replayed == 14
    assert_equal_bits(weights_at(store, "run"), model.state_dict())
    for version in list(store.log("run"))[:-1]:
        assert sum(tensor.norm**2 for tensor in version.tensors.values()) == pytest.approx(1e-4, rel=1e-3)
        assert version.meta["loss"] > 0


def test_lightning_flushes_when_training_fails(store, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(store, tmp_path, Regression(fail_at=5), 9)
    assert store.info("run").step == 5
