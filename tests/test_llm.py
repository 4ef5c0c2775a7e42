import gc
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.drafters import Oracle
from support.tiny import EOS, edit_json, write_model

import draftline
from draftline import LLM, UsageError
from draftline.runtime import EngineArgs

SERVER_ONLY = {"ignore_eos", "min_tokens", "stop_token_ids", "skip_special_tokens"}
SERVER_ONLY |= {"prompt_logprobs", "regex", "choices"}
NAN = float("nan")
HELLO = [{"role": "user", "content": "Hello"}]


def test_the_runtime_has_the_defaults_of_the_public_class():
    _, *parameters = inspect.signature(LLM).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    assert vars(EngineArgs(model="m")) == {"model": "m"} | defaults


def test_the_public_names_import_without_pytorch():
    code = "import sys; from draftline import *; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert issubclass(draftline.ModelError, draftline.DraftlineError)


def test_a_stream_joins_to_the_whole_answer(target, draft):
    llm, options = LLM(target, draft=draft, draft_tokens=3), {"max_tokens": 40, "logprobs": 1}
    for given, whole in (("Hello", llm.generate), (np.arange(5), llm.generate), (HELLO, llm.chat)):
        chunks, result = list(llm.stream(given, **options)), whole(given, **options)
        assert "".join(chunk.text for chunk in chunks) == result.text
        assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
        sources = [source for chunk in chunks for source in chunk.sources]
        assert sources.count(str(draft)) == chunks[-1].stats.accepted_tokens > 0
        assert set(sources) == {str(draft), "corrected", "target"}


def test_streams_may_interleave_and_threads_share_a_model(target, draft, plain):
    llm, prompts = LLM(target, draft=draft, tree_nodes=4), ["abc", "abd", "xyz", "abc"]
    expected = [plain.generate(prompt, max_tokens=40) for prompt in prompts]
    waiting = llm.stream("abc", max_tokens=40)
    first = next(waiting)
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda prompt: llm.generate(prompt, max_tokens=40), prompts)) == expected
        )
    assert [token for chunk in (first, *waiting) for token in chunk.token_ids] == expected[
        0
    ].token_ids


def test_an_abandoned_stream_frees_its_request(target, draft, plain):
    llm = LLM(target, draft=draft, draft_tokens=3)
    stream = llm.stream("abcdef")
    for _ in range(3):
        next(stream)
    del stream
    result = llm.generate("abcdef", max_tokens=30)
    assert result.stats.cached_tokens == 5
    assert result == plain.generate("abcdef", max_tokens=30)


def test_an_interrupt_in_a_step_leaves_the_model_usable(target, draft, plain):
    class Interrupts(Oracle):
        def start(self, context):
            session = super().start(context)
            if context.prompt[-1] == 9:
                session.propose = self.interrupt
            return session

        def interrupt(self, paths):
            raise KeyboardInterrupt

    llm = LLM(target, draft=[draft, Interrupts()], draft_tokens=3)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([1, 2, 9])
    assert llm.generate([1, 2, 9, 4], max_tokens=30) == plain.generate([1, 2, 9, 4], max_tokens=30)


def test_memory_levels_off_over_1000_requests(target, draft):
    llm, sizes = LLM(target, draft=[draft, "lookup"], tree_nodes=3), []
    for index in range(1000):
        stream = llm.stream([index % 256] * 70, max_tokens=6, speculate=index % 3 != 0)
        for count, _ in enumerate(stream):
            if index % 3 == 2 and count == 1:
                break
        if index in (200, 999):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 2e6  # one leaked cache a request would be 30 MB


def test_a_second_turn_reads_only_its_new_tokens(smollm):
    llm = LLM(smollm)
    first = llm.chat(HELLO)
    messages = [*HELLO, {"role": "assistant", "content": first.text}, *HELLO]
    second = llm.chat(messages, max_tokens=8)
    assert first.finish_reason == "stop"
    assert second.stats.cached_tokens == first.stats.prompt_tokens + len(first.token_ids) - 1
    llm.clear_cache()
    cold = llm.chat(messages, max_tokens=8)
    assert (cold, cold.stats.cached_tokens) == (second, 0)


def test_special_tokens_that_end_an_answer(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    llm, options = LLM(folder), {"logit_bias": {EOS: 100}, "max_tokens": 3}
    assert llm.generate("a", **options).token_ids == [EOS] * 3
    assert llm.generate("a", stop="</s>", **options).token_ids == [EOS]
    assert llm.chat(HELLO, **options).token_ids == [EOS]


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, None, True],
        "temperature": [-1, NAN, float("inf"), "hot", 10**400],
        "top_k": [0, 0.5],
        "top_p": [0, 1.1, NAN],
        "min_p": [-0.1, 2],
        "seed": [2**64, "7"],
        "stop": ["", [1], 5],
        "logprobs": [-1, True],
        "logit_bias": [{258: 1}, {-1: 1}, {1: NAN}, {1: 101}, {"x": 1}, [1]],
        "repetition_penalty": [0, NAN],
        "presence_penalty": [3, NAN],
        "frequency_penalty": [-3],
        "speculate": ["no"],
        "prediction": [5, [258]],
        "max_new_tokens": [5],
        "chat_template_kwargs": ["x"],
    }.items(),
)
def test_bad_options_are_named_before_a_stream_starts(plain, name, values):
    for value in values:
        with pytest.raises(UsageError, match=name):
            plain.stream(HELLO, **{name: value})


@pytest.mark.parametrize(
    "prompt", ["", [], None, 5, b"abc", [258], [-1], [1.0], ["a"], "x" * 1024, "\ud800", HELLO]
)
def test_bad_prompts(plain, prompt):
    with pytest.raises(UsageError):
        plain.generate(prompt)


@pytest.mark.parametrize(
    "messages", [[], "Hello", ["Hello"], [{"role": "user"}], [{"role": "user", "content": 5}]]
)
def test_bad_messages(plain, messages):
    with pytest.raises(UsageError, match="message"):
        plain.chat(messages)


@pytest.mark.parametrize(
    "arguments",
    [
        {"draft_tokens": -1},
        {"draft_tokens": "many"},
        {"tree_nodes": 0},
        {"tree_nodes": 4, "draft_tokens": 2},
        {"weights": "int3"},
        {"draft_weights": None},
        {"verifier": "typical"},
        {"backend": "tpu"},
        {"threads": 0},
        {"draft": 5},
        {"draft": Oracle},
        {"draft": ["none", "lookup"]},
        {"draft": "no_such_module:Drafter"},
    ],
    ids=str,
)
def test_bad_arguments(target, arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        LLM(target, **arguments)


def test_a_seed_with_the_rejection_verifier_is_refused(target):
    with pytest.raises(UsageError, match="seed"):
        LLM(target, verifier="rejection").generate("a", temperature=1, seed=1)


def test_it_takes_the_servers_options(tmp_path):
    plain = LLM(write_model(tmp_path, eos_token_id=EOS), draft=None)
    assert plain.generate("a", regex="x[0-9]{3}").text[0] == "x"
    assert plain.generate("a", choices=["yes", "no"]).text in ("yes", "no")
    ending = {"logit_bias": {EOS: 100}, "max_tokens": 9}
    assert len(plain.generate("a", min_tokens=4, **ending).token_ids) == 5
    endless = plain.generate("a", ignore_eos=True, skip_special_tokens=False, **ending)
    assert endless.text == "</s>" * 9
    tokens = plain.generate("a", max_tokens=5).token_ids
    assert plain.generate("a", stop_token_ids=tokens[:1]).token_ids == tokens[:1]
    scored = plain.generate([64, *tokens], max_tokens=1, prompt_logprobs=1).prompt_logprobs
    assert [logprob.top[0][0] for logprob in scored] == tokens
    for bad in ({"regex": 1}, {"ignore_eos": "yes"}, {"choices": [1]}, {"stop_token_ids": 1}):
        with pytest.raises(UsageError, match=next(iter(bad))):
            plain.generate("a", **bad)
