"""Writes a checkpoint as GGUF, laid out as llama.cpp's converter does, for peers and for tests.

It takes any native family with a byte-level BPE tokenizer. K-quants are made by llama.cpp's own
quantiser: `llama-quantize` must be on the path.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import gguf
import numpy as np
from gguf_keys import add_config

from draftline.checkpoint.registry import open_checkpoint
from draftline.models.heads.mtp import has_mtp, read_mtp
from draftline.models.registry import bind, read_spec
from draftline.models.spec import Attention, DeltaNet, parts_of

TYPES = {"stored": "BF16", "bf16": "BF16", "f16": "F16", "f32": "F32"}
TYPES |= {"int8": "Q8_0", "w8a8": "Q8_0", "int4": "Q4_K_M"}
"""The nearest to each of draftline's weight formats."""

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
}
INTERLEAVED = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
PATTERNS = {
    "smollm3": "smaug-bpe",
    "granitemoe": "refact",
}  # for the others that are benchmarked, smollm
NEVER_QUANTISED = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|\.bias")
OWN_NAMES = {
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}
"""Those that the gguf package does not map."""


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
    if not shutil.which("llama-quantize"):
        raise SystemExit(f"{file_type} needs llama-quantize; install llama.cpp")
    if subprocess.run(["llama-quantize", source, path, file_type], stdout=sys.stderr).returncode:
        raise SystemExit(f"llama.cpp cannot quantise {source} to {file_type}")


def encoded(values, type_name):
    return gguf.quantize(values, gguf.GGMLQuantizationType[type_name]), type_name


def write(model, path, encode, edit=None, **writer_options):
    """`encode` gives a matrix's data and type from its GGUF name and values. `edit` may change the
    writer before the file is written."""
    checkpoint = open_checkpoint(model)
    config, spec = checkpoint.config, read_spec(checkpoint.config)
    model_type = config.get("model_type").removesuffix("_text")
    architecture = ARCHITECTURES.get(model_type, model_type.replace("_", ""))
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    add_config(writer, config, spec)
    add_vocabulary(writer, checkpoint, PATTERNS.get(architecture, "smollm"))

    known = architecture.replace("lfm3", "lfm2")  # which the gguf package has yet to learn
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(key, len(spec.layers) + 1)
    tensors = bind(spec, checkpoint.tensors())
    if has_mtp(checkpoint):
        for name, tensor in read_mtp(checkpoint).tensors.items():
            tensors[f"model.layers.{len(spec.layers)}.{name.removeprefix('mtp.layers.0.')}"] = (
                tensor
            )
        del writer.kv_data[0][f"{architecture}.block_count"]
        writer.add_block_count(len(spec.layers) + 1)
        writer.add_nextn_predict_layers(1)
    if tensors[spec.output.name] == tensors[spec.input.embedding.name]:
        del tensors[spec.output.name]
    for name, tensor in tensors.items():
        name = name_in_gguf(name, names)
        if architecture == "lfm3":
            name = name.replace("token_embd_norm", "output_norm")
        values = converted(name, tensor.read_f32(), architecture, spec)
        is_matrix = values.ndim > 1 and not NEVER_QUANTISED.search(name)
        data, type_name = encode(name, values) if is_matrix else (values, "F32")
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[type_name])
    if edit:
        edit(writer)
    finish(writer)


def name_in_gguf(name, names):
    for theirs, own in OWN_NAMES.items():
        if found := re.fullmatch(rf"model\.layers\.(\d+)\.{theirs}(.*)", name):
            return f"blk.{found[1]}.{own}{found[2]}"
    return names.get_name(name, try_suffixes=[".weight", ".bias"])


def converted(name, values, architecture, spec):
    part = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
    if architecture in INTERLEAVED and part in ("attn_q", "attn_k"):
        head_dim = next(parts_of(spec, Attention)).head_dim
        halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if architecture.startswith(("gemma3", "qwen35")) and part.endswith("norm"):
        return values + (part != "ssm_norm")
    if part in ("ssm_conv1d", "conv", "ffn_gate_inp_shexp"):
        values = values.squeeze(-2)
    for net in islice(parts_of(spec, DeltaNet), 1):
        values = with_tiled_heads(part, -np.exp(values) if part == "ssm_a" else values, net)
    return values


def with_tiled_heads(part, values, net):
    heads = np.arange(net.value_heads).reshape(net.key_heads, -1).T.ravel()
    rows = (heads[:, None] * net.value_dim + np.arange(net.value_dim)).ravel()
    keys = 2 * net.key_heads * net.key_dim
    orders = dict.fromkeys(["ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"], heads)
    orders |= dict.fromkeys(["attn_qkv", "ssm_conv1d"], np.r_[:keys, keys + rows])
    if part == "ssm_out":
        return np.ascontiguousarray(values[:, rows])
    return values[(orders | {"attn_gate": rows}).get(part, slice(None))]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
