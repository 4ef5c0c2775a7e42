"""Writes a checkpoint as GGUF, laid out as llama.cpp's converter does, for peers and for tests.

It takes any native family with a byte-level BPE tokenizer. K-quants are made by llama.cpp's own
quantiser, which needs llama-cpp-python.
"""

import argparse
import ctypes
import json
from pathlib import Path

import gguf
import numpy as np

from draftline.checkpoint.registry import open_checkpoint
from draftline.models.registry import read_spec

TYPES = {"stored": "BF16", "bf16": "BF16", "f16": "F16", "f32": "F32"}
TYPES |= {"int8": "Q8_0", "w8a8": "Q8_0", "int4": "Q4_K_M"}
"""The nearest to each of draftline's weight formats."""

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
INTERLEAVED = ("llama", "granite", "smollm3")
PATTERNS = {"smollm3": "smaug-bpe"}  # for the others that are benchmarked, smollm


def export(model, file_type, folder):
    """Returns the file's path. One that is already in `folder` is reused."""
    path = folder / f"{model.strip('/').replace('/', '--')}.{file_type}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        if file_type in ("F32", "F16", "BF16"):
            write(model, partial, lambda name, values: encoded(values, file_type))
        else:
            quantise(export(model, "BF16", folder), partial, file_type)
        partial.replace(path)
    return path


def quantise(source, path, file_type):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot quantise {source} to {file_type}")


def encoded(values, type_name):
    return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]), type_name


def write(model, path, encode, edit=None, **writer_options):
    """`encode` gives a matrix's data and type from its GGUF name and values. `edit` may change the
    writer before the file is written."""
    checkpoint = open_checkpoint(model)
    config, spec = checkpoint.config, read_spec(checkpoint.config)
    architecture = ARCHITECTURES.get(config.get("model_type"), config.get("model_type"))
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    add_config(writer, config, spec)
    add_vocabulary(writer, checkpoint, PATTERNS.get(architecture, "smollm"))

    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, len(spec.layers))
    head_dim = spec.layers[0].mixer.sublayer.head_dim
    for name, tensor in checkpoint.tensors().left.items():
        values = tensor.read_f32()
        if architecture in INTERLEAVED and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        data, type_name = encode(name, values) if values.ndim == 2 else (values, "F32")
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[type_name])
    if edit:
        edit(writer)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_config(writer, config, spec):
    attention = spec.layers[0].mixer.sublayer
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(config.get("max_position_embeddings"))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(config.get("intermediate_size"))
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_layer_norm_rms_eps(spec.final_norm.epsilon)
    writer.add_rope_dimension_count(2 * len(attention.rope.frequencies))
    rope = config.get("rope_parameters") or {"rope_theta": config.get("rope_theta", 1e4)}
    rope = rope | config.get("rope_scaling", {})
    if writer.arch in ("gemma3", "phi3"):
        writer.add_sliding_window(attention.window)
    if writer.arch == "gemma3":
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    if writer.arch == "granite":
        writer.add_embedding_scale(spec.input.scale)
        writer.add_attention_scale(attention.scale)
        writer.add_residual_scale(spec.layers[0].mixer.scale)
        writer.add_logit_scale(1 / spec.logit_scale)
    add_rope(writer, rope, attention.rope)


def add_rope(writer, parameters, rope):
    writer.add_rope_freq_base(theta := parameters["rope_theta"])
    kind, pairs = parameters.get("rope_type"), len(rope.frequencies)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(parameters["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(parameters["original_max_position_embeddings"])
    if kind == "llama3":
        divisors = theta ** -(np.arange(pairs) / pairs) / rope.frequencies
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(rope.scale)
        for length in ("short", "long"):
            factors = np.array(parameters[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)


def add_vocabulary(writer, checkpoint, pattern):
    saved, tokenizer = (
        json.loads(checkpoint.files.read_text("tokenizer.json")),
        checkpoint.tokenizer,
    )
    kinds = gguf.TokenType
    entries = {index: (token, kinds.NORMAL) for token, index in saved["model"]["vocab"].items()}
    for token in saved["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    indices = range(checkpoint.config.get("vocab_size"))
    rows = [entries.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in indices]
    merges = [
        pair if isinstance(pair, str) else " ".join(pair) for pair in saved["model"]["merges"]
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pattern)
    writer.add_token_list([token for token, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges(merges or ["no merges"])  # llama.cpp refuses a file that has none
    writer.add_add_bos_token(bool(tokenizer.encode("", add_special_tokens=True)))
    for name in ("bos", "eos"):
        if token := tokenizer.named_tokens.get(f"{name}_token"):
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", tokenizer.token_id(token))
    template = checkpoint.files.read_text("chat_template.jinja")
    if template := template or tokenizer.config.get("chat_template"):
        writer.add_chat_template(template)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("types", nargs="+", help="such as Q4_K_M, Q8_0 or BF16")
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"))
    arguments = parser.parse_args()
    for file_type in arguments.types:
        print(export(arguments.model, file_type, arguments.folder))
