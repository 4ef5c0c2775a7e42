"""This checkout against other installations of draftline, with default drafting.

Each runs in its own process, through the public API alone. They take turns on each prompt, in an
order that rotates, from cold caches. Rates are totals, as in `peers.py`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from draftline.prompts.layouts import as_messages
from draftline.prompts.rows import read_prompts

WORKER = """
import dataclasses, json, sys
from draftline import LLM
llm = LLM(sys.argv[1], weights=sys.argv[2])
for line in sys.stdin:
    llm.clear_cache()
    result = llm.chat(json.loads(line), max_tokens=int(sys.argv[3]), temperature=0)
    print(json.dumps(dataclasses.asdict(result.stats)), flush=True)
"""
WARM_UP = [{"role": "user", "content": "Why is the sky blue?"}]


@contextmanager
def workers(others, program, *arguments):
    """A process for each of the other interpreters, and last for this one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        yield [
            stack.enter_context(subprocess.Popen([python, "-c", program, *arguments], **pipes))
            for python in (*others, sys.executable)
        ]


def ask(worker, request):
    print(json.dumps(request), file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        sys.exit(f"error: {worker.args[0]} gave no answer; check that it can import draftline")
    time.sleep(0.003)  # until its threads stop spinning
    return json.loads(line)


def rates(total):
    seconds = total["first_token_seconds"] + total["decode_seconds"]
    return {
        "prefill": total["prompt_tokens"] / total["first_token_seconds"],
        "decode": total["decoded_tokens"] / total["decode_seconds"],
        "whole requests": total["generated_tokens"] / seconds,
        "tokens a pass": total["decoded_tokens"] / total["target_passes"],
        "drafted a pass": total["drafted_tokens"] / total["target_passes"],
        "target ms a pass": 1e3 * total["target_seconds"] / total["target_passes"],
        "draft ms a pass": 1e3 * total["draft_seconds"] / total["target_passes"],
    }


def compare(arguments, weights, prompts):
    settings = arguments.model, weights, str(arguments.max_tokens)
    with workers(arguments.pythons, WORKER, *settings) as order:
        totals = {worker: Counter() for worker in order}
        for worker in order:
            ask(worker, WARM_UP)
        for prompt in prompts:
            for worker in order:
                stats = ask(worker, as_messages(prompt.content)).items()
                totals[worker].update({key: n for key, n in stats if isinstance(n, int | float)})
            order.append(order.pop(0))
    return map(rates, totals.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="the other installations' interpreters")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", default=["stored", "w8a8", "int4"])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--json", action="store_true", help="a line for each format")
    arguments = parser.parse_args()
    for weights in arguments.weights:
        *others, this = compare(arguments, weights, read_prompts(arguments.prompts))
        if arguments.json:
            print(json.dumps({"weights": weights, "others": others, "this": this}), flush=True)
            continue
        print(f"{weights:17}    this", *["    other   ratio"] * len(others))
        for name, value in this.items():
            columns = (f"{other[name]:9.2f} {value / other[name]:7.3f}" for other in others)
            print(f"{name:17} {value:7.2f}", *columns, flush=True)


if __name__ == "__main__":
    main()
