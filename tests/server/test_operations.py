"""Bad input, overload, clients that leave, and shutting down."""

import http.client
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import ENVIRONMENT, HELLO, Server, eventually

from draftline.server import listener
from draftline.server.api.openai_schema import Chat, Completion

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
JSON = {"Content-Type": "application/json"}
HUGE_CALL = {"function": {"name": "f", "arguments": json.dumps([[]] * 300_000)}}


def send(server, route, body, headers=JSON, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, route, data, headers)
    return connection


def ask(server, route, body, **more):
    response = send(server, route, body, **more).getresponse()
    return response.status, response.read().decode()


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}
    }


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n": 129}, "n is not valid"),
        ({"n": 0}, "n is not valid"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1001}, "stop"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "a part of type image_url",
        ),
        ({"temperature": float("nan")}, "not valid JSON"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        (schema({"type": "nothing"}), "schema cannot be enforced"),
        (schema({"not": {"type": "string"}}), "schema cannot be enforced"),
        (schema({"$ref": "#/nowhere"}), "schema cannot be enforced"),
        (schema({"enum": ["x" * 300_000]}), "schemas take over"),
        (schema(nested(70)), "nested"),
        ({"metadata": [[]] * 300_000}, "objects, lists and keys"),
        ({"logit_bias": dict.fromkeys(range(4097), "x")}, "at most 4096"),
        ({"messages": [{"role": "assistant", "tool_calls": [HUGE_CALL]}]}, "arguments have over"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(server, changes, cause):
    status, text = ask(server, CHAT, {"messages": HELLO} | changes)
    error = json.loads(text)["error"]
    assert (status, error.keys()) == (400, {"message", "type", "param", "code"})
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "more", "status"),
    [
        (TEXT, "{", {}, 400),
        (TEXT, "[1]", {}, 400),
        (TEXT, b'{"prompt": "\xff"}', {}, 400),
        (TEXT, "[" * 100_000, {}, 400),
        (TEXT, {"prompt": "a"}, {"headers": {"Content-Type": "text/plain"}}, 400),
        (TEXT, {"prompt": ""}, {}, 400),
        (TEXT, {"prompt": []}, {}, 400),
        (TEXT, {"prompt": [-1]}, {}, 400),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, {}, 400),
        (TEXT, {"prompt": "a", "suffix": "b"}, {}, 400),
        (TEXT, {"prompt": "a", "best_of": 3}, {}, 400),
        (TEXT, {"prompt": "a", "echo": True, "suffix": "b"}, {}, 400),
        (TEXT, "", {"headers": JSON | {"Content-Length": str(9 << 20)}}, 413),
        (TEXT, None, {"method": "GET"}, 405),
        ("/v1/moderations", {}, {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies_and_routes(server, route, body, more, status):
    answer, text = ask(server, route, body, **more)
    assert (answer, list(json.loads(text))) == (status, ["error"])


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.integers(-1, 3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "5", "function"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(data=st.data(), chat=st.booleans())
def test_no_input_gives_a_500(server, data, chat):
    names = st.sampled_from(list((Chat if chat else Completion).model_fields))
    body = {"max_tokens": 3} | ({"messages": HELLO} if chat else {"prompt": "a"})
    changes = data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    status, text = ask(server, CHAT if chat else TEXT, body | changes)
    assert status in (200, 400, 404), text
    assert "server_error" not in text


def test_health_metrics_and_a_log_without_prompts(server, draft):
    before = server.metric("accepted_tokens_total")
    reply = server.complete("a private matter", max_tokens=40, temperature=0)
    assert ask(server, "/health", None, method="GET")[0] == 200
    assert server.metric("accepted_tokens_total") - before == reply.speculation["accepted_tokens"]
    first = {"drafter": str(draft), "position": "1"}
    assert (
        server.metric("drafted_tokens_total", **first)
        > server.metric("accepted_tokens_total", **first)
        > 0
    )
    for name in (
        "drafts_total",
        "time_to_first_token_seconds_sum",
        "time_per_token_seconds_count",
        "kv_bytes",
    ):
        assert server.metric(name) > 0
    assert server.samples("queue_depth")
    assert "private" not in server.log
    assert "warning" not in server.log


def test_a_stream_on_the_wire(server):
    status, text = ask(server, TEXT, {"prompt": "a", "stream": True})
    *events, done, end = text.split("\n\n")
    assert (status, done, end) == (200, "data: [DONE]", "")
    assert all(
        json.loads(event.removeprefix("data: "))["object"] == "text_completion" for event in events
    )


def test_clients_that_leave_or_stall_and_a_full_queue(endless):
    with Server(endless, "--max-queue=3") as server:
        expected = server.complete("abc", temperature=0).choices
        forever = {"prompt": "a", "max_tokens": 190_000}
        bodies = [forever, forever | {"stream": True}, {"prompt": "b" * 190_000, "stream": True}]
        stalled = [send(server, TEXT, body) for body in bodies[:2]]
        assert server.complete("abc", temperature=0).choices == expected
        stalled.append(send(server, TEXT, bodies[2]))
        eventually(lambda: server.metric("running_requests") == 3)
        with pytest.raises(openai.RateLimitError):
            server.complete("abc")
        for connection in stalled:
            connection.close()
        eventually(
            lambda: server.metric("running_requests") == server.metric("kv_request_bytes") == 0
        )
        assert server.metric("requests_total", outcome="cancelled") == 3
        assert server.complete("abc", temperature=0).choices == expected
        assert "Traceback" not in server.log


def test_a_client_that_stops_reading_loses_its_place(endless):
    prelude = "from draftline.server import listener; listener.STALL_SECONDS = 1"
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    with Server(endless, "--max-queue=1", "--draft=none", prelude=prelude) as server:
        response = send(server, CHAT, body).getresponse()
        with pytest.raises(openai.RateLimitError):
            server.complete("abc")
        eventually(lambda: server.metric("requests_total", outcome="cancelled") == 1)
        assert server.complete("abc").choices
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()
        assert all(" POST " in line for line in server.log.split(server.url)[1].splitlines()[1:])


def test_a_long_echo_for_many_choices(endless):
    with Server(endless) as server, pytest.raises(openai.BadRequestError, match="echo would"):
        server.complete("a" * 70_000, n=128, echo=True)


def test_the_reply_names_fields_that_had_no_effect(server):
    messages = [{"role": "assistant", "content": "a", "prefix": True, "refusal": None}]
    options = {"max_tokens": 2, "max_completion_tokens": 1}
    expected = ["Message.prefix", "max_tokens"]
    assert server.chat(messages, **options).ignored_fields == expected
    assert list(server.chat(messages, stream=True, **options))[-1].ignored_fields == expected
    assert "ignored_fields" not in server.chat(max_tokens=1).model_extra


def test_memory_after_1000_requests_with_a_third_cancelled(endless, draft):
    def one(index):
        prompt, cancel = [index % 256, index // 256] * 40, index % 3 == 0
        body = {"prompt": prompt, "max_tokens": 10**5 if cancel else 4, "speculate": index % 2 == 0}
        connection = send(server, TEXT, body | {"stream": True})
        response = connection.getresponse()
        assert response.readline() if cancel else response.read().endswith(b"[DONE]\n\n")
        response.close(), connection.close()

    sizes = []
    with (
        Server(endless, "--draft", draft, "--draft-tokens=2", "--kv-memory=8MB") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        for span in (range(300), range(300, 1000)):
            list(pool.map(one, span))
            eventually(
                lambda: server.metric("running_requests") == server.metric("kv_request_bytes") == 0
            )
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert server.metric("kv_bytes") <= 4e6  # cached prefixes
    assert sizes[1] - sizes[0] < 8e6  # one leaked cache a request would be 20 MB


def test_sigterm_or_ctrl_break_drains(endless, tmp_path):
    # Wine cannot send Ctrl-Break, so there the server raises it once a file appears.
    watch = f"""
import os, signal, time
while not os.path.exists({str(tmp_path / "stop")!r}):
    time.sleep(0.01)
signal.raise_signal(signal.SIGBREAK)
"""
    prelude = (
        f"import threading as t; t.Thread(target=exec, args=({watch!r}, {{}}), daemon=True).start()"
    )
    with Server(endless, "--draft=none", prelude=prelude) as server:
        stream = server.complete(
            "a", max_tokens=4000, stream=True, stream_options={"include_usage": True}
        )
        next(stream)
        (tmp_path / "stop").touch() if sys.platform == "win32" else server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 4000
        assert server.process.wait(60) == 0


def test_an_api_key(target):
    with Server(target, "--api-key=sesame", key="sesame") as server:
        assert server.chat(max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesamo").models.list()
        assert ask(server, TEXT, {"prompt": "a"})[0] == 401
        assert (
            ask(server, TEXT, {"prompt": "a"}, headers=JSON | {"Authorization": "Bearer \xe9"})[0]
            == 401
        )
        assert ask(server, "/health", None, method="GET")[0] == 200


@pytest.mark.parametrize(
    ("host", "keyed", "warns"),
    [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("localhost", False, False)],
)
def test_a_warning_when_exposed_without_a_key(host, keyed, warns, caplog):
    listener.bind(host, 0, keyed=keyed).close()  # it never listens
    assert ("--api-key" in caplog.text) == warns


def test_a_port_that_is_taken(target):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [
            sys.executable,
            "-m",
            "draftline",
            "serve",
            "-m",
            target,
            f"--port={taken.getsockname()[1]}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot listen" in done.stderr


@pytest.mark.parametrize("remote", [False, True])
def test_bench_under_load(server, target, remote):
    where = ["--url", server.url] if remote else ["-m", target]
    command = [
        sys.executable,
        "-m",
        "draftline",
        "bench",
        "--concurrency=1,3",
        "--max-tokens=9",
        "--json",
    ]
    done = subprocess.run(
        [*command, *where], capture_output=True, env=ENVIRONMENT, check=True, timeout=60
    )
    rows = json.loads(done.stdout)["concurrency"]
    assert [(row["clients"], row["requests"], row["identical"]) for row in rows] == [
        (1, 8, 8),
        (3, 9, 9),
    ]
    plain = rows[0]["plain"]
    assert plain["tokens_per_second"] * plain[
        "machine_seconds_per_million_tokens"
    ] == pytest.approx(1e6)
