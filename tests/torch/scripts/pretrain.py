"""Pretrain a tiny Llama with Muon and AdamW, autocast, accumulation, clipping and a schedule. It has no gradstore."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("-r", "--results", type=Path)
folder = parser.parse_args().results

torch.manual_seed(0)
sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = network = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))
if rank := os.environ.get("RANK"):
    dist.init_process_group("gloo")
    network = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(int(rank))
hidden = {name for name, each in model.named_parameters() if each.ndim == 2 and ".layers." in name}
muon = torch.optim.Muon([each for name, each in model.named_parameters() if name in hidden], lr=0.02)
adamw = torch.optim.AdamW([each for name, each in model.named_parameters() if name not in hidden], betas=(0.9, 0.95))
schedulers = [torch.optim.lr_scheduler.LambdaLR(each, lambda n: min(n + 1, 9 - n) / 4) for each in (muon, adamw)]
text = torch.tensor(list(Path(__file__).read_bytes()))

for step in range(1, 9):
    for _ in range(2):
        batch = torch.stack([text[at : at + 16] for at in torch.randint(len(text) - 16, (4,))])
        with torch.autocast("cpu", torch.bfloat16):
            loss = network(batch, labels=batch).loss / 2
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    muon.param_groups[0]["momentum"] = 0.85 + step / 100
    for optimizer, scheduler in zip((muon, adamw), schedulers, strict=True):
        optimizer.step()
        scheduler.step()
    model.zero_grad()
    if rank in (None, "0"):
        print(step, loss.item().hex())
        torch.save(model.state_dict(), folder / f"{step}.pt")
if rank:
    dist.destroy_process_group()
