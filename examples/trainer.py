"""Record a run of Hugging Face's Trainer, and load any step's weights. Needs the extra `transformers`."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import gradstore
from gradstore.torch import audit, restore
from gradstore.torch.transformers import GradStoreCallback

config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 50))
data = [{"input_ids": window, "labels": window} for window in text.unfold(0, 32, 8)]

with tempfile.TemporaryDirectory() as folder, gradstore.open(f"{folder}/runs.gs") as store:
    arguments = TrainingArguments(folder, max_steps=20, logging_steps=5, save_strategy="no", report_to="none")
    Trainer(model, arguments, train_dataset=data, callbacks=[GradStoreCallback(store, "run")]).train()

    print(f"loss at step 15: {store.info('run@15').meta['loss']:.2f}")
    restore(store, "run@13", model)
    print(audit(store, "run"))
