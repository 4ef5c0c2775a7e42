"""Files as other converters write them, against the same model as llama.cpp's usually does."""

import re

import numpy as np
import pytest
import torch
from support import shipped_heads
from support.families import CASES, YARN
from support.gguf_families import FAMILIES, TOKENS, logits_of, write_folder
from support.gguf_files import (
    WHOLE_SPANS,
    contents_of,
    convert,
    dequantised,
    random_blocks,
    setting,
    write_gguf,
)
from support.head_checks import check_logits
from support.head_checks import load as load_with_head
from support.reference import reference, save
from support.tiny import edit_json, load, native_logits, write_json

from draftline import LLM, ModelError
from draftline.checkpoint.registry import open_checkpoint

PRE = "tokenizer.ggml.pre"
VISION = {"v.blk.0.attn_q.weight": np.ones((3, 5), np.float16), "mm.0.weight": np.ones(5, "f4")}


def renamed(values, *replacements):
    for pattern, replacement in replacements:
        values = {re.sub(pattern, replacement, name): value for name, value in values.items()}
    return values


def fused(tensors, name, *parts):
    tensors = dict(tensors)
    for first in [known for known in tensors if f".{parts[0]}." in known]:
        pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], name)] = np.concatenate(pieces)
    return tensors


def fused_qkv(keys, tensors):
    return keys, fused(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")


def fused_delta_net(keys, tensors):
    tensors = fused(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    keys = keys | {"qwen35.attention.recurrent_layers": [True, True, False, True]}
    keys["qwen35.full_attention_interval"] = None
    return fused_qkv(keys, fused(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha"))


def ollama_qwen(keys, tensors):
    name = keys["general.architecture"]
    own = {"attention.head_count_kv": [0, 0, 2, 0], "full_attention_interval": None}
    own |= {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 7}
    own |= {"mrope_sections": [2, 1, 1], "vision.block_count": 27, "vision_start_token_id": 8}
    keys = keys | {f"{name}.{key}": value for key, value in own.items()}
    return keys, renamed(tensors, (r"ssm_dt\.bias", "ssm_dt")) | VISION


def ollama_gpt_oss(keys, tensors):
    keys = renamed(keys, ("^gpt-oss", "gptoss")) | {
        "general.architecture": "gptoss",
        PRE: "default",
    }
    keys |= dict.fromkeys(["gptoss.rope.scaling.type", "gptoss.expert_feed_forward_length"])
    names = ("attn_output", "attn_out"), (r"sinks\.weight", "sinks"), ("post_attention", "ffn")
    return keys, renamed(tensors, *names)


def ollama_ministral(keys, tensors):
    names = (
        ("yarn_log_multiplier", "mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    )
    own = {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0}
    own = {f"mistral3.rope.scaling.{key}": value for key, value in own.items()}
    return renamed(keys, *names) | own | {PRE: "default"}, tensors | VISION


def ollama_lfm2(keys, tensors):
    keys = keys | {PRE: "gpt-2", "lfm2.feed_forward_length": 108}
    return keys, renamed(tensors, ("token_embd_norm", "output_norm"))


def ollama_gemma4_experts(keys, tensors):
    names = (r"ffn_down_exps\.scale", "ffn_gate_inp.per_expert_scale")
    return keys, renamed(tensors, names) | {"model.vision_tower.std_bias": np.ones(3, "f4")}


@pytest.mark.parametrize(
    ("family", "respell", "pre"),
    [
        ("qwen3.5", fused_delta_net, "smollm"),
        ("qwen2", fused_qkv, "smollm"),
        ("llama-biases", fused_qkv, "smollm"),
        ("qwen3.5", ollama_qwen, "smollm"),
        ("qwen3.5-moe", ollama_qwen, "smollm"),
        ("gpt-oss", ollama_gpt_oss, "gpt-4o"),
        ("ministral3", ollama_ministral, "tekken"),
        ("lfm2", ollama_lfm2, "lfm2"),
        ("gemma4-moe", ollama_gemma4_experts, "smollm"),
    ],
)
def test_the_same_logits_and_tokenizer(family, respell, pre, tmp_path):
    usual = convert(write_folder(tmp_path / "model", FAMILIES[family]))
    other = write_gguf(tmp_path / "other.gguf", *respell(*contents_of(usual)))
    assert (logits_of(other) == logits_of(usual)).all()
    assert open_checkpoint(other)._metadata.get(PRE) == pre


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_mtp_as_ollama_writes_it(family, tmp_path):
    module = save(tmp_path / "model", CASES[family])
    expected = shipped_heads.qwen_mtp(tmp_path / "model", CASES[family])
    keys, tensors = ollama_qwen(*contents_of(convert(tmp_path / "model")))
    name = keys["general.architecture"]
    keys |= {f"{name}.block_count": 4, f"{name}.nextn_predict_layers": None}
    own = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    names = [(rf"blk\.4\.nextn\.{old}", f"mtp.{new}") for old, new in own.items()]
    names += (r"blk\.4\.nextn\.shared_head_", "mtp."), (r"blk\.4\.", "mtp.layers.0.")
    tensors = renamed(tensors, *names)
    for name in [name for name in tensors if name.startswith("mtp.")]:
        if "norm" in name:
            tensors[name] = tensors[name] - 1
        elif found := re.search(r"ffn_(\w+)_exps", name):
            for index, matrix in enumerate(tensors.pop(name)):
                tensors[f"mtp.layers.0.mlp.experts.{index}.{found[1]}_proj.weight"] = matrix
    check_logits(
        load_with_head(write_gguf(tmp_path / "o.gguf", keys, tensors), "mtp"), module, expected
    )


def test_gemma_as_ollama_writes_it(tmp_path):
    sizes = {"num_hidden_layers": 34, "hidden_size": 24, "intermediate_size": 8}
    folder = write_folder(tmp_path / "model", FAMILIES["gemma3"] | sizes)
    keys = dict.fromkeys(["freq_base", "freq_base_swa", "scaling.type", "scaling.factor"])
    keys |= {"global.freq_base": 500.0, "local.freq_base": 30.0}
    keys = {f"gemma3.rope.{key}": value for key, value in keys.items()}
    keys["gemma3.attention.layer_norm_rms_epsilon"] = None
    keys["gemma3.final_logit_softcapping"] = 30.0
    keys["gemma3.attention.sliding_window_pattern"] = [layer % 6 < 5 for layer in range(34)]

    def edit(writer):
        setting(keys)(writer)
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(3)
        for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"):
            writer.add_tensor(name, np.ones((3, 5), np.float16))

    path = convert(folder, tmp_path / "ollama.gguf", edit=edit)
    assert abs(logits_of(path) - logits_of(convert(folder))).max() < 2e-3
    assert open_checkpoint(path).tokenizer.token_id("<image_soft_token>") is None


@pytest.mark.parametrize(
    ("option", "value", "scale"),
    [("attn_factor", 0.8782488562869419, 1), ("attention_factor", 1.3, 1.3)],
)
def test_either_option_that_a_converter_copies_to_yarn_attn_factor(option, value, scale, tmp_path):
    """The first is DeepSeek-R1-0528-Qwen3-8B's, which undoes YaRN's own scale."""
    rope = YARN | {"rope_theta": 1e4}
    folder = write_folder(tmp_path / "model", CASES["qwen3"] | {"rope_parameters": rope})
    keys, tensors = contents_of(convert(folder))
    path = write_gguf(
        tmp_path / "r1.gguf", keys | {"qwen3.rope.scaling.yarn_attn_factor": value}, tensors
    )
    edit_json(folder / "config.json", rope_parameters=rope | {option: value})
    assert abs(logits_of(path) - logits_of(folder)).max() < 2e-3
    assert load(path).layout.spec.layers[0].mixer.sublayer.rope.scale == pytest.approx(scale)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_the_factors_of_nvfp4(family, tmp_path):
    sizes = WHOLE_SPANS | {"head_dim": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    keys, plain = contents_of(convert(write_folder(tmp_path / "model", FAMILIES[family] | sizes)))
    blocks, random = dict(plain), np.random.default_rng(0)
    for seed, name in enumerate(
        filter(re.compile(r".*_(q|k|v|up|gate|down)(_exps)?\.w").match, blocks.copy())
    ):
        *experts, rows, inputs = plain[name].shape
        data = random_blocks("NVFP4", int(np.prod(experts)) * rows, inputs, 16, seed)
        data = data.reshape(*experts, rows, -1)
        factors = random.uniform(1 / 400, 1 / 100, experts or 1).astype(np.float32)
        plain[name] = dequantised(data, "NVFP4") * factors.reshape(*experts, 1, 1)
        part = name.removesuffix("weight")
        blocks |= {name: (data, "NVFP4"), f"{part}scale": factors, f"{part}input_scale": factors}
    found, wanted = (
        logits_of(write_gguf(tmp_path / f"{at}.gguf", keys, tensors))
        for at, tensors in enumerate((blocks, plain))
    )
    assert np.median(abs(found - wanted)) < 0.02 * wanted.std()


def test_f64_and_empty_tensors(folder, tmp_path):
    keys, tensors = contents_of(usual := convert(folder))
    tensors = {name: values.astype(np.float64) for name, values in tensors.items()}
    other = write_gguf(
        tmp_path / "f64.gguf", keys, tensors | {"rope_factors_long.weight": np.ones(0, "f4")}
    )
    assert (logits_of(other) == logits_of(usual)).all()


@pytest.mark.parametrize("as_gguf", [False, True])
def test_suppressed_tokens_are_never_written(as_gguf, folder, plain):
    usual = plain.generate("Hello", max_tokens=6).token_ids
    write_json(folder / "generation_config.json", {"suppress_tokens": [*usual, 10**6]})
    if as_gguf:
        keys, tensors = contents_of(convert(folder))
        folder = write_gguf(
            folder / "a.gguf", keys | {"tokenizer.ggml.suppress_tokens": usual}, tensors
        )
    for options in ({}, {"temperature": 1, "seed": 1}):
        wanted = plain.generate(
            "Hello", max_tokens=30, logit_bias=dict.fromkeys(usual, -100), **options
        )
        found = LLM(folder, draft=folder).generate(
            "Hello", max_tokens=30, logit_bias={usual[0]: 100}, **options
        )
        assert found.token_ids == wanted.token_ids and not {*usual} & {*found.token_ids}


@pytest.mark.parametrize("as_gguf", [False, True])
@pytest.mark.parametrize(
    ("max_context", "length"), [(None, 600), (513, 600), (512, 500), (40, 500)]
)
def test_max_context_chooses_the_regime_of_longrope(max_context, length, as_gguf, tmp_path):
    """transformers goes by the length of the text, and the model was trained on 512 tokens."""
    changes = FAMILIES["phi3-longrope"]
    (model := reference(changes)).save_pretrained(
        folder := write_folder(tmp_path / "model", changes)
    )
    runtime = LLM(convert(folder) if as_gguf else folder, max_context=max_context)._runtime
    with torch.no_grad():
        wanted = model(torch.tensor([(TOKENS * 20)[:length]])).logits[0, : len(TOKENS)].numpy()
    assert abs(native_logits(runtime.target.model, TOKENS) - wanted).max() < 0.03
    assert runtime.inputs.context_length == (max_context or 1024)


def test_ollamas_corrections_leave_other_gemma_files_alone(tmp_path):
    sizes = {"num_hidden_layers": 34, "hidden_size": 24, "intermediate_size": 8}
    folder = write_folder(tmp_path / "model", FAMILIES["gemma3"] | sizes)
    path = convert(folder, edit=setting({"gemma3.final_logit_softcapping": 1.0}))
    with pytest.raises(ModelError, match="final_logit_softcapping"):
        LLM(path)
