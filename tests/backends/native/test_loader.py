"""What cannot be run faithfully is refused, in one line that gives the cause."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.gguf_files import WHOLE_SPANS, write_quantised
from support.tiny import edit_json, load, native_logits, write_model
from typer.main import get_command

from draftline import LLM, ModelError
from draftline.backends import machine
from draftline.backends.native.layout import WEIGHT_FORMATS
from draftline.cli.main import app


def refusal(folder, **arguments):
    with pytest.raises(ModelError) as caught:
        LLM(folder, draft=None, backend="native", **arguments).generate("hi", max_tokens=1)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2, which the native back end does not implement"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"model_type": "granite", "logit_scale": 2}, "logit_scale"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization": {"bits": 4}}, "MLX"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"intermediate_size": 96}, "has shape"),
        ({"num_hidden_layers": 3}, "is missing"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"attention_bias": True}, "bias is missing"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
)
def test_configs(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file(folder, keep):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    assert "truncated" in refusal(folder)


def test_a_foreign_file(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "not a safetensors file" in refusal(folder)


def test_integer_tensors(folder):
    edit_tensors(folder, {"model.norm.weight": np.ones(72, np.int8)})
    assert "stored as I8" in refusal(folder)


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_weights_that_are_not_finite(folder, weights, instruction_set):
    damaged = np.ones((72, 100), np.float32)
    damaged[3, 4] = np.nan
    edit_tensors(folder, {"model.layers.0.mlp.down_proj.weight": damaged})
    assert "not finite" in refusal(folder, weights=weights)


def test_a_model_larger_than_free_memory(folder, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    assert "of memory is free" in refusal(folder)


def test_code_in_the_folder_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    assert LLM(folder).generate("hi", max_tokens=2).token_ids
    assert not (folder / "ran").exists()


def test_each_part_of_a_fused_matrix_keeps_its_stored_type(folder):
    name, whole = "model.layers.0.mlp.up_proj.weight", load(folder)
    half = load_file(folder / "model.safetensors")[name].astype(np.float16)
    edit_tensors(folder, {name: half})
    mixed = load(folder)
    gate_up = mixed.layout.spec.layers[0].feed_forward.sublayer.gate_up
    assert [segment.format for segment in mixed.layout.linears[gate_up]] == ["f32", "f16"]
    assert mixed.info.parameters == whole.info.parameters
    np.testing.assert_array_equal(
        native_logits(mixed, [1, 2, 3]), native_logits(load(folder, "f32"), [1, 2, 3])
    )


def test_the_help_names_every_weight_format():
    (option,) = [
        option
        for option in get_command(app).commands["generate"].params
        if option.name == "weights"
    ]
    assert set(re.findall(r"\w+", option.help)) - {"or"} == set(WEIGHT_FORMATS)


@pytest.mark.parametrize(
    ("share", "remedy"),
    [
        (0.7, "--weights bf16"),
        (0.4, "--weights int8"),
        (0.25, "--weights int4"),
        (0.05, "a smaller model"),
    ],
)
def test_the_format_that_would_fit_is_named(share, remedy, tmp_path, monkeypatch):
    size = load(write_model(tmp_path, **WHOLE_SPANS)).info.own_bytes
    monkeypatch.setattr(machine, "free_memory", lambda: share * size)
    assert f"; use {remedy}" in refusal(tmp_path)
    if remedy.startswith("--"):
        assert load(tmp_path, remedy.split()[1]).info.own_bytes < share * size


def test_the_gguf_file_that_would_fit_is_named(tmp_path, monkeypatch):
    path = write_quantised(tmp_path / "model", "Q8_0")
    monkeypatch.setattr(machine, "free_memory", lambda: 0.62 * path.stat().st_size)
    assert "use a GGUF file in Q4_K_M" in refusal(path)
