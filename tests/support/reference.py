"""Tiny random transformers models, and what their own `generate` gives."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from draftline import LLM
from support.tiny import CONFIG, write_tokenizer

NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def reference(changes):
    torch.manual_seed(0)
    return randomise(AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG | changes)))


def randomise(model):
    for name, parameter in model.named_parameters():
        is_norm = ("norm" in name or ".ln_" in name) and name.endswith("weight")
        mean = float(is_norm and "gemma" not in model.config.model_type)
        torch.nn.init.normal_(parameter, mean=mean, std=0.15)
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
