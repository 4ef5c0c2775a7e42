"""Random models, drafters, options, batches, cancellations and caches, against plain decoding.

DRAFTLINE_CASES sets about how many cases run in all. Each is seeded by its number.
"""

import logging
import os
import random
from collections import Counter

import pytest
import torch
import transformers
from support import block_heads, heads, shipped_heads
from support.drafters import Oracle
from support.families import CASES, MIXTURES_AND_HYBRIDS
from support.gguf_files import WHOLE_SPANS, convert, write_quantised
from support.simulation import with_free_drafts
from support.tiny import EOS, FORMATS, TEMPLATE, VOCAB, write_family, write_model, write_tokenizer

from draftline import LLM, Pick
from draftline.backends.cache.prefix_cache import PrefixCache, Requester
from draftline.backends.native import prefix_store
from draftline.checkpoint.tensors import BLOCK_TYPES
from draftline.engine.handles import RequestHandle
from draftline.engine.idle_prefill import Guess
from draftline.engine.results import collect
from draftline.text.conversation import Conversation

CASES_FOR_A_MODEL = 20
MODELS = int(os.environ.get("DRAFTLINE_CASES", 600)) // CASES_FOR_A_MODEL // 4
TOOL = {"name": "lamp", "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}}}
FAMILIES = [*MIXTURES_AND_HYBRIDS, "ministral3"]


class RandomDrafter:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def start(self, context):
        return self

    def propose(self, paths):
        draw = self.random
        return [[Pick(draw.randrange(-2, 300), draw.random()) for _ in range(3)] for _ in paths]

    def commit(self, tokens):
        pass


def some_models(draw, folder):
    kv_heads, fits_heads = draw.choice([1, 2, 3]), draw.random() < 0.5
    shape = {
        "seed": draw.randrange(1000),
        "hidden_size": heads.H if fits_heads else draw.randrange(8, 90),
        "intermediate_size": draw.randrange(1, 80),
        "num_hidden_layers": 8 if fits_heads else draw.randint(2, 3),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw.randint(1, 3),
        "head_dim": 2 * draw.randint(1, 20),
        "max_position_embeddings": draw.choice([100, 1024]),
    }
    if draw.random() < 0.3:
        shape |= {"model_type": "mistral", "sliding_window": draw.randint(1, 70)}
    own = {"max_position_embeddings": draw.choice([32, 1024]), "blur": draw.choice([0, 0.05, 0.3])}
    write_tokenizer(foreign := write_model(folder / "foreign"), reverse=True)
    drafts = [write_model(folder / "draft", **shape | own)] * 3
    drafts += [
        foreign,
        foreign,
        "learned",
        "learned",
        "lookup",
        "lookup",
        "exit:1",
        "self:int4",
        "skip",
        RandomDrafter(0),
        Oracle([1] * 9),
    ]
    for name in ("eagle1", "eagle3", "medusa", "exit_adapter") * fits_heads:
        getattr(heads, name)(folder / name)
        drafts.append(folder / name)
    if fits_heads:
        shipped_heads.dflash(folder / "dflash", window=draw.choice([None, 12]), layers=(1, 4))
        drafts.append(folder / "dflash")
    return write_model(folder / "target", **shape), drafts


def some_options(draw):
    choices = {
        "temperature": [0.3, 1, 1.7],
        "top_k": [1, 5, 40],
        "top_p": [0.5, 0.9],
        "min_p": [0.05],
        "logprobs": [0, 3],
        "repetition_penalty": [0.7, 1.3],
        "presence_penalty": [-1.5, 1],
        "frequency_penalty": [-0.5, 0.7],
        "logit_bias": [{EOS: 4}, dict.fromkeys(range(64, 68), 100)],
        "stop": ["a", ["ab", "\ufffd\ufffd\ufffd"]],
        "cache_salt": ["other"],
    }
    options = {
        name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.25
    }
    if draw.random() < 0.05:
        options["response_format"] = {"type": "json_object"}
    return options | {"max_tokens": draw.randint(0, 24), "seed": draw.randrange(2**32)}


def check_case(draw, llm, plain, texts, longest=85, chats=()):
    """Returns how many drafted tokens were accepted. It adds to `texts`, and to any `chats`."""
    work = []
    for _ in range(draw.choice([1, 1, 2, 3, 5])):
        prompt = draw.choice(texts)[: draw.randint(0, longest)]
        prompt += [draw.randrange(VOCAB) for _ in range(draw.randint(1, 10))]
        options = some_options(draw)
        if not plain._runtime.engine.target.info.batch_invariant:
            options.pop("logprobs", None)
        if chats and draw.random() < 0.7:
            earlier = draw.choice(chats)
            prompt = [*earlier, {"role": "user", "content": "more " * draw.randint(1, 20)}]
        elif draw.random() < 0.1 and llm._runtime.inputs.context_length > 900:
            prompt = [{"role": "user", "content": draw.choice(["hi", "lamp on"])}]
            options["tools"] = [{"type": "function", "function": TOOL}]
            options["tool_choice"] = draw.choice(["auto", "required"])
        plain.clear_cache()
        expected = collect(plain.stream(prompt, **options))
        if isinstance(prompt[0], int):
            texts.append(prompt + expected.token_ids)
        elif chats and "tools" not in options and expected.stats.prompt_tokens < 500:
            chats.append([*prompt, expected.message])
            salt, opening = options.get("cache_salt", ""), {"role": "user", "content": "more"}
            guess = Guess(Conversation(messages=chats[-1]), [opening], salt, Requester())
            llm._runtime.idle_prefill.guesses.append(guess)
        if draw.random() < 0.2:
            options["prediction"] = [token for token in expected.token_ids if draw.random() < 0.9]
        options["speculate"], chunks = draw.random() < 0.9, []
        handle = RequestHandle(
            llm._runtime.request(prompt, *llm._runtime.split_options(options)), chunks.append
        )
        work.append((handle, chunks, expected))

    scheduler, waiting, cancelled = llm._runtime.scheduler, [entry[0] for entry in work], set()
    while waiting or not scheduler.idle:
        if waiting and draw.random() < 0.7:
            scheduler.submit(waiting.pop())
        match draw.randrange(30):
            case 0 if (handle := draw.choice(work)[0]) not in waiting and not handle.done:
                cancelled.add(handle)
                scheduler.cancel(handle)
            case 1:
                llm.clear_cache()
            case 2:
                scheduler._preempt_one([])
        scheduler._run_alone(scheduler._step, unless=lambda: False)
        if scheduler.idle:
            llm._runtime.idle_prefill.run(until=lambda: draw.random() < 0.1)

    for handle, chunks, expected in work:
        if handle in cancelled:
            tokens = [token for chunk in chunks for token in chunk.token_ids]
            assert tokens == expected.token_ids[: len(tokens)]
        else:
            result = collect(chunks)
            assert (result, result.message["content"]) == (expected, expected.content)
            assert result.tool_calls == expected.tool_calls
    return sum(handle.request.stats.accepted_tokens for handle, _, _ in work)


@pytest.mark.parametrize("number", range(MODELS))
def test_the_output_is_always_plain(number, tmp_path, caplog):
    draw = random.Random(number)
    torch.manual_seed(number)
    check_model(draw, number, *some_models(draw, tmp_path))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("number", range(max(MODELS, len(FAMILIES))))
def test_the_output_of_each_family_is_always_plain(number, tmp_path, caplog):
    draw, changes = random.Random(number), CASES[FAMILIES[number % len(FAMILIES)]]
    blur = draw.choice([0, 0.02, 0.2])
    drafts = [write_family(tmp_path / "draft", changes, seed=number, blur=blur)] * 4
    write_tokenizer(
        foreign := write_family(tmp_path / "other", CASES[draw.choice(FAMILIES)]), reverse=True
    )
    drafts += [foreign, "learned", "lookup", "exit:1", "self:int4", "skip", RandomDrafter(0)]
    check_model(draw, number, write_family(tmp_path / "target", changes, seed=number), drafts)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


HEADS = [
    ("qwen3.5", "mtp"),
    ("qwen3.5-moe", "mtp"),
    ("gemma4-small", "assistant"),
    ("gemma4-moe", "assistant"),
    ("qwen3", "dflash"),
    ("qwen3.5", "dflash"),
    ("lfm3", "dspark"),
    ("qwen3", "dspark"),
    ("qwen3.5", "dflash2"),
    ("gemma4-small", "exit"),
    ("qwen3-moe", "exit"),
    ("lfm2", "exit"),
]


def target_and_head(draw, number, family, kind, folder):
    target, head = write_family(folder / "target", CASES[family], seed=number), folder / "head"
    torch.manual_seed(number)
    match kind:
        case "mtp":
            shipped_heads.qwen_mtp(target, CASES[family])
        case "assistant":
            clusters = {"num_centroids": 6, "centroid_intermediate_top_k": 2}
            shipped_heads.assistant(
                head, CASES[family], use_ordered_embeddings=number % 2 == 0, **clusters
            )
        case "dflash":
            shipped_heads.dflash(head, draw.choice(["authors", "speculators"]))
        case "dspark":
            kinds = {"markov_head_type": draw.choice(["vanilla", "gated", "rnn"])}
            block_heads.write(head, kind, sample_from_anchor=draw.random() < 0.5, **kinds)
        case "dflash2":
            block_heads.write(head, kind, conv_kernel_size=draw.randint(1, 3))
        case "exit":
            heads.exit_adapter(head, layer=1)
    return target, head if head.exists() else kind


@pytest.mark.parametrize("number", range(max(MODELS, len(HEADS))))
def test_the_output_with_each_head_is_always_plain(number, tmp_path, caplog):
    draw, (family, kind) = random.Random(number), HEADS[number % len(HEADS)]
    target, head = target_and_head(draw, number, family, kind, tmp_path)
    # A random head is seldom right, so a good draft beside it makes steps of every length.
    others = [write_family(tmp_path / "draft", CASES[family], seed=number, blur=0.02)] * 2
    check_model(draw, number, target, [*others, "lookup", "exit:1"], always=[head])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def check_model(draw, number, target, drafts, always=()):
    weights = draw.choice(FORMATS)
    plain, texts = LLM(target, draft=None, weights=weights, threads=1), [[5, 6, 7] * 30]
    tight = plain._runtime.engine.target.info.kv_bytes_for(800) + 400_000
    accepted = 0
    for case in range(CASES_FOR_A_MODEL):
        if case % 4 == 0:
            policies = [
                {},
                {"draft_tokens": draw.randint(1, 8)},
                {"tree_nodes": draw.randint(1, 20)},
            ]
            llm = LLM(
                target,
                # The first of `drafts` is a good one, so that some tokens are sure to be accepted.
                draft=[
                    *always,
                    *drafts[: case == 0],
                    *draw.sample(drafts, draw.randint(1, 3) - len(always)),
                ],
                weights=weights,
                draft_weights=draw.choice(["stored", "int8", "w8a8", "int4"]),
                threads=draw.choice([1, 1, 1, 3]),
                kv_memory=draw.choice([None, tight]),
                **draw.choice(policies),
            )
            llm = with_free_drafts(llm) if case % 8 == 0 else llm
        accepted += check_case(random.Random(f"{number} {case}"), llm, plain, texts)
    assert accepted


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_the_output_of_a_gguf_file_is_always_plain(type_name, tmp_path, caplog):
    draw, target = random.Random(type_name), write_quantised(tmp_path / "target", type_name)
    other = convert(
        write_model(tmp_path / "other", **WHOLE_SPANS), None, draw.choice([*BLOCK_TYPES])
    )
    plain, texts, accepted = LLM(target, draft=None, threads=1), [[5, 6, 7] * 30], 0
    for policy in ({}, {"draft_tokens": draw.randint(1, 8)}, {"tree_nodes": draw.randint(1, 20)}):
        drafts = [target, draw.choice([other, "lookup", "exit:1", RandomDrafter(0)])]
        llm = LLM(target, draft=drafts, threads=draw.choice([1, 1, 3]), **policy)
        with_free_drafts(llm)
        for _ in range(max(MODELS // 5, 1)):
            accepted += check_case(draw, llm, plain, texts)
    assert accepted
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


SESSIONS = [
    ("qwen3.5", "mtp"),
    ("gemma4-small", "assistant"),
    ("gpt-oss", "exit"),
    ("qwen3", "dflash"),
    ("lfm2", "lookup"),
    ("mistral-window", "exit:1"),
]
RESPELLING = TEMPLATE.replace("assistant:{%", "assistant:thinking{%")


@pytest.mark.parametrize("number", range(max(MODELS // 2, len(SESSIONS))))
def test_long_sessions_are_plain_from_snapshots_guesses_and_the_disk(
    number, tmp_path, monkeypatch, caplog
):
    draw, (family, kind) = random.Random(number), SESSIONS[number % len(SESSIONS)]
    target, head = target_and_head(draw, number, family, kind, tmp_path)
    (target / "chat_template.jinja").write_text(RESPELLING)
    plain, text = LLM(target, draft=None, threads=1), [draw.randrange(VOCAB) for _ in range(400)]
    chats, seen, accepted = [[{"role": "system", "content": "Be brief. " * 30}]], Counter(), 0
    read, find = prefix_store._read, PrefixCache.find

    def watched_find(prefixes, owner, requester, *more):
        guesses = [entry for entry in prefixes.entries if entry.is_guess]
        found = find(prefixes, owner, requester, *more)
        seen["guess"] += found[0] in guesses and not requester.is_guess
        return found

    monkeypatch.setattr(PrefixCache, "find", watched_find)
    monkeypatch.setattr(prefix_store, "_read", lambda *given: seen.update(["disk"]) or read(*given))
    tight = 2 * plain._runtime.engine.target.info.kv_bytes_for(800) + 900_000
    for run in range(4):
        folder = tmp_path / "prefixes" if run % 2 else None
        arguments = {"prefix_cache": folder, "kv_memory": tight if run < 2 else None}
        llm = LLM(target, draft=[target, head], tree_nodes=5, threads=1, **arguments)
        accepted += llm.generate(text, max_tokens=4).stats.accepted_tokens
        for _ in range(4):
            accepted += check_case(draw, llm, plain, [text], longest=600, chats=chats)
        seen["preemption"] += llm._runtime.scheduler.load.preemptions
        if folder:
            llm._runtime.engine.caches.prefixes.store._writer.shutdown()
    assert accepted and all(seen[event] for event in ("disk", "guess", "preemption"))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("number", range(max(MODELS // 4, 3)))
def test_the_output_on_pytorch_is_plain_where_nothing_is_rounded(number, tmp_path):
    draw, changes = random.Random(number), CASES[("llama", "mistral", "qwen3")[number % 3]]
    folder = write_family(tmp_path / "target", changes, seed=number)
    draft = write_family(tmp_path / "draft", changes, seed=number, blur=0.02)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    plain, texts, accepted = LLM(module, draft=None), [[5, 6, 7] * 30], 0
    for policy in ({}, {"draft_tokens": draw.randint(1, 8)}, {"tree_nodes": draw.randint(1, 20)}):
        others = draw.sample(["lookup", "learned", "exit:1", RandomDrafter(0)], 2)
        llm = with_free_drafts(LLM(module, draft=[draft, *others], **policy))
        accepted += sum(check_case(draw, llm, plain, texts) for _ in range(7))
    assert accepted
