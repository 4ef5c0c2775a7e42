"""Writes a Llama checkpoint with a byte-level BPE tokenizer as GGUF, for the llama.cpp peer."""

import json

import gguf

from draftline.checkpoint.registry import open_checkpoint
from draftline.models.registry import read_spec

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
    checkpoint = open_checkpoint(model)
    config, spec = checkpoint.config.values, read_spec(checkpoint.config)
    attention = spec.layers[0].mixer.sublayer
    if config["model_type"] != "llama" or config.get("rope_scaling") or attention.qkv.biases:
        raise SystemExit(f"{model} is not a plain Llama; run llama.cpp's server and pass --url")

    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(spec.context_length)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_layer_norm_rms_eps(spec.final_norm.epsilon)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    tokenizer = json.loads(checkpoint.files.read_text("tokenizer.json"))
    add_vocabulary(writer, tokenizer, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    for name, tensor in checkpoint.tensors().left.items():
        values = tensor.read_f32()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours in a head, where transformers rotates its two halves.
            halves = values.reshape(-1, 2, attention.head_dim // 2, spec.hidden_size)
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
    merges = [
        merge if isinstance(merge, str) else " ".join(merge)
        for merge in tokenizer["model"]["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokens.get(index, f"<unused {index}>") for index in range(size)])
    writer.add_token_merges(merges)
