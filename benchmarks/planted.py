"""Bugs that are planted in real models, and honest changes of precision, to see what `diverge` and `scan` say.

Each is a function that changes a `Training` from step `BUG_STEP` on.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import gradstore
from benchmarks.traces import TEXT
from gradstore.torch import record

BUG_STEP, BATCH = 4, 8


@cache
def text_batches():
    tokens = torch.tensor(list(TEXT.encode()[: 32 * BATCH * 400])).view(-1, 32)
    tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    return [(each[:, :-1], each[:, 1:]) for each in tokens.split(BATCH)]


@cache
def digit_batches():
    x, y = load_digits(return_X_y=True)
    images = torch.tensor(x / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    return list(zip(images.split(4 * BATCH), torch.tensor(y).split(4 * BATCH), strict=True))[:-1]


def gpt2(dropout=0.1):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 3, "n_head": 4}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)), text_batches()


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, use_cache=False, **sizes)), text_batches()


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_channels=1, num_labels=10, **sizes)), digit_batches()


def vit():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = hf.ViTConfig(image_size=8, patch_size=2, num_channels=1, num_labels=10, **sizes)
    return hf.ViTForImageClassification(config), digit_batches()


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())


@dataclass
class Training:
    model: nn.Module
    batches: list
    micro_batches: int = 1
    loss: Callable = cross_entropy
    divides_loss: bool = True
    clears_gradients: bool = True
    context: Callable[[], AbstractContextManager] = nullcontext
    scaler: torch.amp.GradScaler = field(default_factory=partial(torch.amp.GradScaler, "cpu", 1024.0, enabled=False))

    def step(self, optimizer, number):
        if self.clears_gradients:
            optimizer.zero_grad()
        inputs, labels = self.batches[number % len(self.batches)]
        inputs = inputs.to(next(self.model.parameters()).dtype) if inputs.is_floating_point() else inputs
        for x, y in zip(inputs.chunk(self.micro_batches), labels.chunk(self.micro_batches), strict=True):
            with self.context():
                loss = self.loss(self.model(x).logits, y)
            self.scaler.scale(loss / self.micro_batches if self.divides_loss else loss).backward()
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(optimizer)
        self.scaler.update()


def train(store, ref, build, bug=None, steps=BUG_STEP + 1, variant=None, seed=0, **options):
    """`variant` changes the training before it begins."""
    torch.manual_seed(seed)
    training = Training(*build())
    if variant:
        variant(training)
    optimizer = torch.optim.AdamW(training.model.parameters(), lr=3e-4)
    with record(store, ref, training.model, optimizer, scaler=training.scaler, **options):
        for number in range(1, steps + 1):
            if bug and number == BUG_STEP:
                bug(training)
            training.step(optimizer, number)


class WrongBackward(torch.autograd.Function):
    """The identity, with its gradient multiplied by a factor."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def change_output(name, change):
    def bug(training):
        module = training.model.get_submodule(name)
        forward = module.forward
        module.forward = lambda *arguments, **options: change(forward(*arguments, **options))

    return bug


def change_batches(change):
    def bug(training):
        training.batches = [change(*each) for each in training.batches]

    return bug


def setting(**values):
    return lambda training: vars(training).update(values)


def swap_batches(training):
    training.batches = training.batches[1:]


def use_exact_gelu(training):
    training.model.transformer.h[1].mlp.act.forward = functional.gelu


def use_eager_attention(training):
    training.model.set_attn_implementation("eager")


def freeze_layer(training):
    training.model.model.layers[1].mlp.requires_grad_(False)


def autocast(dtype):
    return setting(context=partial(torch.autocast, "cpu", dtype))


def float16_with_scaler(training):
    autocast(torch.float16)(training)
    training.scaler = torch.amp.GradScaler("cpu", 1024.0)


def scale_gradient(name, factor):
    return lambda training: training.model.get_parameter(name).register_hook(lambda gradient: gradient * factor)


def both(first, second):
    return lambda training: (first(training), second(training))


accumulate = setting(micro_batches=4)

# The model, what both runs do, and the bug.
BUGS = {
    "a batch is skipped": (gpt2, None, swap_batches),
    "the labels are shifted": (vit, None, change_batches(lambda x, y: (x, y.roll(1)))),
    "another dropout seed": (gpt2, None, lambda _: torch.manual_seed(1)),
    "another GELU kernel": (gpt2, None, use_exact_gelu),
    "another attention kernel": (llama, None, use_eager_attention),
    "bfloat16 autocast": (llama, None, autocast(torch.bfloat16)),
    "a wrong backward, under checkpointing": (
        llama,
        lambda training: training.model.gradient_checkpointing_enable({"use_reentrant": True}),
        change_output("model.layers.1.self_attn.k_proj", lambda x: WrongBackward.apply(x, 1.25)),
    ),
    "a detached output": (llama, None, change_output("model.layers.1.mlp.act_fn", torch.detach)),
    "a missed `zero_grad`": (resnet, None, setting(clears_gradients=False)),
    "the loss is not divided under accumulation": (llama, accumulate, setting(divides_loss=False)),
    "a frozen layer": (llama, None, freeze_layer),
    "`eval()` is left on": (resnet, None, lambda training: training.model.eval()),
}
NANS = {
    "a NaN in the data": (resnet, None, change_batches(lambda x, y: (x / x, y))),
    "a NaN in the forward pass": (gpt2, None, change_output("transformer.h.1.mlp.act", torch.log)),
    "a NaN in the loss": (vit, None, setting(loss=lambda logits, labels: cross_entropy(logits.log(), labels))),
    "a NaN in the backward pass": (llama, None, change_output("model.layers.1.mlp", lambda x: x + (x * 0).sqrt())),
}
HONEST = {
    "float16 autocast with a GradScaler": float16_with_scaler,
    "4 micro-batches": accumulate,
    "bfloat16 autocast and 2 micro-batches": both(autocast(torch.bfloat16), setting(micro_batches=2)),
    "bfloat16 autocast and eager attention": both(autocast(torch.bfloat16), use_eager_attention),
    "float64": lambda training: training.model.double(),
}


def train_ranks(folder: Path, **options) -> None:
    """Record "good" and "bad" with DDP on two processes. In "bad", one module of rank 1 computes slightly wrongly."""
    gradstore.open(folder / "store").close()
    torch.multiprocessing.spawn(_train_rank, (folder, options), 2)


def _train_rank(rank, folder, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)

    def distribute(training):
        training.model, training.batches = (
            nn.parallel.DistributedDataParallel(training.model),
            training.batches[rank::2],
        )

    fault = change_output("module.model.layers.2.mlp.up_proj", lambda x: x * 1.001)
    with gradstore.open(folder / "store") as store:
        for ref, bug in (("good", None), ("bad", fault if rank else None)):
            train(store, ref, llama, bug, variant=distribute, **options)
    torch.distributed.destroy_process_group()
