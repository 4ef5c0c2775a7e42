"""LoRA adapters, against PEFT's own logits with the adapter unmerged."""

import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.families import CASES
from support.gguf_files import WHOLE_SPANS, convert
from support.matrices import read_back
from support.reference import save
from support.tiny import VOCAB, edit_json, native_logits, write_model, write_tokenizer
from transformers import AutoModelForCausalLM

from draftline import LLM, ModelError, UsageError
from draftline.backends.native.backend import NativeBackend
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.params import SamplingParams
from draftline.text.conversation import Conversation

TOKENS = np.random.default_rng(0).integers(VOCAB, size=40).tolist()
TIED, TABLES = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
ADAPTERS = {
    "queries and values": ({}, {}),
    "all linear": ({"model_type": "qwen2"}, {"target_modules": "all-linear", "use_rslora": True}),
    "fused": ({"model_type": "phi3"}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "patterns": ({}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*\.q_proj": 30}}),
    "a hybrid": (CASES["qwen3.5-moe"], {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"]}),
    "dora": ({}, {"use_dora": True}),
    "biases": ({"attention_bias": True}, {"bias": "all"}),
    "whole modules": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tables": ({}, {"target_modules": TABLES}),
    "one tied table": (TIED, {"target_modules": ["embed_tokens"]}),
    "the other tied table": (TIED, {"modules_to_save": ["lm_head"]}),
    "more tokens": ({}, {"modules_to_save": TABLES, "tokens": VOCAB + 3}),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@torch.no_grad()
def write_adapter(folder, changes, options):
    """The base and the adapter go in `folder`. Returns PEFT's logits."""
    save(folder / "base", changes)
    model, options = AutoModelForCausalLM.from_pretrained(folder / "base"), dict(options)
    model.resize_token_embeddings(options.pop("tokens", None))
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in model.parameters():
        parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, write_adapter(folder, WHOLE_SPANS, {})


@pytest.fixture
def adapter(saved, tmp_path):
    """A copy that the test may spoil."""
    return shutil.copytree(saved[0] / "adapter", tmp_path / "adapter")


def logits_of(model, **arguments):
    llm = LLM(model, draft=None, **arguments)
    return np.asarray(native_logits(llm._runtime.target.model, TOKENS))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("case", ADAPTERS)
def test_the_logits_of_peft(case, backend, tmp_path):
    expected = write_adapter(tmp_path, *ADAPTERS[case])
    found = logits_of(tmp_path / "base", lora=tmp_path / "adapter", backend=backend)
    assert abs(found - expected).max() < 0.03
    assert abs(logits_of(tmp_path / "base") - expected[:, :VOCAB]).max() > 0.3
    np.testing.assert_array_equal(logits_of(tmp_path / "adapter", backend=backend), found)


def test_on_a_gguf_file(saved, adapter, tmp_path):
    folder, expected = saved
    path = convert(folder / "base", tmp_path / "base.gguf")
    assert abs(logits_of(path, lora=adapter) - expected).max() < 0.1


def test_on_a_quantised_file_nothing_is_quantised_again(saved, adapter, tmp_path):
    path = convert(saved[0] / "base", tmp_path / "base.gguf", "Q4_K")
    model, name = LLM(path, lora=adapter)._runtime.target.model, "model.layers.0.self_attn.q_proj"
    segments = model.layout.segments()
    assert [segment.format for segment in segments[:4]] == ["f16", "Q4_K", "f16", "Q4_K"]
    factors = load_file(adapter / "adapter_model.safetensors")
    right, left = (factors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    base = open_checkpoint(path).tensors().left[f"{name}.weight"].read_f32()
    merged = read_back(model.matrices[segments[0]], *base.shape, NativeBackend().instruction_set)
    assert abs(merged - (base + 3 * left @ right)).max() < 3e-4


def test_without_pytorch(saved):
    program = "import sys; sys.modules['torch'] = sys.modules['peft'] = None; import draftline; "
    program += "print(draftline.LLM(sys.argv[1]).generate([1, 2], max_tokens=9).token_ids)"
    printed = subprocess.check_output([sys.executable, "-c", program, saved[0] / "adapter"])
    expected = LLM(saved[0] / "adapter").generate([1, 2], max_tokens=9).token_ids
    assert printed.decode().strip() == str(expected)


def test_its_own_tokenizer_and_template(adapter):
    write_tokenizer(adapter, reverse=True)
    edit_json(adapter / "tokenizer_config.json", chat_template="!")
    inputs = LLM(adapter)._runtime.inputs
    assert inputs.chat(Conversation(messages=[{"role": "user", "content": ""}]), SamplingParams())[
        0
    ].prompt == (255,)


def test_quantised_weights_are_cached_for_each_adapter(saved, adapter):
    base = saved[0] / "base"
    first = logits_of(base, lora=adapter, weights="int8")
    edit_json(adapter / "adapter_config.json", lora_alpha=24)
    assert abs(logits_of(base, lora=adapter, weights="int8") - first).max() > 0.3
    assert abs(logits_of(base, weights="int8") - first).max() > 0.3


def test_a_batch_is_not_resumed_with_another_adapter(saved, adapter, command, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello")
    arguments = "batch", tmp_path / "prompts.txt", "-o", tmp_path / "out.jsonl", "--max-tokens", 3
    arguments += "-m", saved[0] / "base"
    assert not command(*arguments, "--lora", adapter)[0]
    assert "already" in command(*arguments, "--lora", adapter)[2]
    assert command(*arguments)[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING.*not LoRA"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"lora_alpha": "16"}, "lora_alpha in the adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": "/content/gone"}, "no folder /content/gone.*--lora"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_a_config_that_cannot_be_merged(changes, cause, adapter):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        LLM(adapter)


def test_mistakes(saved, adapter, target, tmp_path):
    shallow = write_model(tmp_path / "shallow", **WHOLE_SPANS, num_hidden_layers=1)
    for model, lora, cause in [
        (target, adapter, "does not fit.*other shapes.*trained on"),
        (shallow, adapter, "which the model lacks"),
        (target, target, "no adapter_config.json"),
    ]:
        with pytest.raises(ModelError, match=cause):
            LLM(model, lora=lora)
    for model, lora in [(adapter, adapter), (target, ""), (target, 3)]:
        with pytest.raises(UsageError):
            LLM(model, lora=lora)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), path)
    with pytest.raises(ModelError, match="factors"):
        LLM(adapter)
