"""Requests that share passes, memory and prefixes give what each gives alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.drafters import Oracle

from draftline import LLM, ModelError, UsageError
from draftline.backends.native.model import NativeModel
from draftline.engine.handles import RequestHandle
from draftline.engine.streams import as_completed
from draftline.sampling.params import SamplingParams

SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 9}
KINDS = [
    {},
    {"temperature": 1, "seed": 7, "top_p": 0.9},
    {"speculate": False, "frequency_penalty": 1},
    {"prediction": "abcabc", "temperature": 0.5, "seed": 1},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
ASKS = [
    (
        [*[9] * (index % 3 * 40), *[index] * (1 + 7 * index)],
        KINDS[index % 5] | {"max_tokens": 150 - 5 * index},
    )
    for index in range(16)
]


def together(llm, asks):
    requests = [
        (index, llm._runtime.request(prompt, SamplingParams(**options)))
        for index, (prompt, options) in enumerate(asks)
    ]
    return [result for _, result in sorted(as_completed(llm._runtime.scheduler, requests, 99))]


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a native model, the model and each sequence's tokens."""
    forward, seen = NativeModel.forward, []

    def watched(self, batch, *more):
        seen.append((self, [len(seq.tokens) for seq in batch]))
        return forward(self, batch, *more)

    monkeypatch.setattr(NativeModel, "forward", watched)
    return seen


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kv_memory", [None, "800kB"])
@pytest.mark.parametrize("policy", [{}, {"tree_nodes": 3}], ids=str)
def test_sixteen_mixed_requests(target, draft, backend, kv_memory, policy, monkeypatch, caplog):
    arguments = {"backend": backend, "device": "cpu", "kv_memory": kv_memory}
    llm, used = LLM(target, draft=[draft, "lookup"], **arguments, **policy), []
    step = llm._runtime.engine.step
    monkeypatch.setattr(
        llm._runtime.engine,
        "step",
        lambda batch: (step(batch), used.append(llm._runtime.budget.used))[0],
    )
    results, load = together(llm, ASKS), llm._runtime.scheduler.load
    assert (load.preemptions > 0) == bool(kv_memory)
    assert max(used) <= load.kv_budget_bytes
    assert len(used) < sum(len(result.token_ids) for result in results) / (1.5 if kv_memory else 6)
    llm.clear_cache()
    assert llm._runtime.scheduler.load.kv_bytes == 0
    assert results == [
        llm.generate(prompt, **options | {"speculate": False}) for prompt, options in ASKS
    ]
    assert "failed" not in caplog.text


def test_generate_batch(target, draft, plain, passes):
    llm, prompts = (
        LLM(target, draft=draft),
        ["abc", [1, 2], [{"role": "user", "content": "hi"}], "abc"],
    )
    results = llm.generate_batch(prompts, max_tokens=20, logprobs=1)
    assert max(len(counts) for _, counts in passes) == 4
    assert results[2] == plain.chat(prompts[2], max_tokens=20, logprobs=1)
    assert results[0] == results[3] == plain.generate("abc", max_tokens=20, logprobs=1)
    assert llm.generate_batch([]) == []
    for bad, cause in [("abc", "list of prompts"), (["abc", ""], "prompt 1: the prompt is empty")]:
        with pytest.raises(UsageError, match=cause):
            llm.generate_batch(bad)


def test_threads_share_passes(target, plain, passes):
    llm, started = LLM(target, draft=None), threading.Barrier(4)

    def tokens(prompt):
        stream = llm.stream(prompt, max_tokens=200)
        first = next(stream)
        started.wait()
        return [token for chunk in (first, *stream) for token in chunk.token_ids]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(tokens, "abcd"))
    assert len(passes) < 600
    assert answers == [plain.generate(prompt, max_tokens=200).token_ids for prompt in "abcd"]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(target, passes):
    llm, order = LLM(target, draft=None), []
    for name, prompt in [("running", "a"), ("long", "b" * 900), ("short", "c" * 20)]:
        llm._runtime.scheduler.submit(
            RequestHandle(
                llm._runtime.request(prompt, SamplingParams(max_tokens=60)),
                lambda _, label=name: order.append(label),
            )
        )
        llm._runtime.scheduler.run_until(lambda: order)
    llm._runtime.scheduler.run_until(lambda: "long" in order)
    assert max(sum(counts) for _, counts in passes) <= 32 + 2
    assert order.index("short") < 5
    assert order.count("running") == len(passes)


def test_a_prompt_that_several_share_is_prefilled_once(target, passes):
    results = LLM(target, draft=None).generate_batch(
        [f"{'x' * 512}{letter}" for letter in "abcd"], max_tokens=1
    )
    assert sum(sum(counts) for _, counts in passes) < 560
    assert min(result.stats.cached_tokens for result in results[1:]) == 512


def test_side_requests_leave_a_conversation_cached_in_both_models(target, draft, passes):
    llm, system = LLM(target, draft=draft, draft_tokens=2), "s" * 30
    llm.generate(system + "x" * 200, max_tokens=9)
    for index in range(8):
        llm.generate(f"{system}title {index}", max_tokens=9)
    passes.clear()
    assert llm.generate(system + "x" * 200 + "y", max_tokens=9).stats.cached_tokens == 230
    assert max(sum(counts) for _, counts in passes) <= 3
    passes.clear()
    assert llm.generate(system + "x" * 200, max_tokens=9, cache_salt="b").stats.cached_tokens == 0
    assert (
        sum(sum(counts) for model, counts in passes if model is not llm._runtime.engine.target)
        > 230
    )


def test_lookup_knows_nothing_of_other_requests(target):
    llm = LLM(target, draft="lookup", draft_tokens=3)
    first, again = (llm.generate("abc", max_tokens=40, frequency_penalty=2) for _ in range(2))
    assert first.stats.accepted_tokens == again.stats.accepted_tokens < 5


def test_a_stream_that_nobody_reads_gives_way(target, plain):
    llm = LLM(target, draft=None, kv_memory="160kB")
    idle = llm.stream("a" * 400, max_tokens=30)
    first = next(idle)
    assert llm.generate("b" * 400, max_tokens=30) == plain.generate("b" * 400, max_tokens=30)
    assert llm._runtime.scheduler.load.preemptions == 1
    assert [t for chunk in (first, *idle) for t in chunk.token_ids] == plain.generate(
        "a" * 400, max_tokens=30
    ).token_ids


def test_a_request_that_breaks_a_pass_fails_alone(target, draft, plain, monkeypatch):
    llm, forward = LLM(target, draft=draft, draft_tokens=2), NativeModel.forward

    def failing(self, batch, *more):
        outputs = forward(self, batch, *more)
        if self is llm._runtime.engine.target and any(seq.cache.length > 110 for seq in batch):
            raise ModelError("no memory")
        return outputs

    monkeypatch.setattr(NativeModel, "forward", failing)
    good, bad = together(llm, [("a", {"max_tokens": 90}), ("b" * 100, {})])
    assert good == plain.generate("a", max_tokens=90)
    assert isinstance(bad, ModelError)


def test_an_interrupt_in_one_thread_spares_the_others(target, plain):
    class Interrupts(Oracle):
        def start(self, context):
            if context.prompt == (9,):
                raise KeyboardInterrupt
            return super().start(context)

    llm, chunks = LLM(target, draft=Interrupts(), draft_tokens=2), []
    llm._runtime.scheduler.submit(
        RequestHandle(llm._runtime.request("a", SamplingParams(max_tokens=20)), chunks.append)
    )
    with pytest.raises(KeyboardInterrupt):
        llm.generate([9])
    llm._runtime.scheduler.run_until(lambda: llm._runtime.scheduler.idle)
    assert [t for chunk in chunks for t in chunk.token_ids] == plain.generate(
        "a", max_tokens=20
    ).token_ids


def test_limits_on_the_context(target, caplog):
    assert len(LLM(target, max_context=20).generate("abc").token_ids) == 17
    llm = LLM(target, kv_memory=100_000)
    context = llm.describe()["context_length"]
    assert f"limits the context to {context}" in caplog.text
    assert len(llm.generate("abc", max_tokens=999).token_ids) == context - 3
    assert llm._runtime.scheduler.load.kv_bytes <= 100_000
    for arguments in (
        {"max_context": 2000},
        {"max_context": 900, "kv_memory": "0.1MB"},
        {"kv_memory": 9},
        {"kv_memory": "lots"},
    ):
        with pytest.raises(UsageError, match=list(arguments)[-1]):
            LLM(target, **arguments)
