"""A model of Ollama's store is what Ollama would run."""

import json
import re

import pytest
from safetensors.numpy import load_file, save_file
from support import templates
from support.gguf_families import FAMILIES, logits_of, write_folder
from support.gguf_files import convert, setting
from support.ollama import add_blob, add_name, can_run_ollama, create_with_ollama, manifest_of
from support.serving import Server
from support.tiny import edit_json

from draftline import LLM, ModelError, UsageError
from draftline.checkpoint.config import Config
from draftline.checkpoint.gguf.stand_ins import stand_in_for
from draftline.checkpoint.registry import open_checkpoint
from draftline.text.chat import ChatTemplate

USUAL = "manifests/registry.ollama.ai/library/tiny/latest"
HELLO = [{"role": "user", "content": "Hello"}]
OPENING = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
PARAMETERS = {"temperature": 0.9, "seed": 3, "num_predict": 7, "repeat_penalty": 1.3, "top_k": 0}
PARAMETERS |= {"num_ctx": 300, "num_gpu": 0, "stop": ["never said"]}
AS_OPTIONS = {"temperature": 0.9, "seed": 3, "max_tokens": 7, "repetition_penalty": 1.3}


def system(text):
    return [{"role": "system", "content": text}]


@pytest.fixture(scope="module")
def weights(target, tmp_path_factory):
    return convert(target, tmp_path_factory.mktemp("weights") / "tiny.gguf")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def tuned(store, weights):
    layers = {"system": "Be brief.", "messages": OPENING, "params": PARAMETERS}
    add_name(store, USUAL, manifest_of(store, weights, **layers))
    return "ollama:tiny"


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny3.2", "manifests/host/library/tiny3.2/latest"),
        ("Tiny:1b-q4_k_m", "manifests/host/library/tiny/1b-q4_K_M"),
        ("someone/tiny:v1", "manifests/host/someone/tiny/v1"),
        ("other.host/someone/tiny", "manifests/other.host/someone/tiny/latest"),
        ("tiny", "manifests-v2/ollama.com/library/tiny/latest"),
        ("registry.ollama.ai/library/tiny", "manifests-v2/ollama.com/library/tiny/latest"),
        ("host:5000/a/tiny", "manifests-v2/host%3A5000/a/tiny/latest"),
    ],
)
def test_names(name, place, store, weights, plain):
    add_name(store, USUAL, manifest_of(store, "not the one that is named"))
    add_name(store, place, manifest_of(store, weights))
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    llm = LLM(source := f"ollama:{name}", draft=source)
    assert llm.chat(HELLO, max_tokens=5).token_ids == plain.chat(HELLO, max_tokens=5).token_ids
    assert llm.drafters == [source]
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


def test_a_list_of_runners_with_shards_and_a_draft(store, target, draft, tmp_path):
    convert(target, tmp_path / "part.gguf", split_max_tensors=7)
    parts, small = sorted(tmp_path.glob("part-*"))[::-1], convert(draft, tmp_path / "draft.gguf")
    runners = [
        {"runner": "mlx", **add_blob(store, manifest_of(store, tensor="for a Mac"))},
        {"runner": "llamacpp", "digest": "sha256:" + "0" * 64},
        {"runner": "ggml", **add_blob(store, manifest_of(store, *parts, draft=small))},
    ]
    digest = add_blob(store, {"schemaVersion": 2, "manifests": runners})["digest"]
    (name := store / "manifests-v2/ollama.com/library/tiny/latest").parent.mkdir(parents=True)
    name.symlink_to(f"../../../../blobs/{digest.replace(':', '-')}")
    assert abs(logits_of("ollama:tiny") - logits_of(target)).max() < 2e-3
    assert LLM("ollama:tiny").drafters[0].endswith(add_blob(store, small)["digest"][7:])


def test_what_ollama_cannot_give(store, weights):
    with pytest.raises(ModelError, match=r"no Ollama store.*OLLAMA_MODELS"):
        LLM("ollama:tiny")

    def with_digest(digest):
        return {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]}

    cases = {
        "gone": (with_digest("sha256:" + "1" * 64), "are missing"),
        "outside": (with_digest("sha256:../../model"), "no GGUF file"),
        "tuned": (manifest_of(store, weights, adapter="x"), "--lora"),
        "torn": (manifest_of(store, weights, params="{"), "cannot read the manifest"),
        "odd": (manifest_of(store, weights, params={"num_ctx": "x"}), "Modelfile.*num_ctx"),
    }
    for name, (manifest, cause) in cases.items():
        add_name(store, f"manifests/host/library/{name}/latest", manifest)
        with pytest.raises(ModelError, match=cause):
            LLM(f"ollama:{name}")
    with pytest.raises(
        ModelError, match=r"has no tiny .it has host/library/gone:latest.*ollama pull tiny"
    ):
        LLM("ollama:tiny")


def check_the_modelfile_applies(llm, plain):
    wanted = plain.chat(system("Be brief.") + OPENING + HELLO, **AS_OPTIONS)
    assert llm.chat(HELLO).token_ids == wanted.token_ids
    wanted = plain.chat(system("Mine.") + OPENING + HELLO, **AS_OPTIONS | {"temperature": 0})
    assert llm.chat(system("Mine.") + HELLO, temperature=0).token_ids == wanted.token_ids
    assert llm.describe()["context_length"] == 300


def test_the_modelfile_in_the_library(tuned, plain):
    check_the_modelfile_applies(LLM(tuned), plain)
    assert LLM(tuned, max_context=400).describe()["context_length"] == 400


def test_a_parameter_out_of_range_is_left_out(store, weights, caplog):
    add_name(store, USUAL, manifest_of(store, weights, params={"top_p": 7, "num_predict": 3}))
    assert len(LLM("ollama:tiny").generate("Hello", ignore_eos=True).token_ids) == 3
    assert "sets top_p, which is left out" in caplog.text


def test_a_context_that_the_model_lacks_is_cut_to_its_own(store, weights):
    add_name(store, USUAL, manifest_of(store, weights, params={"num_ctx": 10**6}))
    assert LLM("ollama:tiny").describe()["context_length"] == 1024


@pytest.mark.parametrize("flags", [{}, {"temperature": 0, "max_tokens": 4}])
def test_the_modelfile_in_commands(flags, tuned, plain, command, tmp_path):
    wanted = plain.chat(system("Be brief.") + OPENING + HELLO, **AS_OPTIONS | flags)
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    answer = json.loads(command("generate", "Hello", "-m", tuned, "--json", *given)[1])
    assert answer["token_ids"] == wanted.token_ids
    (tmp_path / "in.txt").write_text("Hello")
    command("batch", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "-m", tuned, *given)
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == wanted.text


def test_the_modelfile_in_the_server(store, weights, plain):
    messages = system("Be brief.") + HELLO
    whole = plain.chat(messages, **AS_OPTIONS | {"max_tokens": 40}).text
    stop = next(letter for letter in whole[4:] if letter.isascii() and letter not in whole[:4])
    parameters = PARAMETERS | {"num_predict": 40, "stop": [stop]}
    add_name(store, USUAL, manifest_of(store, weights, system="Be brief.", params=parameters))
    prelude = f"import os; os.environ['OLLAMA_MODELS'] = {str(store)!r}"
    with Server("ollama:tiny", prelude=prelude) as server:
        reply = server.client.chat.completions.create(model="ollama:tiny", messages=HELLO)
    assert reply.choices[0].message.content == whole.partition(stop)[0]


def without_jinja(store, target, **layers):
    path = convert(
        target, store.with_name("a.gguf"), edit=setting({"tokenizer.chat_template": None})
    )
    add_name(store, USUAL, manifest_of(store, path, **layers))
    return LLM("ollama:tiny")


def test_a_base_model_has_no_template(store, target):
    assert not without_jinja(store, target, template="{{ .Prompt }}").has_chat_template


@pytest.mark.parametrize(
    ("layers", "prompt"),
    [
        ({"template": "<start_of_turn>user\n{{ .Prompt }}"}, "<start_of_turn>user\nS\n\nHello<end"),
        (
            {"template": "{{ .Prompt }}", "config": {"renderer": "gemma4"}},
            "<|turn>system\nS<turn|>",
        ),
    ],
)
def test_ours_stands_in_for_a_go_template(layers, prompt, store, target):
    runtime = without_jinja(store, target, system="S", **layers)._runtime
    request = runtime.request(runtime.as_input("Hello"), runtime.split_options({})[0])
    assert runtime.inputs.tokenizer.decode(request.prompt).startswith(prompt)


def test_an_unknown_go_template_is_refused(store, target, command, tmp_path):
    llm = without_jinja(store, target, template="### User: {{ .Prompt }}")
    with pytest.raises(UsageError, match=r"only Ollama's template.*--chat-template"):
        llm.chat(HELLO)
    assert "only Ollama's template" in command("generate", "Hello", "-m", "ollama:tiny")[2]
    assert llm.generate("Hello", max_tokens=2).token_ids
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    assert LLM("ollama:tiny", chat_template=tmp_path / "own.jinja").chat(HELLO, max_tokens=2)


FIELDS = {"b": {"type": "string", "description": "B!", "enum": ["x", "y"]}}
FIELDS |= {"a": {"type": "array", "items": {"type": "integer"}}}
PARAMETERS_OF_F = {"type": "object", "properties": FIELDS, "required": ["b"]}
F = {"name": "f", "description": "Does it", "parameters": PARAMETERS_OF_F}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"b": "x"}}}
STEP = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "Result"},
]


@pytest.mark.parametrize(
    ("word", "published", "has_tools"),
    [
        ("gemma4", "gemma4_v10", True),
        ("<|channel|>", "gptoss", True),
        ("[ARGS]", "mistral_medium_3_5", True),
        ("[SYSTEM_PROMPT]", "mistral_medium_3_5", False),
        ("<start_of_turn>", "gemma3", False),
        ("<|start_header_id|>", "llama3", False),
        ("<|im_start|>", "lfm2", False),
        ("qwen3.5", "qwen3_5_think", True),
        ("qwen3-vl-instruct", "qwen3_vl", True),
        ("qwen3-vl-thinking", "qwen3_thinking_2507", False),
        ("<|im_start|><tool_response><think>", "qwen3", False),
        ("<|assistant|><|end|>", "phi3", False),
    ],
)
def test_ours_write_what_the_published_templates_do(word, published, has_tools):
    ours, theirs = (
        ChatTemplate("tiny", source, {"bos_token": "", "eos_token": "</s>"})
        for source in (stand_in_for(word, Config("tiny", {})), templates.source_of(published))
    )
    start = system("S") * (published != "gemma3") + OPENING + HELLO
    cases = [(start, {}), (start, {"enable_thinking": True, "reasoning_effort": "high"})]
    if published in ("qwen3", "qwen3_5_think"):
        cases.append((start, {"enable_thinking": False}))
    if has_tools:
        tools = {"tools": [{"type": "function", "function": F}]}
        cases += [(start + more, tools) for more in ([], STEP, STEP + OPENING[1:] + HELLO)]
    for messages, variables in cases:
        wanted = re.sub(
            r"\[MODEL_SETTINGS].*\[/MODEL_SETTINGS]", "", theirs.render(messages, variables)
        )
        got = ours.render(messages, variables)
        if "qwen" in published and "tools" in variables:  # ours introduces them in its own words
            wanted, got = (text.partition("<|im_end|>")[2] for text in (wanted, got))
        assert got == wanted


@pytest.mark.skipif(not can_run_ollama(), reason="needs ollama, and a network namespace for it")
def test_a_store_that_ollama_wrote(store, weights, plain, tmp_path):
    """Its own converter reads the configs that these families are published with."""
    folders = [tmp_path / "tuned"]
    folders[0].mkdir()
    lines = [f"FROM {weights}", "SYSTEM Be brief.", "MESSAGE user hi", "MESSAGE assistant ho"]
    lines += [f"PARAMETER {name} {value}" for name, value in PARAMETERS.items() if name != "stop"]
    (folders[0] / "Modelfile").write_text("\n".join(lines))
    for family in (
        "qwen3.5",
        "qwen3.5-moe",
        "ministral3",
        "lfm2",
        "lfm2-moe",
        "gemma4",
        "gemma4-moe",
    ):
        folders.append(folder := write_folder(tmp_path / family, FAMILIES[family]))
        (folder / "Modelfile").write_text("FROM .")
        if family.startswith(("qwen", "gemma")):
            as_with_images(folder, FAMILIES[family])
    create_with_ollama(store, folders)

    check_the_modelfile_applies(LLM("ollama:tuned"), plain)
    for folder in folders[1:]:
        wanted = logits_of(folder)  # it converts to f16
        assert (logits_of(f"ollama:{folder.name}") - wanted).std() < 0.01 * wanted.std(), folder
        assert open_checkpoint(f"ollama:{folder.name}").tokenizer.encode("Hello")


def as_with_images(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    classes = [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")]
    edit_json(folder / "config.json", architectures=classes, text_config=config | changes)
    tensors = load_file(folder / "model.safetensors").items()
    tensors = {
        name.replace("model.", "model.language_model.", 1): values for name, values in tensors
    }
    save_file(tensors, folder / "model.safetensors")
