"""Tiny random checkpoints with a byte-level tokenizer, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftline.backends.model import SequenceInput
from draftline.backends.native.backend import NativeBackend
from draftline.backends.native.layout import WEIGHT_FORMATS
from draftline.checkpoint.config import Config
from draftline.checkpoint.registry import open_checkpoint
from draftline.models.registry import read_spec
from draftline.models.spec import Weight, parts_of

FORMATS = [name for name in WEIGHT_FORMATS if name != "stored"]
BOS, EOS, VOCAB = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
# No size is a multiple of a panel or a block, so every padded edge is used.
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_tokenizer(folder, reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "chat_template": TEMPLATE})


def write_model(folder, *, seed=0, blur=0.0, **changes):
    """`blur` adds noise to the weights of `seed`, which makes a draft that is often right."""
    config = CONFIG | changes
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    shapes = {"model.norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    shapes["model.embed_tokens"] = shapes["lm_head"] = (config["vocab_size"], hidden)

    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        values = np.random.default_rng([seed, index]).normal(size=shape)
        values += blur * np.random.default_rng([seed, index, 1]).normal(size=shape)
        scale = (3 if name == "lm_head" else 1.5) / shape[-1] ** 0.5
        values = 1 + values / 10 if len(shape) == 1 else values * scale
        tensors[f"{name}.weight"] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    return folder


def write_family(folder, changes, *, seed=0, blur=0.0):
    """Any native family, with whatever tensors its spec names."""
    config, tensors = CONFIG | changes, {}
    for index, weight in enumerate(parts_of(read_spec(Config("tiny", config)), Weight)):
        values = np.random.default_rng([seed, index]).normal(size=weight.shape)
        values += blur * np.random.default_rng([seed, index, 1]).normal(size=weight.shape)
        is_matrix = len(weight.shape) > 1 and not weight.name.endswith("bias")
        values = values * 1.5 / weight.shape[-1] ** 0.5 if is_matrix else 0.7 + values / 5
        tensors[weight.name] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    return folder


def load(folder, weights="stored", threads=2, max_context=None):
    return NativeBackend(threads, max_context).load(open_checkpoint(folder), weights)


def native_logits(model, tokens, skipped_blocks=()):
    """For every position of `tokens`, from one pass."""
    model = model.without(skipped_blocks) if skipped_blocks else model
    return model.forward([SequenceInput.chain(model.new_cache(), tokens, range(len(tokens)))])[
        0
    ].logits
