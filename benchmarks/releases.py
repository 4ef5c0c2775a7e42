"""This checkout against another installation of draftline, with default drafting.

Each runs in its own process, through the public API alone. They take turns on each prompt, in an
order that swaps, from cold caches. Rates are totals, as in `peers.py`.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from draftline.text.prompts import as_messages, read_prompts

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


def ask(worker, messages):
    print(json.dumps(messages), file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        sys.exit(f"error: {worker.args[0]} gave no answer; check that it can import draftline")
    return {name: value for name, value in json.loads(line).items() if not isinstance(value, list)}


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
    command = ["-c", WORKER, arguments.model, weights, str(arguments.max_tokens)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([arguments.python, *command], **pipes) as other,
        subprocess.Popen([sys.executable, *command], **pipes) as this,
    ):
        order, totals = [other, this], {other: Counter(), this: Counter()}
        for worker in order:
            ask(worker, WARM_UP)
        for prompt in prompts:
            for worker in order:
                totals[worker].update(ask(worker, as_messages(prompt.content)))
            order.reverse()
    return map(rates, totals.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other installation's interpreter")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", default=["stored", "w8a8", "int4"])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--json", action="store_true", help="a line for each format")
    arguments = parser.parse_args()
    for weights in arguments.weights:
        other, this = compare(arguments, weights, read_prompts(arguments.prompts))
        if arguments.json:
            print(json.dumps({"weights": weights, "other": other, "this": this}))
            continue
        print(f"{weights:17}   other     this   ratio")
        for name, value in this.items():
            print(
                f"{name:17} {other[name]:7.1f}  {value:7.1f}  {value / other[name]:6.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
