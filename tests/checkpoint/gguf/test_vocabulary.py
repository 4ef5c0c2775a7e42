"""Tokenizers from GGUF metadata, against tokenizer.json, SentencePiece and llama.cpp."""

import io
import json
import random
from contextlib import closing
from pathlib import Path

import gguf
import gguf_export
import pytest
import sentencepiece
from llama_api import Llama, library
from support.gguf_files import convert, setting, write_gguf
from support.tiny import BOS, EOS
from tokenizers import Tokenizer, models, normalizers, trainers

from draftline import LLM
from draftline.checkpoint.gguf.vocabulary import _NAMES_OF
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.siblings import share_vocabulary
from draftline.text.conversation import Conversation

PROSE = (Path(__file__).parents[3] / "README.md").read_text()
PIECES = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "I",
    "the",
    "HTTPServer",
    "naïve",
    "/",
]
PIECES += [
    "7",
    "2024",
    "3.14159",
    "½",
    "٣",
    "?!",
    "...",
    "🦙",
    "日本語",
    "Привет",
    "ǅ",
    "\xa0",
    "_x",
]


def texts(*more):
    draw = random.Random(0)
    return ["".join(draw.choices([*PIECES, *more], k=draw.randint(1, 9))) for _ in range(1500)]


def write_vocabulary(path, add):
    writer = gguf.GGUFWriter(path, "llama")
    add(writer)
    gguf_export.finish(writer)
    return path


@pytest.mark.parametrize(
    ("model", "pattern"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("openai-community/gpt2", "gpt-2"),
    ],
)
def test_against_tokenizer_json(model, pattern, tmp_path):
    original = open_checkpoint(model)
    path = write_vocabulary(
        tmp_path / "a.gguf", lambda writer: gguf_export.add_vocabulary(writer, original, pattern)
    )
    converted = open_checkpoint(path)
    for text in [PROSE, *texts("<|im_end|>", "<think>", "<|endoftext|>")]:
        ids = original.tokenizer.encode(text, add_special_tokens=True)
        assert converted.tokenizer.encode(text, add_special_tokens=True) == ids
        assert converted.tokenizer.decode(ids) == original.tokenizer.decode(ids)
    assert share_vocabulary(original.tokenizer, converted.tokenizer)
    assert converted.eos_token_ids >= original.eos_token_ids
    if original.chat_template.exists:
        chat = [{"role": "user", "content": "Hello"}]
        assert converted.chat_template.render(chat, {}) == original.chat_template.render(chat, {})


@pytest.mark.skipif(not library(), reason="needs llama.cpp")
@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(name, marks=[pytest.mark.simulation] * (place > 0))
        for names in _NAMES_OF.values()
        for place, name in enumerate(names.split())
        if name not in ("pixtral", "mellum2")
    ],
)
def test_each_pattern_against_llama_cpp(pattern, tmp_path):
    """llama.cpp splits Pixtral's text as Llama 3's, although its tokenizer is Tekken. The build
    that is tested with is older than mellum2."""
    original = open_checkpoint("HuggingFaceTB/SmolLM3-3B")

    def add(writer):
        gguf_export.add_vocabulary(writer, original, pattern)
        setting({"tokenizer.ggml.add_bos_token": None, "tokenizer.ggml.bos_token_id": None})(writer)
        writer.add_bos_token_id(5)

    path = write_vocabulary(tmp_path / "a.gguf", add)
    tokenizer = open_checkpoint(path).tokenizer
    with closing(Llama(path, vocabulary_only=True)) as peer:
        for text in texts("<|im_end|>"):
            assert tokenizer.encode(text, add_special_tokens=True) == peer.encode(text), text


@pytest.mark.parametrize("space_prefix", [True, False])
def test_against_sentencepiece(space_prefix, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([original.id_to_piece(index) for index in range(700)])
        writer.add_token_scores([original.get_score(index) for index in range(700)])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 441)
        writer.add_add_space_prefix(space_prefix)

    converted = open_checkpoint(write_vocabulary(tmp_path / "a.gguf", add))
    for text in [PROSE, *texts()]:
        ids = converted.tokenizer.encode(text, add_special_tokens=True)
        assert ids == original.encode(text, add_bos=True)
        assert converted.tokenizer.decode(ids) == text
    assert converted.eos_token_ids == {2}


def test_an_answer_ends_at_the_end_of_a_turn(folder):
    def ends(**keys):
        edit = setting({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
        return open_checkpoint(convert(folder, edit=edit)).eos_token_ids

    assert ends() == {EOS}
    assert ends(eos_token_id=3, eot_token_id=4, eos_token_ids=[5]) == {3, 4, 5, EOS}


@pytest.mark.parametrize("start", ["", "<s>", "{{ bos_token }}"])
def test_a_chat_starts_with_one_bos(start, folder):
    keys = {"tokenizer.ggml.add_bos_token": True}
    keys["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    inputs = LLM(convert(folder, edit=setting(keys)))._runtime.inputs
    assert inputs.chat(Conversation(messages=[{"role": "user", "content": "!"}]), SamplingParams())[
        0
    ].prompt == (BOS, 0)
    assert inputs.encode("!") == inputs.encode("<s>!") == [BOS, 0]


def test_gemma4_as_ollama_writes_it(tmp_path):
    """Its tokenizer is BPE over SentencePiece's symbols. Ollama calls it SentencePiece."""
    original = Tokenizer(models.BPE(byte_fallback=True))
    original.normalizer = normalizers.Replace(" ", "\u2581")
    special = ["<pad>", "<eos>", "<bos>", "<|turn>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=special, max_token_length=8)
    original.train_from_iterator(PROSE.splitlines(), trainer)
    saved = json.loads(original.to_str())["model"]
    tokens = sorted(saved["vocab"], key=saved["vocab"].get)
    own = {"model": "llama", "pre": "gemma4", "tokens": tokens, "add_bos_token": False}
    own |= {"scores": [*map(float, range(900))], "token_type": [3] * 4 + [6] * 256 + [1] * 640}
    own |= {"merges": [*map(" ".join, saved["merges"])], "bos_token_id": 2, "eos_token_id": 1}
    keys = {"general.architecture": "gemma4"} | {f"tokenizer.ggml.{key}": own[key] for key in own}
    tokenizer = open_checkpoint(write_gguf(tmp_path / "a.gguf", keys, {})).tokenizer
    for text in [PROSE, *texts("<|turn>", " draft")]:
        assert tokenizer.encode(text, add_special_tokens=True) == [2, *original.encode(text).ids]


def test_early_llama3_has_no_pre(tmp_path):
    original = open_checkpoint("HuggingFaceTB/SmolLM3-3B")  # whose vocabulary is Llama 3's

    def add(writer):
        gguf_export.add_vocabulary(writer, original, "llama-bpe")
        setting({"tokenizer.ggml.pre": None})(writer)

    converted = open_checkpoint(write_vocabulary(tmp_path / "a.gguf", add))
    assert converted.tokenizer.encode(PROSE) == original.tokenizer.encode(PROSE)
    assert 128009 in converted.eos_token_ids
