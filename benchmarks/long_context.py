"""Summarises ever more of one text, to show how time and memory grow with the context.

The text is the prompts of one category, joined. Each length extends the one before, and its
plain and speculative answers take turns on the cached prompt. The drafters start cold each time.
Answers go to standard error: one that loops would flatter lookup.
"""

import argparse
import json
import resource
import sys
from pathlib import Path

from draftline import DraftlineError
from draftline.bench.comparison import interleave
from draftline.engine.results import collect
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime

INSTRUCTION = "\n\nWrite a detailed summary of each of the articles above."


def measure(runtime, text, max_tokens):
    given = runtime.as_input(text + INSTRUCTION)
    prefill = collect(runtime.stream(given, max_tokens=1, speculate=False)).stats
    streams = [
        runtime.stream(given, max_tokens=max_tokens, speculate=speculate)
        for speculate in (False, True)
    ]

    def clear_drafters():
        for drafter in runtime.engine.drafters:
            drafter.clear_cache()

    plain, speculative = map(collect, interleave(streams, clear_drafters))
    print(plain.text, file=sys.stderr)
    new, base = prefill.prompt_tokens - prefill.cached_tokens, plain.stats.tokens_per_second
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "prompt": f"{prefill.prompt_tokens}",
        "answer": f"{plain.stats.generated_tokens}",
        "ms a new token": f"{1e3 * prefill.first_token_seconds / new:.1f}",
        "plain ms": f"{1e3 / base:.0f}",
        "tokens a pass": f"{speculative.stats.tokens_per_pass:.2f}",
        "speed-up": f"{speculative.stats.tokens_per_second / base:.2f}x",
        "identical": f"{plain == speculative}",
        "peak GB": f"{peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--category", default="summarization")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1500, 3000, 6000])
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--json", action="store_true", help="a line for each length")
    arguments = parser.parse_args()
    articles = [
        prompt.content.removeprefix("Summarize: ")
        for prompt in read_prompts(arguments.prompts)
        if prompt.category == arguments.category and isinstance(prompt.content, str)
    ]
    runtime = Runtime.load(EngineArgs(model=arguments.model, weights=arguments.weights))
    tokens = runtime.inputs.tokenizer.encode("\n\n".join(articles))
    if len(tokens) < max(arguments.lengths):
        sys.exit(f"error: that category has {len(tokens)} tokens; lower --lengths, or add prompts")
    for index, length in enumerate(sorted(arguments.lengths)):
        row = measure(
            runtime, runtime.inputs.tokenizer.decode(tokens[:length]), arguments.max_tokens
        )
        if arguments.json:
            print(json.dumps(row))
            continue
        if index == 0:
            print(*row, sep="  ")
        print(*(value.rjust(len(name)) for name, value in row.items()), sep="  ", flush=True)


if __name__ == "__main__":
    try:
        main()
    except DraftlineError as error:
        sys.exit(f"error: {error}")
