"""Drafts from a model with another tokenizer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support.simulation import Clock, TableModel
from support.tiny import write_json, write_model, write_tokenizer
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, pre_tokenizers, trainers

from draftline import LLM, DraftContext
from draftline.backends.model import Output
from draftline.checkpoint.registry import open_checkpoint
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.text.token_bytes import TokenBytes

TEXTS = {
    "prose": "In 1987 the photosynthesis of cyanobacteria was unexpectedly reinterpreted. " * 3,
    "code": "def area(r):\n    if r:\n        return 3.14159 * r ** 2\n\n\nprint(area(10))\n" * 2,
    "korean": "안녕하세요, 오늘 날씨가 정말 좋네요. 🌍👩‍👩‍👧 같이 산책할까요? 🙂" * 2,
}


@pytest.fixture(scope="module")
def tokenizers(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    inner = Inner(models.BPE(byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    names = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=names, show_progress=False)
    inner.train_from_iterator([TEXTS["prose"], TEXTS["korean"][:12]], trainer)
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    write_json(folder / "config.json", {})
    saved = json.loads(inner.to_str())
    write_json(folder / "tokenizer.json", saved | {"added_tokens": []})
    sources = {"smollm": smollm, "gpt2": "distilbert/distilgpt2", "sentencepiece": folder}
    return {name: open_checkpoint(source).tokenizer for name, source in sources.items()}


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece"])
def token_bytes(request, tokenizers):
    return TokenBytes(tokenizers[request.param], ())


@given(
    data=st.binary(max_size=12) | st.text(max_size=12).map(str.encode),
    after=st.sampled_from([b"", b" the", b"\n", b"\xec\x95"]),
)
def test_any_bytes_are_spelled_whole(token_bytes, data, after):
    assert token_bytes.of(token_bytes.split(data, after)) == data


def knowing(text, token_bytes, vocab_size):
    """A draft that continues `text` if what it has cached begins it, in the tokens that its
    tokenizer gives the whole text wherever it can."""
    usual, at = {}, 0
    for token in token_bytes.split(text):
        usual[at], at = token, at + len(token_bytes.of([token]))
    model = TableModel(lambda *_: [0] * vocab_size, vocab_size, Clock(), lambda seq: 0)

    def forward(batch, hidden_layers=()):
        (seq,), first = batch, batch[0].cache.pending
        logits = TableModel.forward(model, batch)[0].logits
        for row, index in zip(logits, seq.logits_indices, strict=True):
            cached = token_bytes.of([*seq.cache.tokens, *seq.cache.paths[first + index]])
            if text.startswith(cached) and (rest := text[len(cached) :]):
                row[usual.get(len(cached), token_bytes.split(rest[:30], cached[-4:])[0])] = 30
        return [Output(logits, None)]

    model.forward = forward
    return model


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    ("own", "target"),
    [
        ("gpt2", "smollm"),
        ("smollm", "gpt2"),
        ("sentencepiece", "smollm"),
        ("gpt2", "sentencepiece"),
    ],
)
def test_a_draft_that_knows_the_text_finds_the_targets_tokens(tokenizers, own, target, text):
    own, target = tokenizers[own], tokenizers[target]
    tokens = target.encode(TEXTS[text])
    model = knowing(
        TokenBytes(target, ()).of(tokens), TokenBytes(own, ()), len(own.ordinary_tokens())
    )
    context = DraftContext(prompt=tokens[:2], prediction=(), vocab_size=0, hidden_states=None)
    session, right = CrossTokenizerDrafter("", None, model, own, target).start(context), []
    for first in range(2, len(tokens) - 3, 3):
        for depth in range(3):
            (picks,) = session.propose([tuple(tokens[first : first + depth])])
            right.append(
                max(picks, key=lambda pick: pick.confidence).token == tokens[first + depth]
            )
        session.observe(tokens[first : first + 3])
    assert sum(right) / len(right) > 0.9


@pytest.mark.parametrize("context", [16, 1024])
def test_the_target_with_its_tokens_renumbered_drafts_any_bytes(target, plain, tmp_path, context):
    write_tokenizer(write_model(tmp_path, max_position_embeddings=context), reverse=True)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][:256] = tensors[name][255::-1].copy()
    save_file(tensors, tmp_path / "model.safetensors")
    llm = LLM(target, draft=tmp_path, draft_weights="stored", draft_tokens=3)
    result = llm.generate("안녕 🌍", max_tokens=150)
    assert result == plain.generate("안녕 🌍", max_tokens=150)
    assert result.stats.acceptance > (0.9 if context == 1024 else 0)


def test_distilgpt2_drafts_for_smollm(smollm, caplog):
    llm = LLM(smollm, draft="distilbert/distilgpt2", tree_nodes=3)
    for prompt, options in [
        ("안녕하세요 🌍 안녕하세요 🌍 안녕", {}),
        ("🙂 오늘", {"temperature": 1, "seed": 2}),
        ("It was late in the evening when", {}),
    ]:
        options |= {"max_tokens": 24, "logprobs": 1}
        result = llm.generate(prompt, **options)
        assert result == llm.generate(prompt, speculate=False, **options)
    assert result.stats.tokens_per_pass > 1.3
    assert "translated through text" in caplog.text
    assert "failed" not in caplog.text
