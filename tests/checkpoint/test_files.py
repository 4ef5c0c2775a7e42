import os
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file
from support.tiny import write_json

from draftline import LLM, ModelError
from draftline.checkpoint.registry import open_checkpoint


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        ("model.safetensors", "model.Q4_0.gguf", "cannot read model.Q4_0.gguf"),
        ("model.safetensors", "adapter_config.json", "cannot read adapter_config.json"),
        ("model.safetensors", "pytorch_model.bin", "pickled"),
        ("model.safetensors", "notes.txt", "has no model.safetensors"),
        ("tokenizer.json", "tokenizer.model", "cannot load a tokenizer"),
        ("config.json", "config.json", "cannot read config.json"),
        ("tokenizer.json", "tokenizer.json", "cannot read tokenizer.json"),
    ],
)
def test_other_packagings(folder, removed, added, cause):
    (folder / removed).unlink()
    (folder / added).write_text("{")
    with pytest.raises(ModelError, match=cause):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("./no/such/folder", "no folder"), ("model.gguf", "no file"), (__file__, "is a file")],
)
def test_paths_that_are_no_model(name, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(name)


@pytest.mark.parametrize(
    ("shard", "cause"), [("gone.safetensors", "has no gone"), ("../x.safetensors", "weight_map")]
)
def test_a_bad_shard_index(folder, shard, cause):
    (folder / "model.safetensors").unlink()
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": shard}})
    with pytest.raises(ModelError, match=cause):
        LLM(folder)


def test_a_config_saved_with_a_byte_order_mark(folder, plain):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert LLM(folder).generate("a", max_tokens=5) == plain.generate("a", max_tokens=5)


def test_rows_of_a_tensor_and_a_file_that_is_cut_short(folder):
    path = folder / "model.safetensors"
    expected = load_file(path)["lm_head.weight"]
    tensor = open_checkpoint(folder).tensors().take("lm_head.weight", *expected.shape)
    np.testing.assert_array_equal(tensor.read(), expected)
    np.testing.assert_array_equal(tensor.read(3, 40), expected[3:40])
    os.truncate(path, tensor.offset + 5000)
    with pytest.raises(ModelError, match="cut short"):
        tensor.read()


def test_without_a_network_only_cached_models_load(smollm, monkeypatch):
    expected = LLM(smollm).generate("Hello", max_tokens=3)

    def unreachable(*arguments, **named):
        raise LocalEntryNotFoundError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    assert LLM(smollm).generate("Hello", max_tokens=3) == expected
    with pytest.raises(ModelError, match="Hub cannot be reached"):
        LLM("nobody/nothing")


def test_a_mirror_that_answers_a_missing_file_with_a_bare_404(target, plain, monkeypatch):
    def download(model, name, revision):
        if (target / name).exists():
            return str(target / name)
        refusal = OSError("404")
        refusal.response = SimpleNamespace(status_code=404)
        raise LocalEntryNotFoundError("not in the cache") from refusal

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert LLM("some/model").generate("a", max_tokens=5) == plain.generate("a", max_tokens=5)
