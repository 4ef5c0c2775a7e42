"""Huge input, many choices and forks cost the other requests little."""

import os
import signal
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.tiny import write_model

from draftline import LLM, DraftlineError
from draftline.backends.cache import hashed_text
from draftline.backends.cache.hashed_text import PAGE_TOKENS, shared_length, whole_pages
from draftline.backends.native.model import NativeModel
from draftline.checkpoint.registry import open_checkpoint
from draftline.engine import input_processor
from draftline.engine.handles import MAX_RUNNING, RequestHandle
from draftline.engine.input_processor import PIECE_LENGTH, InputProcessor
from draftline.errors import ContextError, UsageError
from draftline.sampling import grammar
from draftline.sampling.grammar import Grammar
from draftline.sampling.params import SamplingParams
from draftline.text.tokenizer import Tokenizer


def run(scheduler, requests):
    for request in requests:
        scheduler.submit(RequestHandle(request, lambda chunk: None))
    scheduler.run_until(lambda: scheduler.idle)


def test_choices_share_their_texts_and_cache_one_prefix(target):
    runtime = LLM(target, draft="lookup", draft_tokens=2)._runtime
    params = SamplingParams(max_tokens=8, temperature=1, seed=0, prediction="p" * 50)
    requests = runtime.inputs.completions([[1] * 30, [2] * 40], params, choices=8)
    assert len({id(request.prediction) for request in requests}) == 1
    assert len({id(request.prompt) for request in requests}) == 2
    run(runtime.scheduler, requests)
    assert all(request.finish_reason for request in requests)
    assert len(runtime.engine.caches.prefixes.entries) == 2


def test_many_choices_leave_a_place_for_another_client(target):
    runtime, chunks = LLM(target, draft=None)._runtime, []
    scheduler, params = runtime.scheduler, SamplingParams(max_tokens=50)
    choices = runtime.inputs.completions([[1]], params, choices=2 * MAX_RUNNING)
    for choice in choices:
        scheduler.submit(RequestHandle(choice, lambda chunk: None, group="many"))
    scheduler.run_until(lambda: choices[0].generated == 5)
    scheduler.submit(RequestHandle(runtime.request("a", params), chunks.append, group="one"))
    scheduler.run_until(lambda: chunks)
    assert (choices[0].generated, scheduler.load.running) == (6, MAX_RUNNING + 1)


def test_choices_that_fill_the_memory_make_room_for_another_client(target):
    runtime, chunks = LLM(target, draft=None, kv_memory="0.5MB")._runtime, []
    params = SamplingParams(max_tokens=400, ignore_eos=True, temperature=1, seed=0)
    scheduler, choices = runtime.scheduler, runtime.inputs.completions([[1]], params, choices=32)
    for choice in choices:
        scheduler.submit(RequestHandle(choice, lambda chunk: None, group="many"))
    scheduler.run_until(lambda: choices[0].generated == 200)
    assert scheduler.load.waiting
    other = runtime.request("a" * 200, SamplingParams(max_tokens=9))
    scheduler.submit(RequestHandle(other, chunks.append, group="one"))
    scheduler.run_until(lambda: other.finish_reason)
    assert choices[0].generated < 225
    scheduler.run_until(lambda: scheduler.idle)
    roomy = LLM(target, draft=None)._runtime
    run(roomy.scheduler, expected := roomy.inputs.completions([[1]], params, choices=32))
    assert [choice.tokens for choice in choices] == [choice.tokens for choice in expected]


def test_prompts_that_share_a_long_prefix_are_compared_by_their_hashes(target, monkeypatch):
    llm, compared = LLM(target, draft=None), []
    llm.generate("x" * 900, max_tokens=0)

    def watched(first, second):
        compared.append(min(len(first), len(second)))
        return shared_length(first, second)

    monkeypatch.setattr(hashed_text, "shared_length", watched)
    results = llm.generate_batch([f"{'x' * 900}{at}" for at in range(128)], max_tokens=1)
    assert min(result.stats.cached_tokens for result in results) >= whole_pages(900)
    assert 0 < max(compared) <= PAGE_TOKENS


@pytest.mark.parametrize("policy", [{"draft": None}, {"draft": "lookup", "draft_tokens": 4}])
def test_slow_masks_are_spread_over_steps_and_change_no_token(target, policy, monkeypatch):
    runtime, masks = LLM(target, **policy)._runtime, Counter()
    params = SamplingParams(max_tokens=9, regex="[ab]{9}", temperature=1, seed=0)
    quick, slow = (runtime.inputs.completions([[97] * 9], params, choices=8) for _ in range(2))
    run(runtime.scheduler, quick)
    mask, step, steps = Grammar._mask, runtime.engine.step, []

    def counted(*arguments):
        masks[len(steps)] += 1
        return mask(*arguments)

    monkeypatch.setattr(grammar, "_USUAL_MASK_SECONDS", -1)  # each is a second over
    monkeypatch.setattr(Grammar, "_mask", counted)
    monkeypatch.setattr(runtime.engine, "step", lambda batch: steps.append(0) or step(batch))
    run(runtime.scheduler, slow)
    assert [request.tokens for request in slow] == [request.tokens for request in quick]
    assert max(masks.values()) <= 2


def test_a_long_forced_text_is_refused(plain):
    with pytest.raises(UsageError, match="forces over 32768 bytes"):
        plain.generate("a", regex="a{200000}")


def test_text_that_would_fit_only_as_one_long_run_is_refused_unread(tmp_path, lengths):
    llm = LLM(write_model(tmp_path, max_position_embeddings=400_000), draft=None)
    llm._runtime.inputs.tokenizer.longest_token = 100
    with pytest.raises(ContextError, match="is 3200000"):
        llm.generate(" " * 3_200_001)
    assert not lengths


@pytest.fixture
def lengths(monkeypatch):
    """Of each text that is tokenised."""
    encode, seen = Tokenizer.encode, []

    def watched(self, text, **options):
        seen.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    return seen


def test_huge_text_is_read_in_pieces_and_only_as_far_as_needed(tmp_path, lengths):
    llm = LLM(write_model(tmp_path, max_position_embeddings=100_000), draft=None)
    text = "a b" * 130_000
    for prompt in (text, [{"role": "user", "content": text}]):
        lengths.clear()
        with pytest.raises(ContextError, match="characters"):
            llm.stream(prompt)
        assert (len(lengths), max(lengths) <= PIECE_LENGTH) == (2, True)
    lengths.clear()
    assert len(llm._runtime.request("a", SamplingParams(prediction=text * 9)).prediction) == 400_000
    assert max(lengths) <= PIECE_LENGTH
    assert sum(lengths) < 400_000 + PIECE_LENGTH


@pytest.mark.parametrize("unit", ["a few words, ", "<|im_start|>", " ", "-", "한국어😀", "antidis"])
def test_a_prompt_that_just_fits_keeps_its_tokens(smollm, plain, unit, monkeypatch):
    monkeypatch.setattr(input_processor, "PIECE_LENGTH", 1001)
    checkpoint, text = open_checkpoint(smollm), unit * 5000
    tokens = checkpoint.tokenizer.encode(text, add_special_tokens=True)
    inputs = InputProcessor(checkpoint, plain._runtime.engine.target.info, len(tokens) + 1, "auto")
    assert inputs.encode(text) == tokens


def holds_in_a_child(condition):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(30)
            status = int(not condition())
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.posix
def test_a_fork_during_a_step_gets_an_error_and_one_between_steps_works(target, plain, monkeypatch):
    llm, expected = LLM(target, threads=2), plain.generate("a", max_tokens=5)
    forward, entered, forked = NativeModel.forward, threading.Event(), threading.Event()

    def held(self, *arguments):
        if not entered.is_set():
            entered.set()
            forked.wait(60)
        return forward(self, *arguments)

    def refuses_until_loaded_again():
        for call in (lambda: llm.generate("a"), llm.clear_cache):
            with pytest.raises(DraftlineError, match="forked"):
                call()
        return LLM(target).generate("a", max_tokens=5) == expected

    monkeypatch.setattr(NativeModel, "forward", held)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(llm.generate, "a", max_tokens=5)
        entered.wait(60)
        refused = holds_in_a_child(refuses_until_loaded_again)
        forked.set()
    assert refused
    assert answer.result() == expected
    assert holds_in_a_child(lambda: llm.generate("a", max_tokens=5) == expected)


@pytest.mark.posix
def test_ctrl_c_at_any_moment_leaves_the_engine_to_other_threads(target):
    scheduler = LLM(target, draft=None)._runtime.scheduler
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for trial in range(300):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + trial * 1e-6)
                scheduler.run_until(lambda: False)
            (other := threading.Thread(target=scheduler.clear_cache, daemon=True)).start()
            other.join(10)
            assert not other.is_alive()
    finally:
        signal.signal(signal.SIGALRM, earlier)
