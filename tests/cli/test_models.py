"""`draftline models`, and downloads that the user did not name."""

import shutil

import pytest
from support.hub import serving_hub
from support.ollama import add_name, manifest_of

from draftline import LLM
from draftline.cli import flags
from draftline.spec_decode import registry
from draftline.storage import cache_path, write_text

HUB_ID, COMMIT = "owner/model", "a" * 40


@pytest.fixture
def hub(tmp_path, draft, monkeypatch):
    shutil.copytree(draft, tmp_path / "hub" / COMMIT)
    with serving_hub(HUB_ID, tmp_path / "hub", {"main": COMMIT}, tmp_path / "cache", monkeypatch):
        yield


def test_the_list_and_clearing_caches(hub, command, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_name(tmp_path, "manifests/hf.co/a/b/Q8_0", manifest_of(tmp_path, "x" * 5000))
    LLM(HUB_ID)
    write_text(cache_path("weights", "v1-entry"), "x" * 3000)
    lines = [" ".join(line.split()) for line in command("models")[1].splitlines()]
    assert {"ollama:hf.co/a/b:Q8_0 Ollama 5.0 kB", "Quantised weights 3.0 kB"} <= set(lines)
    assert any(line.startswith(f"{HUB_ID} Hub cache 4") for line in lines)
    assert "cleared 3.0 kB" in command("models", "--clear-caches")[2]
    listed = command("models")[1]
    assert "Quantised" not in listed and HUB_ID in listed and "ollama:" in listed


def test_a_draft_says_its_size_its_reason_and_how_to_decline(hub, target, monkeypatch, caplog):
    monkeypatch.setattr(registry, "draft_models_for", lambda *_: [HUB_ID])
    LLM(target, draft="lookup")
    assert "downloading" not in caplog.text
    LLM(target), LLM(target)
    notice = f"kB), to draft for {target}; to decline, stop and set the draft"
    assert caplog.text.count(notice) == 1


def test_so_does_the_default_model(hub, command, monkeypatch):
    monkeypatch.setattr(flags, "DEFAULT_MODEL", HUB_ID)
    errors = command("generate", "a", "--max-tokens=1", "-m", HUB_ID)[2]
    assert "kB), the default model; to decline, stop and name another with --model" in errors
