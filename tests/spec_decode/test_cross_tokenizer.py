"""Drafts from a model with another tokenizer."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support.probe import Probe
from support.simulation import Clock, TableModel
from support.tiny import write_json, write_model, write_tokenizer
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models, pre_tokenizers, trainers

from draftline import LLM
from draftline.backends.model import Output
from draftline.checkpoint.registry import open_checkpoint
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.spec_decode.speculation import ask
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
        return [Output(logits, np.empty((0, 0, 0)))]

    model.forward = forward
    return model


def start(model, own, target, prompt):
    checkpoint = SimpleNamespace(tokenizer=own, chat_template=None)
    drafter = CrossTokenizerDrafter("", None, model, checkpoint, target)
    return Probe(drafter, prompt, vocab_size=1 << 16)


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
    session, right = start(model, own, target, tokens[:2]), []
    for first in range(2, len(tokens) - 3, 3):
        for depth in range(3):
            right.append(session.best(tokens[first : first + depth]) == tokens[first + depth])
        session.observe(tokens[first : first + 3])
    assert sum(right) / len(right) > 0.9


def renumbered(folder, **config):
    """The target, with its tokens in the opposite order."""
    write_tokenizer(write_model(folder, **config), reverse=True)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][:256] = tensors[name][255::-1].copy()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "seed": 3},
        {"frequency_penalty": 2},
        {"logit_bias": dict.fromkeys(range(30, 60), 20)},
        {"response_format": {"type": "json_object"}, "temperature": 1, "seed": 1},
    ],
)
def test_it_gets_the_requests_processors_and_noise(target, plain, tmp_path, options):
    llm = LLM(target, draft=renumbered(tmp_path), draft_weights="stored", draft_tokens=3)
    result = llm.generate("abc", max_tokens=80, **options)
    assert result == plain.generate("abc", max_tokens=80, **options)
    assert result.stats.acceptance > 0.85


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "lamp"}}]])
def test_a_plain_conversation_is_put_in_the_drafts_own_template(target, tmp_path, tools):
    (renumbered(tmp_path) / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    llm = LLM(target, draft=tmp_path, draft_tokens=1)
    messages = [{"role": "user", "content": "why?" * 30}]
    llm.chat(messages, max_tokens=5, chat_template_kwargs={"tools": tools})
    (drafter,) = llm._runtime.engine.drafters
    (own,) = (
        entry for entry in llm._runtime.engine.caches.prefixes.entries if entry.owner is drafter
    )
    text = drafter.map.draft.of(own.text.tokens[:7])
    assert (text == b"Q: why?") == (tools is None)


def test_a_conversation_that_the_drafts_template_refuses_is_translated(target, tmp_path, caplog):
    (renumbered(tmp_path) / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    llm = LLM(target, draft=tmp_path, draft_weights="stored", draft_tokens=2)
    assert llm.chat([{"role": "user", "content": "why?"}], max_tokens=30).stats.acceptance > 0.8
    assert "failed" not in caplog.text


def test_paths_and_requests_share_the_drafts_passes(target, tmp_path, monkeypatch):
    llm = LLM(target, draft=renumbered(tmp_path))
    (drafter,), passes = llm._runtime.engine.drafters, []
    model = drafter.model
    counting = SimpleNamespace(
        info=model.info,
        new_cache=model.new_cache,
        forward=lambda batch: passes.append(len(batch)) or model.forward(batch),
    )
    monkeypatch.setattr(drafter, "model", counting)
    probes, queries = [Probe(drafter, (70, 71, last)) for last in (72, 73)], []
    for probe in probes:
        tree = probe.speculation.tree
        queries.append((probe.speculation, [0, tree.add(0, 74), tree.add(tree.add(0, 75), 76)]))
    best = ask(0, queries)
    assert passes == [2] and len(best) == 6 and min(best) > 0


@pytest.mark.parametrize("context", [16, 1024])
def test_the_target_with_its_tokens_renumbered_drafts_any_bytes(target, plain, tmp_path, context):
    draft = renumbered(tmp_path, max_position_embeddings=context)
    llm = LLM(target, draft=draft, draft_weights="stored", draft_tokens=3)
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
    assert "failed" not in caplog.text
