"""Prompts tokenise as `apply_chat_template` does in transformers, given tokenizer.json as it is."""

import pytest
import tokenizers
from support.tiny import BOS, edit_json, write_json
from transformers import PreTrainedTokenizerFast

from draftline import LLM, DraftlineError
from draftline.checkpoint.registry import open_checkpoint

MESSAGES = [
    {"role": "system", "content": "Be <brief> & 친절"},
    {"role": "user", "content": "Steps:\n\n1. add  23\n2. 🌍 <|im_end|>"},
    {"role": "assistant", "content": " ok "},
    {"role": "user", "content": ""},
]
TOOLS = [{"type": "function", "function": {"name": "é<b>", "description": "it's"}}]
TEMPLATES = {
    "date": "{{ bos_token }}{{ strftime_now('%Y') }}{{ messages[1].content }}",
    "json": "{{ messages | tojson }}{{ tools | tojson(indent=2, sort_keys=True) }}",
    "whitespace": "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
    "  {{ m.content | trim }}\n{% endfor %}\n",
    "generation": "a{% generation %}{{ messages[2].content }}{% endgeneration %}b",
    "variables": "{{ thinking }} {{ documents is none }} {{ add_generation_prompt }} {{ unset }}",
}


def compare(model, **variables):
    files = open_checkpoint(model)
    expected = PreTrainedTokenizerFast.from_pretrained(model).apply_chat_template(
        MESSAGES, add_generation_prompt=True, **variables
    )["input_ids"]
    tokenizer = files.tokenizer
    assert tokenizer.encode(files.chat_template.render(MESSAGES, variables)) == expected
    return expected


def test_smollm(smollm):
    compare(smollm)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("place", ["file", "config", "list"])
def test_templates(folder, name, place):
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    else:
        named = [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATES[name]}]
        template = named if place == "list" else TEMPLATES[name]
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    compare(folder, tools=TOOLS, thinking=False)


def test_tokens_that_only_the_config_adds(folder):
    added = {"258": {"content": "<|im_end|>", "special": True}}
    bos = {"__type": "AddedToken", "content": "<s>"}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, bos_token=bos)
    assert 258 in compare(folder)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_tokenizer(folder, legacy):
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True
    )
    tokenizer, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy)
    compare(folder)


def test_bos_comes_exactly_once(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    llm = LLM(folder)
    results = [llm.generate(text, max_tokens=1) for text in ("abc", "<s>abc")]
    results.append(llm.chat([{"role": "user", "content": "abc"}], max_tokens=1))
    assert [result.stats.prompt_tokens for result in results] == [4, 4, 4]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "not valid"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_templates_that_fail(folder, template, cause):
    write_json(folder / "tokenizer_config.json", {"chat_template": template})
    with pytest.raises(DraftlineError, match=cause):
        LLM(folder).chat(MESSAGES)
