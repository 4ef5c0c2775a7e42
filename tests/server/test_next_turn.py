"""What a session's requests prefill, with and without a pause for idle prefill between them."""

import threading
from itertools import product

import pytest
from support.agent import MODELS, TOOLS, Agent

from draftline import LLM, UsageError
from draftline.backends.cache import prefix_cache
from draftline.backends.cache.prefix_cache import Requester
from draftline.engine.handles import RequestHandle
from draftline.engine.idle_prefill import Guess
from draftline.sampling.params import SamplingParams
from draftline.server import service
from draftline.text.conversation import Conversation


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(service, "_QUIET_SECONDS", 0.001)


@pytest.mark.parametrize(
    ("family", "sends_reasoning"),
    [*product(MODELS, ["always", "never"]), ("gpt-oss", "within a task")],
)
def test_after_a_pause_only_the_new_message_is_prefilled(family, sends_reasoning, tmp_path):
    with Agent(tmp_path, family, MODELS[family], sends_reasoning) as agent:
        _, *later = agent.session(tasks=5, steps=4)
        assert max(prompt - cached - new for new, prompt, cached in later) <= 64


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "gpt-oss"])
def test_with_no_pause_about_as_much_is_reused_as_by_a_llama(family, tmp_path):
    reused = []
    for name in family, "llama":
        with Agent(tmp_path / name, name, MODELS[family]) as agent:
            agent.runtime.idle_prefill.expect = lambda *_: None
            reused.append([cached for _, _, cached in agent.session(tasks=3, steps=4)])
    assert min(own - llamas for own, llamas in zip(*reused, strict=True)) > -32


def test_a_long_task_keeps_the_snapshot_at_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_MAX_ENTRIES", 6)
    with Agent(tmp_path, "qwen3.5", MODELS["qwen3.5"]) as agent:
        agent.runtime.idle_prefill.expect = lambda *_: None
        (_, first_prompt, _), *_ = agent.session(tasks=1, steps=7)
        usage = agent.ask(user("Next."), "Well.")
    assert first_prompt - 4 <= usage["prompt_tokens_details"]["cached_tokens"] < first_prompt


@pytest.mark.parametrize("family", MODELS)
def test_a_request_for_no_tokens_warms_a_system_message(family, tmp_path):
    with Agent(tmp_path, family, MODELS[family]) as agent:
        body = {"messages": agent.messages, "tools": TOOLS, "max_tokens": 0}
        reply = agent.client.post("/v1/chat/completions", json=body).json()
        (choice,), warmed = reply["choices"], reply["usage"]["prompt_tokens"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
        assert reply["usage"]["completion_tokens"] == 0 and agent.model.prefilled == warmed > 200
        assert agent.ask(user("Go."), "Well.")["prompt_tokens_details"]["cached_tokens"] == warmed


def test_warming_is_held_to_the_limits_on_a_prompt(target):
    with pytest.raises(UsageError, match="characters"):
        LLM(target, draft=None).chat([{"role": "system", "content": "a" * 3_000_000}], max_tokens=0)


def guess_of(text):
    return Guess(Conversation(messages=[]), [user(text)], "", Requester())


def test_idle_prefill_gives_way_after_one_pass_and_then_goes_on(target):
    runtime, passes, chunks = LLM(target, draft=None)._runtime, [], []
    step, request = runtime.engine.step, runtime.request("a", SamplingParams(max_tokens=1))

    def watched(batch):
        passes.append(batch[0][1] if batch[0][0].request is not request else "request")
        if len(passes) == 2:
            runtime.scheduler.submit(RequestHandle(request, chunks.append))
        return step(batch)

    runtime.engine.step, runtime.idle_prefill.guesses = watched, [guess_of("x" * 500)]
    runtime.idle_prefill.run(until=lambda: False)
    runtime.scheduler.run_until(lambda: chunks)
    runtime.idle_prefill.run(until=lambda: False)
    assert passes.pop(2) == "request" and passes[0] == 8 and sum(passes) == 504
    assert not runtime.idle_prefill.guesses


def test_a_guess_evicts_no_request_s_prefix_and_is_itself_evicted_first(target):
    llm = LLM(target, draft=None, kv_memory=12 * 64 * 224)  # in pages of the tiny model
    idle, prefixes = llm._runtime.idle_prefill, llm._runtime.engine.caches.prefixes
    llm.generate("a" * 250, max_tokens=1)
    for text, kinds in ("b" * 600, [False]), ("c" * 250, [False, True]):
        idle.guesses = [guess_of(text)]
        idle.run(until=lambda: False)
        assert [entry.is_guess for entry in prefixes.entries] == kinds
    next(stream := llm.stream("d" * 300))
    assert [entry.is_guess for entry in prefixes.entries] == [False]
    stream.close()


def test_a_guess_is_for_its_own_salt_and_stays_off_the_disk(target, tmp_path):
    llm = LLM(target, draft=None, prefix_cache=tmp_path / "prefixes")
    llm._runtime.idle_prefill.guesses = [guess_of("x" * 500)]
    llm._runtime.idle_prefill.run(until=lambda: False)
    assert not llm._runtime.engine.caches.prefixes.store.finish_one_write()
    for salt, cached in ("other", 0), ("", 504):
        assert (
            llm.chat([user("x" * 500)], max_tokens=1, cache_salt=salt).stats.cached_tokens == cached
        )


def test_the_library_starts_no_background_work(target):
    llm, threads = LLM(target, draft=None), threading.enumerate()
    llm.chat([user("Hello")], max_tokens=20)
    assert {*threading.enumerate()} <= {*threads} and not llm._runtime.idle_prefill.guesses
