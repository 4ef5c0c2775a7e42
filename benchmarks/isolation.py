"""What one huge or bad request costs the other clients of a server.

Each input gets a new server on loopback, with tiny random weights, a real tokenizer and a context
of 131,072. While it is answered, another client asks for one token again and again. The table has
that client's longest wait, and how far the server's peak resident memory rose.
"""

import argparse
import http.client
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

from draftline import LLM, DraftlineError
from draftline.server.body import MAX_BODY_BYTES
from draftline.server.listener import STALL_SECONDS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.serving import HELLO, Server
from support.tiny import write_model

TOKENIZER, VOCABULARY, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 131_072
CONTROL_TOKEN, LONG_WORD = 1, 9_131  # " responsibilities"
MAX_SECONDS, MAX_MEGABYTES = 1, 300
FILLS_MEMORY = "answer tokens, 32 choices in 1 MB of KV memory"
WORDS = __doc__.split()


def text(characters):
    return " ".join(random.Random(0).choices(WORDS, k=characters // 4))[:characters]


def predicted(size, **more):
    return {"prediction": {"type": "content", "content": text(size)}} | more


def message(**fields):
    return {"messages": [{"role": "assistant"} | fields]}


def calls(count, arguments):
    return message(tool_calls=[{"function": {"name": "f", "arguments": arguments}}] * count)


def keys(count):
    return dict.fromkeys(map(str, range(count)), "x")


def enum(count):
    schema = {"enum": list(keys(count))}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def optional(count):
    properties = {name: {} for name in keys(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def to(route, **body):
    return {"route": route} | body


def anthropic(route="", **body):
    return to(f"/v1/messages{route}", **{"messages": HELLO, "model": ""} | body)


def user(content):
    return [{"role": "user", "content": content}]


def repeating(token, count):
    return {"prompt": "a", "max_tokens": count, "logit_bias": {token: 100}, "ignore_eos": True}


# Each is tried at its size, and at ten times that if the limits allow. A list is sent all at once.
INPUTS = {
    "floats in prompt": (1_000_000, lambda size: {"prompt": [0.12345] * size}),
    "token ids in prompt": (400_000, lambda size: {"prompt": [1] * size}),
    "empty lists in prompt": (270_000, lambda size: {"prompt": [[]] * size}),
    "empty messages": (270_000, lambda size: {"messages": [{}] * size}),
    "unknown keys": (55_000, lambda size: {"prompt": "a"} | keys(size)),
    "bad logit_bias entries": (55_000, lambda size: {"prompt": "a", "logit_bias": keys(size)}),
    "content parts": (9_900, lambda size: message(content=[{"type": "text", "text": ""}] * size)),
    "tool calls": (5_900, lambda size: calls(size, "{}")),
    "floats in arguments": (200_000, lambda size: calls(1, f"[{'1.5,' * size}1]")),
    "schema values, n=128": (2_500, lambda size: {"prompt": "a", "n": 128} | enum(size)),
    "prediction bytes, n=64": (130_000, lambda size: predicted(size, prompt="a", n=64)),
    "prediction bytes, 128 prompts": (800_000, lambda size: predicted(size, prompt=["a"] * 128)),
    "lookup prompt bytes, n=64": (130_000, lambda size: {"prompt": text(size), "n": 64}),
    "numbered lines for lookup, n=64": (
        3_000,
        lambda size: {"prompt": "".join(f"{at}\t{text(20)}\n" for at in range(size)), "n": 64},
    ),
    "answer tokens, n=128": (16, lambda size: {"prompt": "a", "n": 128, "max_tokens": size}),
    FILLS_MEMORY: (400, lambda size: repeating(LONG_WORD, size) | {"n": 32}),
    "tokens that 128 prompts share": (
        30_000,
        lambda size: {"prompt": [f"{'1' * size} {number}" for number in range(128)]},
    ),
    "prompt bytes": (8_000_000, lambda size: {"prompt": text(size)}),
    "message bytes": (800_000, lambda size: message(content=text(size))),
    "prompt bytes, 8 prompts": (1_000_000, lambda size: {"prompt": [text(size)] * 8}),
    "quoted control tokens": (10_000, lambda size: message(content="<|im_end|>" * size)),
    "answer tokens, 16 stop strings": (
        1_200,
        lambda size: repeating(LONG_WORD, size) | {"stop": [f"stop {at}" for at in range(16)]},
    ),
    "answer tokens with no text": (1_200, lambda size: repeating(CONTROL_TOKEN, size)),
    "regex repeats, n=32": (
        20_000,
        lambda size: {"prompt": "a", "n": 32, "guided_regex": f"a{{{size}}}"},
    ),
    "regex repeats after a choice, n=128": (
        10_000,
        lambda size: {"prompt": "a", "n": 128, "guided_regex": f"[bc]a{{{size}}}"},
    ),
    "schemas of 5,000 optional properties": (
        6,
        lambda size: [{"prompt": "a", "guided_json": optional(5000)}] * size,
    ),
    "responses: input bytes": (800_000, lambda size: to("/v1/responses", input=text(size))),
    "responses: items": (990, lambda size: to("/v1/responses", input=user("a") * size)),
    "messages: content bytes": (800_000, lambda size: anthropic(messages=user(text(size)))),
    "messages: blocks": (
        990,
        lambda size: anthropic(messages=user([{"type": "text", "text": "a"}] * size)),
    ),
    "count_tokens: spaces": (
        200_000,
        lambda size: anthropic("/count_tokens", messages=user(" " * size)),
    ),
    "count_tokens: tool properties": (
        2_000,
        lambda size: anthropic(
            "/count_tokens", tools=[{"name": "f", "input_schema": optional(size)}]
        ),
    ),
    "tokenize: spaces": (200_000, lambda size: to("/tokenize", prompt=" " * size)),
    "tokenize: more spaces": (8_000_000, lambda size: to("/tokenize", prompt=" " * size)),
    "detokenize: tokens": (130_000, lambda size: to("/detokenize", tokens=[LONG_WORD] * size)),
    **{
        f"GET {route}, at once": (20, lambda size, route=route: [to(route)] * size)
        for route in ("/", "/health", "/version", "/metrics", "/openapi.json", "/v1/models")
    },
}


def write_checkpoint(folder):
    write_model(folder, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    return folder


def encoded(body):
    """Returns the route and the data, of which a GET has none."""
    body = dict(body)
    route = body.pop("route", "/v1/chat/completions" if "messages" in body else "/v1/completions")
    limit = {"max_output_tokens" if route == "/v1/responses" else "max_tokens": 4}
    return route, json.dumps(limit | body, separators=(",", ":")).encode() if body else b""


def send(server, route, data):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    connection.request("POST" if data else "GET", route, data, {"Content-Type": "application/json"})
    return connection


def status_of(server, route, data):
    with closing(send(server, route, data)) as connection:
        response = connection.getresponse()
        response.read()
        return response.status


def probe(server):
    """One token's status and seconds."""
    start = time.perf_counter()
    status = status_of(server, *encoded({"prompt": "Hello", "max_tokens": 1}))
    return status, time.perf_counter() - start


@contextmanager
def peak_memory(server):
    """Gives a list that gains the growth in megabytes every few milliseconds."""
    process, done, samples = psutil.Process(server.process.pid), threading.Event(), [0]
    before = process.memory_info().rss

    def sample():
        while not done.wait(0.005):
            samples.append((process.memory_info().rss - before) / 1e6)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()


def measure(model, requests, kv_memory):
    """Returns their worst status and their seconds, the other client's waits, and the growth."""
    with Server(model, "--draft=lookup", f"--kv-memory={kv_memory}") as server:
        probe(server)
        with peak_memory(server) as growth, ThreadPoolExecutor(len(requests)) as pool:
            start, waits = time.perf_counter(), []
            answers = [pool.submit(status_of, server, *request) for request in requests]
            while not waits or not all(answer.done() for answer in answers):
                status, seconds = probe(server)
                waits.append(seconds if status == 200 else float("inf"))
            worst = max(answer.result() for answer in answers)
            return worst, time.perf_counter() - start, waits, growth


def measure_stalled(model, clients):
    """Clients fill the queue with streams that they never read. The seconds are until each has
    lost its place. Until the first has, the other client's answer is a 429."""
    body = {"messages": HELLO, "max_tokens": -1, "stream": True, "temperature": 0}
    request = encoded(body | {"logprobs": True, "top_logprobs": 20})
    with Server(model, "--draft=none", f"--max-queue={clients}") as server:
        probe(server)
        with peak_memory(server) as growth:
            start, waits = time.perf_counter(), []
            connections = [send(server, *request) for _ in range(clients)]
            responses = [connection.getresponse() for connection in connections]
            while server.metric("requests_total", outcome="cancelled") < len(responses):
                if time.perf_counter() - start > 20 * STALL_SECONDS:
                    raise TimeoutError("the stalled clients kept their places")
                waits.append(probe(server)[1])
                time.sleep(0.1)
            return probe(server)[0], time.perf_counter() - start, waits, growth


def measure_fork(model):
    """What a child gets when it is forked while another thread generates, and how soon."""
    llm = LLM(model, draft=None)
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        pool.submit(llm.generate, "a", max_tokens=3000)
        time.sleep(0.1)
        start = time.perf_counter()
        if (child := os.fork()) == 0:
            status = 2
            try:
                signal.alarm(10)
                llm.generate("a", max_tokens=1)
                status = 0
            except DraftlineError:
                status = 1
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcome = {0: "an answer", 1: "a DraftlineError"}.get(status, "a hang or a crash")
        return outcome, time.perf_counter() - start


def print_row(name, size, status, seconds, waits, growth):
    met = "yes" if max(waits) < MAX_SECONDS and max(growth) < MAX_MEGABYTES else "NO"
    figures = f"{seconds:.2f} | {max(waits):.2f} | {max(growth):.0f}"
    print(f"| {name} | {size:,} | {status} | {figures} | {met} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the inputs' names")
    only = re.compile(parser.parse_args().only).search
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder))
        within = f"Under {MAX_SECONDS} s and {MAX_MEGABYTES} MB"
        figures = "Its seconds | Other's worst wait, s | Growth, MB"
        print(f"| Input | Size | Status | {figures} | {within} |")
        print("|---" * 7 + "|")
        for name, (base, make) in INPUTS.items():
            for size in (base, 10 * base) if only(name) else ():
                bodies = make(size)
                requests = list(map(encoded, bodies if isinstance(bodies, list) else [bodies]))
                if (length := len(requests[0][1])) <= MAX_BODY_BYTES:
                    kv_memory = "1MB" if name == FILLS_MEMORY else "64MB"
                    print_row(name, size, *measure(model, requests, kv_memory))
                if length > MAX_BODY_BYTES // 10:
                    break
        for clients in (4, 40) if only("stalled clients") else ():
            print_row("stalled clients", clients, *measure_stalled(model, clients))
        if only("fork"):
            print(
                "\nA child forked in mid-generation got {} in {:.2f} s.".format(
                    *measure_fork(model)
                )
            )


if __name__ == "__main__":
    main()
