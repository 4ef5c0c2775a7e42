"""Each way of naming a GGUF file gives the same model."""

import hashlib
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from support.gguf_files import convert, setting, write_quantised
from support.tiny import write_json

from draftline import LLM, ModelError, UsageError
from draftline.backends import machine

COMMIT = "a" * 40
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
def downloads(repository, tmp_path, monkeypatch):
    """Serves `repository` as owner/Model-GGUF, into a cache laid out as the Hub's is."""
    fetched, cache = [], tmp_path / "hub/models--owner--Model-GGUF"

    def download(model, name, revision):
        fetched.append(name)
        path = cache / "snapshots" / COMMIT / name
        for folder in (path.parent, cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision != COMMIT:
            (cache / "refs" / (revision or "main")).write_text(COMMIT)
        return shutil.copy(repository / name, path)

    names = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda model, revision: names)
    return fetched


@pytest.fixture
def store(repository, tmp_path, monkeypatch):
    def add(place, **more):
        data = (repository / "model.q5_0.gguf").read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        for folder in ("blobs", f"manifests/{place.rpartition('/')[0]}"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(data)
        layers = {"template": "sha256:" + "0" * 64, "model": f"sha256:{digest}"} | more
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": value}
            for kind, value in layers.items()
        ]
        write_json(tmp_path / "manifests" / place, {"schemaVersion": 2, "layers": layers})
        return tmp_path / "manifests" / place

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return add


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
def test_the_hub_is_asked_for_that_file_alone_and_once(
    suffix, names, downloads, check, monkeypatch
):
    assert check(f"owner/Model-GGUF{suffix}").describe()["model"]["revision"] == COMMIT
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: pytest.fail("asked"))
    check(f"hf.co/owner/Model-GGUF{suffix}" if suffix else "owner/Model-GGUF")
    assert downloads == names


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "Q4_XS"])
def test_a_quant_that_is_not_there(quant, downloads):
    with pytest.raises(ModelError, match=f"no file for {quant}.*Q4_K_M, BF16, IQ4_XS"):
        LLM(f"owner/Model-GGUF:{quant}")
    assert not downloads


def test_without_a_network(downloads, monkeypatch):
    def unreachable(*arguments, **named):
        raise LocalEntryNotFoundError("no route")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    with pytest.raises(ModelError, match="Hub cannot be reached"):
        LLM("owner/Model-GGUF:Q8_0")


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny3.2", "host/library/tiny3.2/latest"),
        ("Tiny:1b-q4_k_m", "host/library/tiny/1b-q4_K_M"),
        ("someone/tiny:v1", "host/someone/tiny/v1"),
        ("other.host/someone/tiny", "other.host/someone/tiny/latest"),
    ],
)
def test_ollama(name, place, store, check, tmp_path):
    store(place), store("host/library/tiny/latest", model="sha256:" + "1" * 64)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    source = f"ollama:{name}"
    assert check(source, draft=source).drafters == [source]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_what_ollama_cannot_give(store):
    with pytest.raises(ModelError, match=r"no Ollama store.*OLLAMA_MODELS"):
        LLM("ollama:tiny")
    store("host/library/gone/latest", model="sha256:" + "1" * 64)
    store("host/library/outside/latest", model="sha256:../../model")
    store("host/library/tuned/latest", adapter="sha256:" + "1" * 64)
    store("host/library/torn/latest").write_text("{")
    causes = {"tiny": "has no tiny .it has gone:latest.*ollama pull tiny", "gone": "are missing"}
    causes |= {"outside": "no GGUF file", "tuned": "--lora", "torn": "cannot read the manifest"}
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            LLM(f"ollama:{name}")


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
