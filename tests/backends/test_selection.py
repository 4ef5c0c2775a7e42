"""Which back end runs a model, and the ways to hand one over."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.reference import greedy, on_torch, save
from support.tiny import edit_json

from draftline import LLM, ModelError, UsageError, extras
from draftline.backends import machine
from draftline.backends.native.model import NativeModel
from draftline.backends.torch import backend as loader
from draftline.checkpoint.registry import open_checkpoint

PROMPT = list(range(60, 70))


def backend_of(*arguments, **named):
    return LLM(*arguments, **named).describe()["backend"]


def answer(llm):
    return llm.generate(PROMPT, max_tokens=20).token_ids


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neox")
    save(folder, {"model_type": "gpt_neox", "rotary_pct": 0.5})
    return folder


def test_auto_is_native_where_it_can_be(target, neox):
    assert backend_of(target) == backend_of(target, device="cpu") == "native"
    assert backend_of(neox) == backend_of(target, dtype=torch.float32) == "torch"
    assert on_torch(target, weights="bf16").describe()["dtype"] == "bfloat16"


def test_a_target_that_falls_to_pytorch_says_so(target, neox, tmp_path, caplog):
    LLM(target, draft=neox), on_torch(neox), LLM(target, dtype="float32")
    assert "rounding" not in caplog.text
    save(tmp_path, {"model_type": "olmoe", "num_experts": 8})
    LLM(tmp_path, draft=neox)
    (line,) = (message for message in caplog.messages if "rounding" in message)
    assert "PyTorch" in line and "OlmoeForCausalLM" in line


def test_a_target_that_a_gpu_takes_to_pytorch_says_so(target, monkeypatch, caplog):
    monkeypatch.setattr("draftline.backends.selection.BackendSelector._has_gpu", lambda _: True)
    assert backend_of(target) == "torch"
    assert "not bit for bit, because there is a GPU" in caplog.text


def test_target_and_draft_may_be_on_different_back_ends(target, neox, plain):
    llm = LLM(target, draft=neox, draft_tokens=2)
    assert answer(llm) == answer(plain)
    assert isinstance(LLM(neox, draft=target)._runtime.engine.drafters[0].model, NativeModel)


def test_the_native_back_end_imports_no_pytorch(target, draft):
    code = (
        "import sys, draftline\n"
        "draftline.LLM(sys.argv[1], draft=sys.argv[2], device='cpu').generate('a', max_tokens=9)\n"
        "sys.exit(' '.join({'torch', 'transformers'} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", code, target, draft], check=True)


def test_without_the_extra_it_is_named(target, neox, monkeypatch, caplog):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    for model, arguments in [(neox, {}), (target, {"backend": "torch"}), (target, {"draft": neox})]:
        with pytest.raises(ModelError, match=r"(GPTNeoX|PyTorch).*\[torch\]"):
            LLM(model, **arguments)
    monkeypatch.setattr(machine, "may_have_gpu", lambda: True)
    assert backend_of(target) == "native"
    assert "to use the GPU" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"backend": "torch", "weights": "int8"}, "different back ends"),
        ({"backend": "native", "device": "cuda"}, "different back ends"),
        ({"dtype": "float32", "weights": "f16"}, "only one"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"device": "cuda:99"}, "cannot use the device"),
        ({"device": "gpu"}, "cannot use the device"),
        ({"tokenizer": "other"}, "already loaded"),
        ({"trust_remote_code": "no"}, "True or False"),
    ],
)
def test_arguments_that_cannot_be_met(target, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        LLM(target, **arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "unheard_of"}, "no model type unheard_of"),
        ({"model_type": "t5"}, "not a causal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ({"num_hidden_layers": 3}, "do not fit"),
        ({"intermediate_size": 96}, "do not fit"),
        ({"hidden_size": "72"}, "cannot load"),
        ({"quantization_config": {"quant_method": "awq"}}, "cannot load"),
    ],
)
def test_checkpoints_that_pytorch_cannot_run(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause) as caught:
        on_torch(folder)
    assert "\n" not in str(caught.value)


def test_a_truncated_file_and_too_little_memory(folder, monkeypatch):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="files are whole"):
        on_torch(folder)
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    with pytest.raises(ModelError, match="of memory is free"):
        on_torch(folder)


def test_a_model_too_large_for_one_gpu_is_left_to_accelerate(target, monkeypatch):
    backend, files = loader.TorchBackend("cpu", None, False), open_checkpoint(target)
    backend.device = torch.device("cuda")
    for free, place in [(10**9, {"": backend.device}), (1000, "auto")]:
        monkeypatch.setattr(loader, "_free_gpu_memory", lambda free=free: free)
        assert backend._place(files, None) == place


def test_a_model_that_accelerate_has_placed(tmp_path):
    expected = greedy(save(tmp_path / "model", {}), PROMPT, 20)
    parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"},
        offload_folder=tmp_path / "offload",
    )
    assert answer(LLM(model, draft=tmp_path / "model", tree_nodes=4)) == expected


def test_pickled_weights_are_read_as_tensors_alone(folder, plain):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert answer(LLM(folder))[:5] == answer(plain)[:5]
    torch.save({"weight": subprocess.CompletedProcess([], 0)}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        LLM(folder)


def test_a_tokenizer_in_an_older_format(tmp_path):
    save(tmp_path, {"model_type": "gpt2"})
    expected = LLM(tmp_path).generate("héllo", max_tokens=9)
    transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert LLM(tmp_path).generate("héllo", max_tokens=9).token_ids == expected.token_ids
    for name in ("vocab.json", "merges.txt"):
        (tmp_path / name).unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        LLM(tmp_path)


def test_code_that_comes_with_a_model_runs_only_on_request(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    (folder / "custom.py").write_text(
        "import transformers\n"
        f"open({str(folder / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig): model_type = 'custom'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", auto_map=classes, eos_token_id=None)
    expected = answer(on_torch(folder))
    edit_json(folder / "config.json", model_type="custom")
    with pytest.raises(ModelError, match="trust-remote-code"):
        LLM(folder)
    assert not (folder / "ran").exists()
    assert answer(LLM(folder, trust_remote_code=True)) == expected
    assert (folder / "ran").exists()


def test_a_loaded_model_with_a_lora_adapter(tmp_path):
    model = save(tmp_path, {})
    without, tokenizer = (
        greedy(model, PROMPT, 20),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
    tuned = peft.get_peft_model(model, lora).train()
    small = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    llm = LLM(tuned, tokenizer=tokenizer, draft=[small, "lookup"], tree_nodes=5)
    assert answer(llm) == greedy(tuned.base_model, PROMPT, 20) != without
    assert llm._runtime.engine.target.info.supports_trees
    assert llm.chat([{"role": "user", "content": "hi"}], max_tokens=30).stats.accepted_tokens


def test_loaded_models_that_cannot_be_used(tmp_path):
    model = save(tmp_path, {})
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for given, arguments, cause in [
        (model, {}, "pass tokenizer="),
        (model, {"tokenizer": 5}, "tokenizer must be"),
        (model, {"tokenizer": tmp_path, "dtype": "float16"}, "as it is"),
        (model.model, {"tokenizer": tmp_path}, "not a causal"),
        (torch.nn.Linear(1, 1), {}, "not a transformers model"),
        (peft.get_peft_model(model, virtual), {"tokenizer": tmp_path}, "virtual tokens"),
    ]:
        with pytest.raises((UsageError, ModelError), match=cause):
            LLM(given, **arguments)
