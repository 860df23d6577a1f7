"""The callbacks, against the real trainers."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

import gradstore
from gradstore import tensorlogic as tl
from gradstore.torch import audit, restore, weights_at
from gradstore.torch.lightning import GradStoreCallback as LightningCallback
from gradstore.torch.transformers import GradStoreCallback as TrainerCallback
from tests.torch.loops import assert_equal_bits, deep_network
from tests.torch.regression import Regression

pytestmark = pytest.mark.filterwarnings("ignore")


def fine_tune(store, folder, *callbacks, resume=None, **options):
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
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=[TrainerCallback(store.path, "run", **options), *callbacks]
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_hugging_faces_trainer_is_recorded_and_resumes_from_its_own_checkpoint(store, tmp_path):
    trainer = fine_tune(store, tmp_path)
    assert audit(store, "run").replayed == trainer.state.global_step == 14
    assert_equal_bits(weights_at(store, "run"), trainer.model.state_dict())
    checkpoint = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-5")
    assert_equal_bits(weights_at(store, "run@5"), checkpoint.state_dict())
    assert store.info("run@4").meta["loss"] == trainer.state.log_history[1]["loss"]
    history = store.info("run").history_digest
    fine_tune(store, tmp_path, resume=str(tmp_path / "checkpoint-10"))
    assert store.info("run").history_digest == history
    assert audit(store, "run").ok


def fit(store, folder, model, steps, checkpoint=None, **options):
    trainer = lightning.Trainer(
        max_steps=steps, accumulate_grad_batches=2, gradient_clip_val=0.01, accelerator="cpu", default_root_dir=folder,
        logger=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=[LightningCallback(store, "run", **options)],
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


@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_a_trainer_is_taped_without_a_change_to_its_results(tmp_path, trainer):
    histories = []
    for codec in ("lossless", "tape"):
        torch.manual_seed(0)
        with gradstore.open(tmp_path / codec, trust_tapes=True) as store:
            if trainer == "lightning":
                fit(store, tmp_path, Regression(), 14, codec=codec)
            else:
                fine_tune(store, tmp_path, codec=codec)
            histories.append(store.info("run").history_digest)
            assert (audit(store, "run").replayed, sum(each.taped for each in store.log("run"))) == (
                14,
                14 * (codec == "tape"),
            )
    assert histories[0] == histories[1]


@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_a_callback_takes_a_budget_and_a_remote_that_follows_a_resumed_run(store, tmp_path, trainer):
    options = {"max_bytes": 10**7, "push_to": tmp_path / "remote"}
    if trainer == "lightning":
        fit(store, tmp_path, Regression(), 8, **options).save_checkpoint(tmp_path / "8.ckpt")
        fit(store, tmp_path, Regression(), 11, tmp_path / "8.ckpt", **options)
        fit(store, tmp_path, model := Regression(), 14, tmp_path / "8.ckpt", **options)
    else:
        fine_tune(store, tmp_path, **options)
        model = fine_tune(store, tmp_path, resume=str(tmp_path / "checkpoint-10"), **options).model
    assert store.get("run", attachment="budget")[1] == 10**7
    with gradstore.open(tmp_path / "remote", "r") as remote:
        assert remote.refs["run"] == store.refs["run"]
        assert_equal_bits(weights_at(remote, "run@14"), model.state_dict())


def test_lightning_flushes_when_training_fails(store, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(store, tmp_path, Regression(fail_at=5), 9)
    assert store.info("run").step == 5


def test_a_checkpoints_step_is_on_disk_before_the_trainer_goes_on(store, tmp_path):
    """Or a run that is killed just then could not be resumed without a gap."""
    seen = []

    class Hugging(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            seen.append(store.info("run").step)

    fine_tune(store, tmp_path, Hugging())
    assert (seen[5], seen[10]) == (5, 10)
    store.drop("run")

    class Saving(Regression):
        def on_train_epoch_start(self):
            seen.append(store.info("run").step)

    fit(store, tmp_path, Saving(), 6)
    assert seen[-2:] == [0, 4]


def assert_skipped_and_traced(store, steps):
    """The step with the NaN has a version although the optimizer never saw it, and scan names its layer."""
    assert [version.step for version in store.log("run") if version.meta.get("skipped")] == [4]
    assert [store.info(f"run@{step}").meta["loss_scale"] for step in (4, 5)] == [1024, 512]
    assert audit(store, "run").replayed == steps
    first = tl.scan(store, "run")[0]
    assert (first.step, first.tensor.split(".")[:2], first.origin) == (4, ["net", "2"], True)


class Poisoned(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.calls = deep_network(), 0

    def forward(self, x):
        self.calls += 1
        self.net[3].armed = self.calls == 4
        return {"loss": (self.net(x) - x[:, :3]).square().mean()}

    def training_step(self, x, _):
        return self(x)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_lightning_records_a_step_that_its_scaler_skips(store, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    trainer = lightning.Trainer(
        max_steps=7, gradient_clip_val=0.01, accelerator="cpu", default_root_dir=tmp_path, logger=False,
        enable_progress_bar=False, enable_model_summary=False, plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
        callbacks=[LightningCallback(store, "run", backward=True)],
    )  # fmt: skip
    trainer.fit(Poisoned(), torch.utils.data.DataLoader(torch.randn(64, 8), 8))
    assert_skipped_and_traced(store, trainer.global_step)


def test_hugging_faces_trainer_records_a_step_that_its_scaler_skips(store, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=7, save_strategy="no", use_cpu=True, report_to="none", disable_tqdm=True
    )
    data, callback = [{"x": x} for x in torch.randn(64, 8)], TrainerCallback(store, "run", backward=True)
    trainer = transformers.Trainer(Poisoned(), arguments, train_dataset=data, callbacks=[callback])
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)  # Accelerate makes one only for a GPU
    trainer.train()
    assert_skipped_and_traced(store, trainer.state.global_step)


def quiet_trainer(store, folder, **options):
    return lightning.Trainer(
        accelerator="cpu", default_root_dir=folder, logger=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=[LightningCallback(store, "run")], **options,
    )  # fmt: skip


def test_lightning_logs_the_loss_that_the_user_returned(store, tmp_path):
    class Remembering(Regression):
        def training_step(self, *arguments):
            losses.append(loss := super().training_step(*arguments))
            return loss

    losses = []
    trainer = quiet_trainer(store, tmp_path, max_steps=3, accumulate_grad_batches=3)
    trainer.fit(Remembering(), torch.utils.data.DataLoader(torch.randn(72, 8), 8))
    assert [store.info(f"run@{step}").meta["loss"] for step in (1, 2, 3)] == [each.item() for each in losses[2::3]]
    assert "training_step" not in vars(trainer.strategy)


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic, self.automatic_optimization = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1), False

    def training_step(self, x, _):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.maker(x)).tanh().mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.Adam(self.maker.parameters()), torch.optim.RMSprop(self.critic.parameters())


def test_lightning_with_several_optimizers_counts_each_update_and_resumes(store, tmp_path):
    data = torch.utils.data.DataLoader(torch.randn(24, 8), 8)
    (first := quiet_trainer(store, tmp_path, max_epochs=1)).fit(Adversarial(), data)
    first.save_checkpoint(tmp_path / "6.ckpt")
    (second := quiet_trainer(store, tmp_path, max_epochs=2)).fit(
        model := Adversarial(), data, ckpt_path=tmp_path / "6.ckpt"
    )
    assert audit(store, "run").replayed == second.global_step == 12
    restore(store, "run", fresh := Adversarial(), optimizers := fresh.configure_optimizers())
    assert_equal_bits(fresh.state_dict(), model.state_dict())
    assert_equal_bits(*([each.state_dict() for each in own] for own in (optimizers, second.optimizers)))


def test_the_trainer_may_log_arrays_and_search_for_its_batch_size(store, tmp_path):
    class Tight(Poisoned):
        def forward(self, x, labels):
            if (calls := self.calls + 1) in (3, 5):
                self.calls = calls
                raise RuntimeError("CUDA out of memory.")
            return {"loss": super().forward(x)["loss"], "logits": x}

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_strategy="no", use_cpu=True, report_to="none", disable_tqdm=True,
        auto_find_batch_size=True, eval_strategy="steps", eval_steps=4, logging_steps=1,
        include_num_input_tokens_seen=True,
    )  # fmt: skip
    data, model = [{"x": x, "labels": 0} for x in torch.randn(64, 8)], Tight()
    model.net[3] = torch.nn.Identity()
    callbacks, metrics = [TrainerCallback(store, "run")], lambda _: {"f1": np.arange(3), "note": object()}
    transformers.Trainer(model, arguments, None, data, data, compute_metrics=metrics, callbacks=callbacks).train()
    assert {ref: store.info(ref).step for ref in store.refs} == {"run": 4, "run/attempt-1": 2, "run/attempt-2": 1}
    assert store.info("run").meta["eval_f1"] == [0, 1, 2]
    assert "loss" in store.info("run@3").meta  # counting tokens adds timings to every log
    assert not [key for each in store.log("run") for key in each.meta if key.startswith("train_")]
    assert audit(store, "run").replayed == 4
    assert_equal_bits(weights_at(store, "run"), model.state_dict())
