"""Each way of naming a GGUF file gives the same model."""

import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from support.gguf_files import contents_of, convert, setting, write_gguf, write_quantised
from support.hub import serving_hub
from support.tiny import write_json

from draftline import LLM, ModelError, UsageError
from draftline.backends import machine
from draftline.checkpoint.gguf.names import drafter_for
from draftline.checkpoint.registry import open_checkpoint

HUB_ID, COMMIT = "owner/Model-GGUF", "a" * 40
PARTS = [f"Q8_0/Model-Q8_0-0000{index}-of-00003.gguf" for index in (1, 2, 3)]


@pytest.fixture(scope="module")
def repository(target, tmp_path_factory):
    """Files as publishers name them. Those that must not be chosen are empty."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "Q8_0").mkdir()
    convert(target, folder / "Q8_0/Model-Q8_0.gguf", split_max_tensors=7)
    for name in ("Model-3.2-Q4_K_M", "model.q5_0", "Model-UD-Q4_K_XL"):
        convert(target, folder / f"{name}.gguf")
    for name in ("Model-BF16", "Model-Q4_K_S", "Model-IQ4_XS", "mmproj-Q8_0", "._Model-Q4_K_M"):
        (folder / f"{name}.gguf").touch()
    write_json(folder / "config.json", {"model_type": "llama"})
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    files = shutil.copytree(repository, tmp_path / "hub" / COMMIT)
    refs = {"main": COMMIT, "v2": COMMIT}
    with serving_hub(HUB_ID, files.parent, refs, tmp_path / "cache", monkeypatch) as server:
        server.files = files
        yield server


@pytest.fixture
def check(plain):
    def check(model, **arguments):
        llm, chat = LLM(model, **arguments), [{"role": "user", "content": "Hello"}]
        assert llm.chat(chat, max_tokens=5).token_ids == plain.chat(chat, max_tokens=5).token_ids
        return llm

    return check


@pytest.mark.parametrize("name", ["/model.q5_0.gguf", f"/{PARTS[0]}", f"/{PARTS[2]}", "", ":Q8_0"])
def test_on_this_machine(name, repository, check):
    check(f"{repository}{name}")


def test_a_file_with_no_extension(repository, tmp_path, check):
    check(shutil.copy(repository / "model.q5_0.gguf", tmp_path / "blob"))


def test_a_missing_or_renamed_part(repository, tmp_path):
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is not beside it"):
        LLM(shutil.copy(repository / PARTS[0], tmp_path))
    with pytest.raises(ModelError, match="one of 3 parts"):
        LLM(shutil.copy(repository / PARTS[0], tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("suffix", "names"),
    [
        ("", ["Model-3.2-Q4_K_M.gguf"]),
        (":q4_k_m", ["Model-3.2-Q4_K_M.gguf"]),
        (":Q5_0@v2", ["model.q5_0.gguf"]),
        (":model.q5_0.gguf", ["model.q5_0.gguf"]),
        (":Q4_K_XL", ["Model-UD-Q4_K_XL.gguf"]),
        (":Q8_0", PARTS),
    ],
)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_hub_is_asked_for_that_file_alone_and_once(suffix, names, has_ranges, hub, check):
    hub.has_ranges = has_ranges
    assert check(f"{HUB_ID}{suffix}").describe()["model"]["revision"] == COMMIT
    asked = hub.requests
    check(f"hf.co/{HUB_ID}{suffix}")
    assert (hub.downloads, hub.requests) == (names, asked)


@pytest.mark.parametrize("tag", ["", ":latest"])
def test_hf_co_means_gguf_whatever_the_name(tag, hub, check):
    hub.repository = "owner/model"
    check(f"hf.co/owner/model{tag}")


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "Q4_XS"])
def test_a_quant_that_is_not_there(quant, hub):
    with pytest.raises(ModelError, match=f"no file for {quant}.*Q4_K_M, BF16, IQ4_XS"):
        LLM(f"{HUB_ID}:{quant}")
    assert not hub.downloads


@pytest.mark.parametrize("name", [f"{HUB_ID}:Q8_0", f"hf.co/{HUB_ID}"])
def test_without_a_network(name, hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="Hub cannot be reached"):
        LLM(name)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({"prism.hadamard.block_size": 512}, {}, "rotated"),
        ({"tokenizer.ggml.pre": "unheard-of"}, {}, "how its text is split"),
        ({}, {"blk.0.ffn_extra.weight": np.ones(3, "f4")}, "has no place"),
        ({}, {"output.weight": (np.ones((1, 292), "u1"), "Q8_K")}, "as Q8_K, which is not read"),
        ({}, {}, "needs 0.0 GB for its weights, and 0.0 GB of memory is free"),
    ],
)
def test_a_refusal_costs_only_the_header(keys, tensors, cause, hub, monkeypatch):
    own_keys, own_tensors = contents_of(path := hub.files / "model.q5_0.gguf")
    os.truncate(write_gguf(path, own_keys | keys, own_tensors | tensors), 10**8)
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    with pytest.raises(ModelError, match=cause):
        LLM(f"{HUB_ID}:Q5_0")
    assert not hub.downloads and hub.bytes_in_ranges < 10**6


def test_a_file_that_the_disk_cannot_hold(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match=r"GB of disk.*HF_HOME"):
        LLM(f"{HUB_ID}:Q5_0")
    assert not hub.downloads


def test_a_file_that_changes_before_its_download(hub, target):
    checkpoint = open_checkpoint(f"{HUB_ID}:Q5_0")
    convert(target, hub.files / "model.q5_0.gguf", edit=setting({"llama.rope.freq_base": 50.0}))
    with pytest.raises(ModelError, match="changed on the Hub"):
        checkpoint.tensors()


@pytest.mark.parametrize(
    "name", ["mtp-Model-Q8_0.gguf", "MTP/Model-Q8_0-MTP.gguf", "dflash-Q4_0.gguf"]
)
def test_a_drafter_is_no_model_and_auto_takes_it(name, hub, draft, check):
    """What it drafts with is an ordinary model here. test_heads.py has the real kinds."""
    for path in hub.files.glob("[mM]odel*.gguf"):
        path.unlink()
    (hub.files / name).parent.mkdir(exist_ok=True)
    convert(draft, hub.files / name)
    with pytest.raises(ModelError, match=r"no file for Q4_0.*one of Q8_0$"):
        LLM(f"{HUB_ID}:Q4_0")
    for _ in ("from the Hub", "from its cache"):
        assert check(f"{HUB_ID}:Q8_0").drafters[0] == f"{HUB_ID}:{name}"
    assert hub.downloads == [*PARTS, name]
    assert check(hub.files / PARTS[0]).drafters[0] == str(hub.files / name)
    assert "gguf" not in str(check(f"{HUB_ID}:Q8_0", draft="lookup").drafters)


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("Big-27B-UD-Q4_K_XL", "dspark-Big-27B-Q8_0"),
        ("small-4b.Q8_0", "mtp-Small-4B-Q4_0"),
        ("Other-MTP-Q4_K_M", None),
    ],
)
def test_in_a_folder_of_several_models(model, drafter):
    names = ["Big-27B-UD-Q4_K_XL", "small-4b.Q8_0", "Other-MTP-Q4_K_M", "mtp-Big-27B-Q4_0"]
    names += [
        "dspark-Big-27B-BF16",
        "dspark-Big-27B-Q8_0",
        "mtp-Small-4B-Q8_0",
        "mtp-Small-4B-Q4_0",
    ]
    found = drafter_for(f"{model}.gguf", [f"{name}.gguf" for name in names], is_one_repository=True)
    assert found == (drafter and f"{drafter}.gguf")


def test_a_local_file_takes_no_other_models_drafter():
    names = ["a-Q4_K_M.gguf", "other/mtp-zzz.gguf"]
    assert drafter_for(names[0], names, is_one_repository=False) is None


def test_the_drafter_of_a_model_that_is_cached_already(hub, draft, check):
    convert(draft, hub.files / "mtp-Model-Q8_0.gguf")
    check(f"huggingface.co/{HUB_ID}:Q8_0", draft="lookup")
    assert check(f"{HUB_ID}:Q8_0").drafters[0] == f"{HUB_ID}:mtp-Model-Q8_0.gguf"
    requests = hub.requests
    check(f"{HUB_ID}:Q8_0")
    assert hub.requests == requests


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weights": "int4"}, "quantised already"),
        ({"draft": "self:int4"}, "no self:int4"),
        ({"backend": "torch"}, "native back end alone"),
        ({"revision": "v2"}, "on this machine"),
    ],
)
def test_options_that_cannot_apply(arguments, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        LLM(write_quantised(tmp_path / "model", "Q4_0"), **arguments)


def test_a_gpu_does_not_take_it(repository, check, monkeypatch):
    monkeypatch.setattr(machine, "may_have_gpu", lambda: pytest.fail("asked"))
    assert check(repository).describe()["backend"] == "native"


def test_a_batch_knows_the_file_by_its_contents(target, command, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hello")
    arguments = "batch", tmp_path / "prompts.txt", "-o", tmp_path / "out.jsonl", "--max-tokens", 3
    path = convert(target, tmp_path / "a.gguf")
    assert not command(*arguments, "-m", path)[0]
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"]
    assert "already" in command(*arguments, "-m", path.rename(tmp_path / "b.gguf"))[2]
    convert(target, path, edit=setting({"tokenizer.chat_template": "other"}))
    assert command(*arguments, "-m", path)[0]
