"""Tiny random transformers models, and what their own `generate` gives."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from draftline import LLM
from support.tiny import CONFIG, write_tokenizer

NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def reference(changes):
    torch.manual_seed(0)
    return randomise(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(CONFIG | changes)))
    )


def is_multiplier(model, name):
    """Whether a tensor's usual value is 1."""
    if name.endswith(("router.scale", "expert_scale", "layer_scalar", "linear_attn.norm.weight")):
        return True
    is_norm = ("norm" in name or ".ln_" in name) and name.endswith("weight")
    model_type = model.config.model_type
    return (
        is_norm
        and not model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
        and model_type != "gemma"
    )


def weights_of(model):
    buffers = model.named_buffers()
    yield from model.named_parameters()
    yield from (entry for entry in buffers if entry[0].endswith(("layer_scalar", "expert_bias")))


def randomise(model):
    for name, weight in weights_of(model):
        spread = 1 if name.endswith(("A_log", "dt_bias", "sinks")) else 0.15
        # Gemma 4 does not scale its queries, and with norms of 1 each would see a single key.
        is_unscaled = "gemma4" in model.config.model_type and "q_norm" in name
        mean = 0.3 if is_unscaled else float(is_multiplier(model, name))
        torch.nn.init.normal_(weight, mean=mean, std=spread)
    return model.eval()


def save(folder, changes, blur=0.0):
    """`blur` makes a draft that is often right."""
    model = reference(NO_SPECIAL_TOKENS | changes)
    for parameter in model.parameters():
        parameter.data += blur * torch.randn_like(parameter)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def greedy(model, prompt, count, **options):
    tokens = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(tokens)
    output = model.generate(
        tokens, attention_mask=mask, do_sample=False, max_new_tokens=count, **options
    )
    return output[0, len(prompt) :].tolist()


def on_torch(folder, device="cpu", **arguments):
    return LLM(folder, backend="torch", device=device, **arguments)
