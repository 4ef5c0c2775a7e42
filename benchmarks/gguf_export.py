"""Writes a Llama checkpoint with a byte-level BPE tokenizer as GGUF, for the llama.cpp peer."""

import json

import gguf

from draftline.backends.native.config import read_config
from draftline.backends.native.tensors import Tensors
from draftline.checkpoint.files import ModelFiles

TYPES = {
    "stored": "BF16",
    "bf16": "BF16",
    "f16": "F16",
    "f32": "F32",
    "int8": "Q8_0",
    "w8a8": "Q8_0",
    "int4": "Q4_0",
}


def export(model, weights, folder):
    """Returns the file's path. One that is already in `folder` is reused."""
    path = folder / f"{model.strip('/').replace('/', '--')}.{TYPES[weights]}.gguf"
    if path.exists():
        return path
    files = ModelFiles(model)
    config, stored = read_config(files), files.config
    if stored["model_type"] != "llama" or stored.get("rope_scaling") or config.qkv_bias:
        raise SystemExit(f"{model} is not a plain Llama; run llama.cpp's server and pass --url")

    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_block_count(len(config.layers))
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(stored.get("rope_parameters", stored)["rope_theta"])
    add_vocabulary(writer, json.loads(files.read_text("tokenizer.json")), config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(config.layers))
    for name, tensor in Tensors(files).left.items():
        values = tensor.read_f32()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbours in a head, where transformers turns its two halves.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = "F32" if values.ndim == 1 else TYPES[weights]
        if kind == "Q4_0" and "layers" not in name:
            kind = "Q8_0"  # as draftline keeps them
        kind = gguf.GGMLQuantizationType[kind]
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").replace(path)


def add_vocabulary(writer, tokenizer, size):
    """The peer is given token ids, so this only has to load."""
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    merges = [it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokens.get(index, f"<unused {index}>") for index in range(size)])
    writer.add_token_merges(merges)
