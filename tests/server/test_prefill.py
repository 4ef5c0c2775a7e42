"""What clients see of prefill: its progress, requests for no tokens, and what was reused."""

import logging
import re

import pytest
from support.serving import HELLO, Server

from draftline import LLM
from draftline.engine import progress


@pytest.fixture(scope="module")
def server(target):
    with Server(target, "--served-name=any", "--draft=none") as server:
        yield server


def post(server, route, **body):
    return server.client.post(route, body={"model": "any"} | body, cast_to=object)


def test_claude_code_s_billing_header_is_dropped(server):
    def usage(*first_blocks):
        system = [{"type": "text", "text": text} for text in (*first_blocks, "Be brief. " * 40)]
        return post(server, "/messages", system=system, messages=HELLO, max_tokens=1)["usage"]

    header = "x-anthropic-billing-header: cc_version=2.1.9; cc_entrypoint=cli; cch={};"
    total = usage(header.format("1fdf3"))["input_tokens"]
    for later in usage(header.format("9c0a1")), usage():
        assert (later["input_tokens"], later["cache_read_input_tokens"]) == (1, total - 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_for_no_tokens_warms_its_prompt_on_every_route(server, stream):
    for route, limit in {
        "/chat/completions": "max_completion_tokens",
        "/messages": "max_tokens",
        "/responses": "max_output_tokens",
    }.items():
        messages = [{"role": "user", "content": f"{route} {stream} " * 9}]
        body = {"input" if route == "/responses" else "messages": messages, limit: 0}
        reply = server.client.post(route, body=body | {"stream": stream}, cast_to=str)
        assert re.search(r'"(length|max_tokens|max_output_tokens)"', reply)
        usage = server.chat(messages, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_return_progress(server):
    server.complete("p" * 128, max_tokens=0)
    options = {"max_tokens": 3, "temperature": 0, "extra_body": {"return_progress": True}}
    chunks = [*server.complete("p" * 400, stream=True, **options)]
    reports = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    assert [report["processed"] for report in reports] == [128, 224, 320, 400]
    assert {(report["total"], report["cache"]) for report in reports} == {(400, 128)}
    assert reports[0]["time_ms"] == 0 <= reports[-1]["time_ms"]
    whole = server.complete("p" * 400, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert whole.ignored_fields == ["return_progress"]
    deltas = [chunk.choices[0].delta for chunk in server.chat(stream=True, **options)]
    assert [delta.role for delta in deltas[:3]] == [None, None, "assistant"]


def test_a_long_prefill_is_logged(target, monkeypatch, caplog):
    llm = LLM(target, draft=None)
    with caplog.at_level(logging.INFO, "draftline"):
        llm.generate("a" * 300, max_tokens=1)
        assert "prefilled" not in caplog.text
        monkeypatch.setattr(progress, "LOG_SECONDS", 0)
        llm.generate("a" * 600, max_tokens=1)
    assert "prefilled 396 of 600 tokens (300 cached)" in caplog.text
