"""Heads in GGUF, under the keys and names that llama.cpp reads, against their references."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import block_heads, heads, reference, shipped_heads
from support.families import CASES
from support.gguf_files import contents_of, convert, write_gguf
from support.head_checks import check_logits, load
from support.probe import Probe
from support.tiny import VOCAB, write_model

from draftline import LLM, ModelError

NAMES = {
    "^model.": "",
    r"^(layers|midlayer)\.(\d\.)?": lambda found: f"blk.{found[2] or '0.'}",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "^norm": "output_norm",
    "^input_norm|^hidden_norm": "enc.output_norm",
    "hidden_norm": "attn_norm_2",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(.)_proj": r"attn_\1",
    r"self_attn.": "attn_",
    r"mlp.(gate|up|down)_proj": r"ffn_\1",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "^(pre|post)_projection": r"nextn.\1_projection",
    "markov_head.": "",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    r"candidate_selector.(\w+)_codebook": r"selector_\1.weight",
    "attention_conv": "attn_conv",
    "mlp_conv": "ffn_conv",
    ".base_kernel": "_base",
    ".kernel_projection": "_proj",
}
SIZES = {
    "block_count": 2,
    "context_length": 1024,
    "embedding_length": 72,
    "feed_forward_length": 100,
}
SIZES |= {"attention.head_count": 6, "attention.head_count_kv": 2, "rope.freq_base": 500.0}
SIZES |= {"attention.key_length": 16, "attention.value_length": 16}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-6}


def tensors_of(folder, after_attention="ffn_norm"):
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, new in (NAMES | {"post_attention_layernorm": after_attention}).items():
            name = re.sub(pattern, new, name)
        tensors[name] = values + np.arange(len(values)) if name == "d2t" else values
    return {name: values for name, values in tensors.items() if name != "t2d"}


def write_head(path, target, architecture, own, tensors, more=()):
    """The tokenizer is the target's."""
    keys = {key: value for key, value in contents_of(target)[0].items() if "tokenizer" in key}
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    return write_gguf(path, {"general.architecture": architecture, **keys, **dict(more)}, tensors)


def check_auto(target, head, module, expected, length=40):
    llm = load(target, "auto")
    assert llm.drafters[0] == str(head)
    check_logits(load(target, head), module, expected, length)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("dflash", {}), ("dspark", {}), ("dspark", {"draft_vocab_size": VOCAB // 2}), ("dflash2", {})],
)
def test_block_drafters(kind, options, tmp_path):
    module = reference.save(tmp_path / "target", {"num_hidden_layers": 3})
    head, target = (
        block_heads.write(tmp_path / "head", kind, **options),
        convert(tmp_path / "target"),
    )
    own = SIZES | {"block_size": shipped_heads.BLOCK, "target_layers": block_heads.LAYERS}
    if kind == "dspark":
        own |= {"sample_from_anchor": True, "has_confidence_head": True}
    if kind == "dflash2":
        own |= {
            "conv_kernel_size": 2,
            "conv_group_size": 8,
            "selector_rank": 20,
            "selector_top_k": 6,
        }
    mask = {"tokenizer.ggml.mask_token_id": shipped_heads.MASK}
    path = tmp_path / f"{kind[:6]}-target-F32.gguf"
    write_head(path, target, "dflash", own, tensors_of(tmp_path / "head"), mask)
    check_auto(target, path, module, block_heads.reference_for(head))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_mtp_apart_from_its_model(family, tmp_path):
    module = reference.save(tmp_path / "model", CASES[family])
    target = convert(tmp_path / "model")
    expected = shipped_heads.qwen_mtp(tmp_path / "model", CASES[family])
    keys, tensors = contents_of(convert(tmp_path / "model", tmp_path / "whole"))
    tensors = {name: tensors[name] for name in tensors if not re.match(r"blk\.[0-3]", name)}
    check_auto(target, write_gguf(tmp_path / "mtp-model.gguf", keys, tensors), module, expected)
    with pytest.raises(ModelError, match=r"is a drafter.*--draft"):
        LLM(tmp_path / "mtp-model.gguf")


def test_the_assistant(tmp_path):
    module = reference.save(tmp_path / "target", CASES["gemma4"])
    expected, target = (
        shipped_heads.assistant(tmp_path / "head", CASES["gemma4"]),
        convert(tmp_path / "target"),
    )
    keys, of_target = contents_of(target)
    own = {key[7:]: value for key, value in keys.items() if key.startswith("gemma4.")}
    own |= {"block_count": 3, "nextn_predict_layers": 3, "attention.shared_kv_layers": 3}
    own |= {"embedding_length": 40, "embedding_length_out": 72, "feed_forward_length": 100}
    own |= {"attention.head_count_kv": [2, 2, 1], "final_logit_softcapping": None}
    own |= {"attention.sliding_window_pattern": [True, True, False]}
    tensors = tensors_of(tmp_path / "head", "post_attention_norm")
    tensors["rope_freqs.weight"] = of_target["rope_freqs.weight"]
    path = write_head(tmp_path / "mtp-target.gguf", target, "gemma4-assistant", own, tensors)
    check_auto(target, path, module, expected)
    with pytest.raises(ModelError, match=r"is a drafter.*--draft"):
        LLM(path)


@pytest.mark.parametrize("flags", [{}, {"norm_before_residual": True, "norm_before_fc": True}])
def test_eagle3(flags, tmp_path):
    target = convert(write_model(tmp_path / "target", num_hidden_layers=heads.TARGET_LAYERS))
    heads.eagle3(tmp_path / "head", flags)
    tensors = tensors_of(tmp_path / "head")
    for name in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):  # as for any Llama
        halves = tensors[name].reshape(-1, 2, heads.DIM // 2, 2 * heads.H)
        tensors[name] = halves.swapaxes(1, 2).reshape(tensors[name].shape)
    own = SIZES | flags | {"block_count": 1, "target_layers": [2, 4, 5], "target_hidden_size": 72}
    own |= {"attention.head_count": heads.HEADS, "attention.head_count_kv": heads.KV_HEADS}
    own |= {"attention.key_length": heads.DIM, "attention.value_length": heads.DIM}
    own |= {"feed_forward_length": heads.INNER}
    path = write_head(tmp_path / "eagle3-target.gguf", target, "eagle3", own, tensors)
    states = np.random.default_rng(0).normal(size=(9, 19, 72)).astype(np.float32)

    def logits(draft):
        (drafter, *_) = load(target, draft)._runtime.engine.drafters
        return Probe(drafter, range(20), hidden_states=states.__getitem__).logits([(), (7, 8)])

    assert load(target, "auto").drafters[0] == str(path)
    np.testing.assert_allclose(logits(path), logits(tmp_path / "head"), atol=1e-3)
