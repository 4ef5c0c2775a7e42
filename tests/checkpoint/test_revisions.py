"""One model is one commit. The Hub's own client talks to a stand-in on the loopback address."""

import json
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants
from support.heads import TARGET_LAYERS, medusa
from support.hub import Repository, serving_hub
from support.reference import reference
from support.tiny import edit_json, write_model, write_tokenizer

from draftline import LLM, ModelError, UsageError
from draftline.checkpoint import reachability
from draftline.checkpoint.registry import open_checkpoint
from draftline.cli.flags import ModelFlags
from draftline.runtime import EngineArgs, Runtime

ID, OLD, NEW, HEAD = "owner/model", "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, commit in enumerate((OLD, NEW)):
        edit_json(
            write_model(tmp_path / "hub" / commit, seed=seed) / "config.json", eos_token_id=None
        )
    write_tokenizer(tmp_path / "hub" / NEW, reverse=True)
    refs = {"main": NEW, "v1": OLD, "refs/pr/1": OLD}
    with serving_hub(ID, tmp_path / "hub", refs, tmp_path / "cache", monkeypatch) as server:
        monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", constants.ENDPOINT)
        yield server


def answer(model, **arguments):
    return LLM(model, **arguments).generate("hello", max_tokens=8).token_ids


def cache_the_config_of_an_old_main(hub):
    hub.refs["main"] = OLD
    open_checkpoint(ID)
    hub.refs["main"] = NEW


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_repository_that_gained_a_commit(hub, backend):
    cache_the_config_of_an_old_main(hub)
    assert answer(ID, backend=backend) == answer(hub.root / OLD) != answer(hub.root / NEW)
    assert [path.name for path in open_checkpoint(ID).location.parent.iterdir()] == [OLD]


def test_code_comes_from_the_same_commit(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    expected = answer(hub.root / OLD)
    for commit in (OLD, NEW):
        (hub.root / commit / "custom.py").write_text(
            "import transformers\n"
            f"class Model(transformers.LlamaForCausalLM): commit = {commit!r}\n"
        )
        classes = {"AutoModelForCausalLM": "custom.Model"}
        edit_json(hub.root / commit / "config.json", auto_map=classes)
    cache_the_config_of_an_old_main(hub)
    llm = LLM(ID, trust_remote_code=True)
    assert llm._runtime.engine.target.network.module.commit == OLD
    assert llm.generate("hello", max_tokens=8).token_ids == expected


def test_a_tokenizer_is_converted_from_the_same_commit(hub):
    expected = open_checkpoint(hub.root / OLD).tokenizer.encode("hello")
    for folder in hub.root.iterdir():
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.backend_tokenizer.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
    cache_the_config_of_an_old_main(hub)
    assert open_checkpoint(ID).tokenizer.encode("hello") == expected


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", OLD])
def test_a_revision_and_then_no_network(hub, revision):
    expected = answer(hub.root / OLD)
    assert answer(ID) != expected == answer(ID, revision=revision)
    hub.requests = 0
    assert answer(f"{ID}@{revision}", revision=revision) == expected
    assert LLM(f"{ID}@{revision}").describe()["model"] == {"name": ID, "revision": OLD}
    assert LLM(ID).describe()["model"] == {"name": ID, "revision": NEW}
    assert not hub.requests


def test_drafts_heads_and_tokenizers_take_a_revision(hub, tmp_path):
    medusa(hub.root / HEAD)
    target = write_model(tmp_path / "target", num_hidden_layers=TARGET_LAYERS)
    drafts = {f"{ID}@v1": OLD, f"{ID}@{HEAD}": HEAD, ID: NEW}
    described = LLM(target, draft=list(drafts)).describe()["drafters"]
    assert {drafter["name"]: drafter["revision"] for drafter in described} == drafts
    tokenizer = LLM(reference({}), tokenizer=f"{ID}@v1")._runtime.inputs.tokenizer
    assert tokenizer.encode("a") == open_checkpoint(hub.root / OLD).tokenizer.encode("a")


def test_a_sibling_at_a_revision_replaces_the_automatic_one(hub, target, monkeypatch):
    monkeypatch.setattr("draftline.spec_decode.siblings.sibling_of", lambda *_: ID)
    assert LLM(target, draft=["auto", f"{ID}@v1"]).drafters == [f"{ID}@v1", "lookup", "learned"]


def test_a_folder_whose_name_holds_an_at_sign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("m"), seed=1)
    assert answer(str(write_model(Path("m@v1")))) == answer(tmp_path / "m@v1") != answer("m")
    with pytest.raises(UsageError, match="m@v1 is on this machine"):
        LLM("m@v1@v2")
    with pytest.raises(ModelError, match=r"no folder \./gone@v1"):
        LLM("./gone@v1")


def test_revisions_that_cannot_be_met(hub, target):
    for model, revision, error, cause in [
        (f"{ID}@v1", "main", UsageError, "disagree"),
        (f"{ID}@", None, UsageError, "must be a branch"),
        (ID, "../main", UsageError, "must be a branch"),
        (ID, 1, UsageError, "must be a branch"),
        (target, "v1", UsageError, "only models on the Hub"),
        (f"{target}@v1", None, UsageError, "only models on the Hub"),
        (reference({}), "v1", UsageError, "already loaded"),
        (ID, "v2", ModelError, f"no revision v2 of {ID}"),
        ("owner/other@v1", None, ModelError, "neither a folder nor a model"),
    ]:
        with pytest.raises(error, match=cause):
            LLM(model, revision=revision)


def test_a_cached_commit_that_the_hub_has_dropped(hub):
    cache_the_config_of_an_old_main(hub)
    shutil.rmtree(hub.root / OLD)
    with pytest.raises(ModelError, match=f"no longer has; run `hf download {ID}"):
        LLM(ID)


def test_commands_carry_the_revision(hub, command):
    replica = Runtime.load(EngineArgs(**ModelFlags(model=ID, revision="v1").arguments()))
    assert replica.describe()["model"]["revision"] == OLD
    shared = ["-m", ID, "--revision", "v1", "--limit", 1, "--max-tokens", 8, "--json"]
    _, advice, _ = command("advise", *shared, "--candidate", "lookup", "--search-minutes", 0)
    assert f"--model {ID} --revision v1" in json.loads(advice)["flags"]
    _, audit, _ = command("audit", *shared, "--draft", f"{ID}@v1", "--samples", 0)
    assert json.loads(audit)["passed"]
    assert OLD in advice and OLD in audit and NEW not in advice + audit


def test_training_data_belongs_to_one_revision(hub, command, tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(
        "draftline.training.job.TrainingJob._train", lambda job, *_: keys.append(job._settings)
    )
    monkeypatch.setattr("draftline.training.job._accelerator", lambda _: Mock(process_index=0))
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    for index, model in enumerate([[ID, "--revision", "v1"], [f"{ID}@{OLD}"], [ID]]):
        files = ["--prompts", tmp_path / "prompts.txt", "--out", tmp_path / str(index)]
        assert command("train", "medusa", *files, "-m", *model)[0] == 0
    assert keys[0] == keys[1] != keys[2]


@pytest.fixture
def silent_hub(hub, monkeypatch):
    """Makes the Hub hold every request. Returns the paths that it is then asked for."""
    released, asked = threading.Event(), []

    def hold(handler):
        asked.append(handler.path)
        released.wait(60)

    def fall_silent():
        monkeypatch.setattr(Repository, "do_GET", hold)
        monkeypatch.setattr(reachability, "_probes", {})
        return asked

    yield fall_silent
    released.set()


def test_a_downloaded_model_asks_a_silent_hub_for_no_file(hub, silent_hub):
    for path in (hub.root / NEW).iterdir():
        huggingface_hub.hf_hub_download(ID, path.name)
    asked = silent_hub()
    assert answer(ID) == answer(hub.root / NEW)
    assert asked == ["/"]


def test_auto_goes_on_without_a_draft_that_a_silent_hub_has(hub, silent_hub, monkeypatch, caplog):
    monkeypatch.setattr("draftline.spec_decode.siblings.sibling_of", lambda *_: ID)
    asked = silent_hub()
    assert answer(hub.root / OLD)
    assert asked == ["/"]
    assert "the Hub cannot be reached" in caplog.text
