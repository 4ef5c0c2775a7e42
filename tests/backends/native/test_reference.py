"""Logits against transformers in fp32. What separates them is the f16 KV cache."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.families import CASES, EXPERTS, GEMMA, GEMMA4_WIDE_KEYS, GEMMA_ROPE
from support.matrices import read_back
from support.reference import randomise, reference
from support.tiny import CONFIG, load, native_logits, write_json
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    DynamicCache,
)

from draftline.backends.model import SequenceInput
from draftline.backends.native.backend import NativeBackend

TINY_TOLERANCE = 0.03  # on logits with a deviation of about 1.3
REAL_TOLERANCE = 0.05

TOKENS = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=150).tolist()


class HalfCache(DynamicCache):
    def update(self, keys, values, *more, **named):
        return super().update(keys.half().float(), values.half().float(), *more, **named)


@torch.no_grad()
def logits_of(model, tokens=TOKENS, **arguments):
    return model(torch.tensor([tokens]), **arguments).logits[0].numpy()


def logits_from(folder, weights="stored", tokens=TOKENS):
    """So short a context gives longrope the regime that transformers has for these texts."""
    return native_logits(load(folder, weights, max_context=256), tokens)


@pytest.mark.parametrize("case", CASES)
def test_architectures(case, tmp_path, instruction_set):
    model = reference(CASES[case])
    model.save_pretrained(tmp_path)
    assert abs(logits_from(tmp_path) - logits_of(model)).max() < TINY_TOLERANCE
    # With the cache rounded alike, only the odd value that rounds the other way is left.
    rounded = logits_of(model, cache=HalfCache(config=model.config))
    assert abs(logits_from(tmp_path) - rounded).mean() < 2e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_files(dtype, tmp_path, instruction_set):
    reference({}).to(dtype).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert abs(logits_from(tmp_path) - logits_of(model)).max() < TINY_TOLERANCE
    np.testing.assert_array_equal(logits_from(tmp_path), logits_from(tmp_path, "f32"))


@pytest.mark.parametrize("case", ["llama3-rope", "qwen2-yarn", "qwen2-window", "phi3-longrope"])
def test_the_old_spelling_of_a_config(case, tmp_path):
    reference(CASES[case]).save_pretrained(tmp_path)
    expected, config = logits_from(tmp_path), json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    config.pop("layer_types", None)
    write_json(tmp_path / "config.json", config | {"rope_scaling": scaling, "unrelated": [1]})
    np.testing.assert_array_equal(logits_from(tmp_path), expected)


def test_the_text_of_a_gemma_that_takes_images_as_it_is_published(tmp_path):
    text = {
        key: value for key, value in (CONFIG | GEMMA | GEMMA_ROPE).items() if key != "model_type"
    }
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 32}
    config = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    copy = json.loads(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3", **copy)).eval()
    randomise(model).save_pretrained(tmp_path)
    assert abs(logits_from(tmp_path) - logits_of(model)).max() < TINY_TOLERANCE
    write_json(tmp_path / "config.json", config | {"model_type": "gemma3"})
    assert abs(logits_from(tmp_path) - logits_of(model)).max() < TINY_TOLERANCE


@pytest.mark.parametrize(("max_context", "length"), [(200, 256), (None, 1024)])
def test_the_context_of_longrope_ends_where_its_regime_does(max_context, length, tmp_path):
    changes = CASES["phi3-longrope"] | {"max_position_embeddings": 1024}
    reference(changes).save_pretrained(tmp_path)
    assert load(tmp_path, max_context=max_context).info.context_length == length


def test_a_tied_checkpoint_that_stores_both_tables(tmp_path):
    reference(CASES["llama-tied"]).save_pretrained(tmp_path)
    expected, tensors = logits_from(tmp_path), load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(logits_from(tmp_path), expected)


def round_to_nearest(matrix, weights):
    if weights in ("f16", "bf16"):
        return matrix.to(torch.float16 if weights == "f16" else torch.bfloat16).float()
    low, high = (-127, 127) if weights == "int8" else (-8, 7)
    rounded = []
    for block in matrix.split(32, dim=1):
        scale = (block.gather(1, block.abs().argmax(1, keepdim=True)) / low).half().float()
        rounded.append((block / scale).round().clamp(low, high) * scale)
    return torch.cat(rounded, dim=1)


@pytest.mark.parametrize("weights", ["f16", "bf16", "int4"])
def test_converted_weights_against_round_to_nearest(weights, tmp_path, instruction_set):
    model = reference({})
    model.save_pretrained(tmp_path)
    exact = logits_of(model)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.data = round_to_nearest(parameter.data, weights)
    rounded, logits = logits_of(model), logits_from(tmp_path, weights)
    if weights == "int4":  # it has scales of other kinds, so it only has to be as close
        assert (logits - exact).std() < (rounded - exact).std()
    else:
        assert abs(logits - rounded).max() < TINY_TOLERANCE


def test_int8_weights_are_rounded_to_nearest(tmp_path, instruction_set):
    model = reference({})
    model.save_pretrained(tmp_path)
    native = load(tmp_path, "int8")
    expected = round_to_nearest(model.lm_head.weight.detach(), "int8")
    matrix, instruction_set = native.matrices[native.layout.output], NativeBackend().instruction_set
    np.testing.assert_array_equal(read_back(matrix, *expected.shape, instruction_set), expected)


@pytest.mark.parametrize("weights", ["int8", "w8a8"])
def test_8_bits_are_nearly_as_close_as_plain_8_bit_weights_and_inputs(
    weights, tmp_path, instruction_set
):
    def round_inputs(_, inputs):
        return round_to_nearest(inputs[0][0], "int8")[None]

    model = reference({})
    model.save_pretrained(tmp_path)
    exact = logits_of(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data = round_to_nearest(module.weight.data, "int8")
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_inputs)
    # The bounds for 16-bit sums make the steps coarser.
    assert (logits_from(tmp_path, weights) - exact).std() < 1.5 * (logits_of(model) - exact).std()


@torch.no_grad()
def test_hidden_states(tmp_path):
    model = reference({})
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    native = load(tmp_path)
    for layers in ([2, 0, 1], [1]):
        (output,) = native.forward([SequenceInput.chain(native.new_cache(), TOKENS, [7])], layers)
        for layer, states in zip(layers, output.hidden, strict=True):
            assert abs(states - expected[layer][0].numpy()).max() < 0.02
        np.testing.assert_array_equal(output.logits[0], logits_from(tmp_path)[7])


def test_the_real_135m(smollm, instruction_set):
    text = "The tide came in at six, and by seven the 12 boats had left the harbour. " * 5
    tokens = AutoTokenizer.from_pretrained(smollm).encode(text)
    expected = logits_of(AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), tokens)
    assert abs(logits_from(smollm, tokens=tokens) - expected).max() < REAL_TOLERANCE


QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 72,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
THREE_AXES = {"head_dim": 24, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [4, 4, 4]}}
WITH_IMAGES = {
    "qwen3_vl": (THREE_AXES | {"model_type": "qwen3_vl_text"}, QWEN_VISION),
    "qwen3_vl_moe": (THREE_AXES | EXPERTS | {"model_type": "qwen3_vl_moe_text"}, QWEN_VISION),
    "qwen3_5": (CASES["qwen3.5"], QWEN_VISION),
    "qwen3_5_moe": (CASES["qwen3.5-moe"], QWEN_VISION),
    "gemma4": (
        CASES["gemma4-small"],
        VISION | {"num_key_value_heads": 1, "position_embedding_size": 8},
    ),
    "mistral3": (CASES["ministral3"], VISION | {"image_size": 32}),
    "lfm2_vl": (CASES["lfm2"], VISION),
}


@pytest.mark.parametrize("model_type", WITH_IMAGES)
def test_the_text_of_a_model_that_takes_images(model_type, tmp_path):
    text, vision = deepcopy(WITH_IMAGES[model_type])
    config = AutoConfig.for_model(model_type, text_config=CONFIG | text, vision_config=vision)
    torch.manual_seed(0)
    model = randomise(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    assert abs(logits_from(tmp_path) - logits_of(model)).max() < TINY_TOLERANCE


def test_gemma4_as_it_was_first_published(tmp_path):
    """It has keys for the sizes of full attention, and tensors that its last layers never read."""
    changes = CASES["gemma4-small"] | GEMMA4_WIDE_KEYS | {"use_bidirectional_attention": "vision"}
    reference(changes).save_pretrained(tmp_path)
    expected, tensors = logits_from(tmp_path), load_file(tmp_path / "model.safetensors")
    tensors["model.layers.5.self_attn.k_proj.weight"] = np.ones((24, 72), np.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", CONFIG | changes)
    np.testing.assert_array_equal(logits_from(tmp_path), expected)
