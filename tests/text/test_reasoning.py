"""Thinking budgets, and calls that stand inside reasoning."""

import pytest
from support.templates import scripted, source_of

from draftline import UsageError

ASK, TOOLS = [{"role": "user", "content": "Go"}], [{"function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>Do it.\n{CALL}\n</think>\n", f"Do it.\n{CALL}", "", 1),
        (f"<think>Maybe {CALL}</think>No.", f"Maybe {CALL}", "No.", 0),
        (f"<think>I could write {CALL} but", f"I could write {CALL} but", "", 0),
        (f"<think>Do it.\n{CALL}", "", "Do it.", 1),
    ],
)
def test_a_call_in_the_reasoning_counts_only_at_the_answer_s_end(
    text, reasoning, content, calls, tmp_path
):
    result = scripted(tmp_path, source_of("qwen3")).chat(text, ASK, tools=TOOLS)
    assert (result.reasoning_content, result.content) == (reasoning, content)
    assert len(result.tool_calls) == calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4", "gptoss"])
@pytest.mark.parametrize("budget", [0, 10])
def test_reasoning_is_closed_at_its_budget_at_every_draft_length(name, budget, tmp_path):
    model = scripted(tmp_path, source_of(name), thinking=True)
    opener = "" if name == "qwen3_5_think" else model.inputs.prompts.format.reasoning.opener
    results = []
    for length in range(9):
        model.draft(length)
        options = {"thinking_token_budget": budget, "logprobs": 0}
        results.append(model.chat(opener + "x" * 60, ASK, **options))
    assert results[0].reasoning_content == "x" * budget and "xxx" in results[0].content
    assert results == results[:1] * 9


def test_a_schema_applies_after_a_budget(tmp_path):
    model = scripted(tmp_path, source_of("qwen3"))
    options = {"thinking_token_budget": 5, "choices": ["yes"]}
    result = model.chat("<think>" + "x" * 50, ASK, **options)
    assert (result.reasoning_content, result.content) == ("xxxxx", "yes")
    with pytest.raises(UsageError, match="needs a list of messages"):
        model.llm.generate("a", thinking_token_budget=5)
