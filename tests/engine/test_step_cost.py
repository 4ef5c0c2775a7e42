"""Python runs on cold caches after each pass, so every call in a step costs microseconds."""

import sys

import pytest
from support.simulation import with_free_drafts
from support.tiny import EOS, write_model, write_tokenizer

from draftline import LLM


def calls_in_each_step(stream):
    counts, calls = [], 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    while True:
        sys.setprofile(count)
        chunk = next(stream, None)
        sys.setprofile(None)
        if chunk is None:
            return sorted(counts)
        counts.append(calls)
        calls = 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1}], ids=str)
@pytest.mark.parametrize(
    ("kind", "limit"), [("plain", 75), ("sibling", 200), ("translated", 1100), ("planned", 280)]
)
def test_the_calls_in_a_step_are_few(kind, limit, sampling, target, draft, tmp_path):
    if kind == "translated":
        write_tokenizer(draft := write_model(tmp_path), reverse=True)
    drafts = None if kind == "plain" else [draft, "lookup", "learned"]
    llm = with_free_drafts(LLM(target, draft=drafts, tree_nodes=None if kind == "planned" else 8))
    messages = [{"role": "user", "content": "hello"}]
    counts = calls_in_each_step(
        llm.stream(messages, max_tokens=200, logit_bias={EOS: -100}, **sampling)
    )
    assert counts[len(counts) // 2] < limit
