"""Experts as checkpoints store them, their routing, and what they cost."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file
from support.families import CASES
from support.gguf_files import WHOLE_SPANS, convert, random_bytes
from support.reference import reference
from support.tiny import VOCAB, edit_json, load, native_logits, write_family

from draftline import LLM, ModelError
from draftline.checkpoint.registry import open_checkpoint
from draftline.checkpoint.tensors import BLOCK_TYPES
from draftline.spec_decode.planner.pass_costs import PassCosts

TOKENS = np.random.default_rng(0).integers(VOCAB, size=40).tolist()
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def logits_of(source, weights="stored"):
    return native_logits(load(source, weights), TOKENS)


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(
        {name: values.copy() for name, values in tensors.items()}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("case", ["mixtral", "granitemoe", "qwen3-moe", "lfm2-moe"])
def test_fused_experts_and_separate_ones(case, tmp_path):
    model = reference(CASES[case])
    model.save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_array_equal(logits_of(tmp_path / "fused"), logits_of(tmp_path / "published"))


def test_the_mxfp4_of_gpt_oss_stays_as_it_is_stored(tmp_path):
    model = reference(CASES["gpt-oss"] | {"hidden_size": 96, "intermediate_size": 64})
    packed = {}
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        if name.endswith("_proj"):
            count, inputs, outputs = parameter.shape
            nibbles = random_bytes(seed, count, outputs, inputs // 32, 16)
            scales = 121 + random_bytes(seed + 1000, count, outputs, inputs // 32) % 3
            values = FP4[np.stack([nibbles & 15, nibbles >> 4], -1)]
            values *= 2.0 ** (scales[..., None, None].astype(np.float32) - 127)
            parameter.data = torch.from_numpy(
                values.reshape(count, outputs, inputs)
            ).mT.contiguous()
            packed[name] = {f"{name}_blocks": nibbles, f"{name}_scales": scales}
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "floats")
    floats = load(tmp_path / "floats")

    def pack(tensors):
        for name, parts in packed.items():
            del tensors[name]
            tensors |= parts

    edit_tensors(tmp_path, pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    blocks = load(tmp_path)
    for name, tensor in blocks.layout.tensors.items():
        assert_array_equal(tensor.read_f32(), floats.layout.tensors[name].read_f32())
    assert blocks.info.expert_bytes < floats.info.expert_bytes / 5
    expected = native_logits(floats, TOKENS)
    assert np.median(abs(native_logits(blocks, TOKENS) - expected)) < 0.03 * expected.std()


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_experts_of_each_gguf_type(type_name, tmp_path):
    """Every expert is chosen, so that rounding cannot change the choice."""
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 3}
    folder = write_family(tmp_path / "model", CASES["granitemoe"] | WHOLE_SPANS | sizes)
    path = convert(folder, type_name=type_name)
    stored = open_checkpoint(path).tensors().left
    edit_tensors(
        folder, lambda tensors: tensors.update({name: stored[name].read_f32() for name in tensors})
    )
    expected = logits_of(folder)
    assert (logits_of(path) - expected).std() < 0.05 * expected.std()


def test_a_gguf_file_with_the_gate_and_up_projections_fused(tmp_path):
    def fuse(writer):
        for layer in range(2):
            halves = [
                writer.tensors[0].pop(f"blk.{layer}.ffn_{name}_exps.weight")
                for name in ("gate", "up")
            ]
            fused = np.concatenate([half.tensor for half in halves], axis=1)
            writer.add_tensor(f"blk.{layer}.ffn_gate_up_exps.weight", fused)

    reference(CASES["gemma4-moe"]).save_pretrained(
        folder := write_family(tmp_path / "model", CASES["gemma4-moe"])
    )
    assert_array_equal(
        logits_of(convert(folder, tmp_path / "fused.gguf", edit=fuse)), logits_of(convert(folder))
    )


def test_a_tie_goes_to_the_lower_index(tmp_path):
    folder = write_family(tmp_path, CASES["mixtral"])

    def spoil(part, experts):
        def edit(tensors):
            for name in tensors:
                if part in name:
                    tensors[name][experts] = 0

        edit_tensors(folder, edit)
        return logits_of(folder)

    tied = spoil("mlp.gate.", slice(None))
    assert_array_equal(spoil("experts", slice(2, None)), tied)
    assert (spoil("experts", 1) != tied).any()


def test_a_router_that_is_not_finite_shows_in_the_logits(tmp_path):
    folder = write_family(tmp_path, CASES["mixtral"])
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.gate.weight"].fill(np.nan))
    assert np.isnan(logits_of(folder, "int4")).all()


def test_a_missing_expert_is_named(tmp_path):
    reference(CASES["qwen3-moe"]).save_pretrained(write_family(tmp_path, CASES["qwen3-moe"]))
    edit_tensors(
        tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.2.up_proj.weight")
    )
    with pytest.raises(ModelError, match=r"layers.1.mlp.experts.up_proj.weight is missing"):
        LLM(tmp_path)


def test_the_planner_starts_from_a_concave_cost(tmp_path):
    sizes = {"num_local_experts": 32, "num_experts_per_tok": 8}
    info = load(write_family(tmp_path, CASES["mixtral"] | sizes)).info
    assert info.own_bytes - info.pass_bytes > 0.74 * info.expert_bytes
    assert LLM(tmp_path).drafters == ["lookup"]
    one, two, three, four = PassCosts(info).relative[:4]
    assert two - one > max(three - two, 0.4) and three - two > four - three
