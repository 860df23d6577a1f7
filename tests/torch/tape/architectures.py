"""Small models of real architectures. Each function returns a model and a function that gives a batch's loss."""

import peft
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokens():
    """The length differs from batch to batch."""
    return torch.randint(1, 96, (3, int(torch.randint(8, 14, ()))))


def language_model(model):
    return model, lambda: model(input_ids=(ids := tokens()), labels=ids).loss


def gpt2():
    config = hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return language_model(hf.GPT2LMHeadModel(config))


def llama_with_checkpointing(use_reentrant=False):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2, attention_dropout=0.1, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return language_model(model)


def llama_with_reentrant_checkpointing():
    return llama_with_checkpointing(use_reentrant=True)


def padded_bert():
    model = hf.BertForMaskedLM(hf.BertConfig(**SIZES))

    def loss():
        ids = tokens()
        mask = torch.arange(ids.shape[1]) < torch.randint(3, 9, (3, 1))
        return model(ids * mask, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss

    return model, loss


def t5():
    config = hf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0)
    model = hf.T5ForConditionalGeneration(config)
    return model, lambda: model(tokens(), labels=tokens()).loss


def classifier(model, **layout):
    return model, lambda: model(torch.randn(4, 3, 32, 32).to(**layout), labels=torch.randint(2, (4,))).loss


def vit():
    return classifier(hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=8)), device="cpu")


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    layout = {"memory_format": torch.channels_last}
    return classifier(hf.ResNetForImageClassification(config).to(**layout), **layout)


def swin():
    config = hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    return classifier(hf.SwinForImageClassification(config), device="cpu")


def mixtral():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4, output_router_logits=True)
    return language_model(hf.MixtralForCausalLM(config))


def mamba():
    return language_model(hf.MambaForCausalLM(hf.MambaConfig(vocab_size=96, hidden_size=16, num_hidden_layers=1)))


def recurrent(kind):
    model = nn.ModuleList([nn.Embedding(96, 16), kind(16, 24, 2, dropout=0.2, batch_first=True), nn.Linear(24, 96)])
    return model, lambda: functional.cross_entropy(model[2](model[1](model[0](ids := tokens()))[0]).mT, ids)


def lstm():
    return recurrent(nn.LSTM)


def gru():
    return recurrent(nn.GRU)


def lora():
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return language_model(peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), config))


def critic_with_a_gradient_penalty():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16)), nn.GELU(), nn.Linear(16, 1))

    def loss():
        x = torch.fft.irfft(torch.fft.rfft(torch.randn(4, 8).requires_grad_()).conj())
        [slope] = torch.autograd.grad((score := model(x)).sum(), x, create_graph=True)
        return score.mean() + (slope.norm(dim=1) - 1).square().mean()

    return model, loss


ALL = [
    *(gpt2, llama_with_checkpointing, llama_with_reentrant_checkpointing, padded_bert, t5, vit, resnet, swin),
    *(mixtral, mamba, lstm, gru, lora, critic_with_a_gradient_penalty),
]
