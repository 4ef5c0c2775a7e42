"""How soon a thinking model's second turn begins, here and in another installation.

Each has a server on loopback, and they take turns. The client drops the reasoning, pauses, and asks
again. During the pause it sends a few one-token requests, to see what idle prefill costs others.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.serving import Server

CONVERSATIONS = [
    ("How does a hash table handle collisions?", "Which of those would you use for a cache?"),
    ("Why does bread rise, and what can go wrong?", "And with no yeast at all?"),
]
PROBES, PROBE_GAP = 4, 0.5

_probe_numbers = count()


def probe(server):
    start = time.perf_counter()
    server.complete("Hello", max_tokens=1, extra_body={"cache_salt": str(next(_probe_numbers))})
    return time.perf_counter() - start


def converse(server, first, second, pause):
    messages = [{"role": "user", "content": first}]
    reply = server.chat(messages, temperature=0, max_tokens=2000, timeout=900)
    end, waits = time.perf_counter() + pause, []
    for _ in range(PROBES):
        time.sleep(PROBE_GAP)
        waits.append(probe(server))
    time.sleep(max(end - time.perf_counter(), 0))
    usual = median(probe(server) for _ in range(3))
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    start = time.perf_counter()
    usage = server.chat([*messages, {"role": "user", "content": second}], max_tokens=1).usage
    return {
        "seconds": time.perf_counter() - start,
        "answer": reply.usage.completion_tokens,
        "reasoning": reply.usage.completion_tokens_details.reasoning_tokens,
        "prefilled": usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens,
        "longer wait": max(waits) - usual,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other installation's interpreter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--pause", type=float, default=20, help="in seconds")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(arguments.model, "--served-name=any", python=python))
            for name, python in (("other", arguments.python), ("this", sys.executable))
        }
        order = [*servers]
        for turns in CONVERSATIONS:
            runs = {name: converse(servers[name], *turns, arguments.pause) for name in order}
            for name in servers:
                print(f"{name:6}", *(f"{key} {value:.4g};" for key, value in runs[name].items()))
            print(f"{runs['other']['seconds'] / runs['this']['seconds']:.1f}x sooner", flush=True)
            order.reverse()


if __name__ == "__main__":
    main()
