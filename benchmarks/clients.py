"""Total throughput for several clients, with and without drafts. Prefill counts.

Two engines share one target and take turns of a few passes, each on its own clock, so that a change
in the machine's load falls on both. A client sends its next prompt as soon as it is answered.

They have a server's drafters, and no request reuses another's text. With `--earlier N`, `learned`
is on too, and has seen the answers to the first N prompts, which are not timed.
"""

import argparse
import json
import time
from pathlib import Path

from draftline.engine.handles import RequestHandle
from draftline.engine.results import Chunk
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.registry import load_drafters

TURN_SECONDS = 0.3


class Side:
    def __init__(self, runtime, prompts, clients, max_tokens, isolated):
        self.scheduler, self.seconds, self.tokens, self.left = runtime.scheduler, 0, 0, len(prompts)
        self.requests = [
            runtime.request(
                runtime.as_input(prompt.content),
                SamplingParams(max_tokens=max_tokens, cache_salt=f"{clients} {index}" * isolated),
            )
            for index, prompt in enumerate(prompts)
        ]
        self._unsent = iter(self.requests)
        for _ in range(clients):
            self._send()

    def _send(self):
        if request := next(self._unsent, None):
            self.scheduler.submit(RequestHandle(request, self._receive))

    def _receive(self, chunk):
        if not isinstance(chunk, Chunk):
            raise SystemExit(f"error: {chunk}")
        self.tokens += len(chunk.token_ids)
        if chunk.finish_reason:
            self.left -= 1
            self._send()

    def take_turn(self):
        start = time.perf_counter()
        self.scheduler.run_until(
            lambda: not self.left or time.perf_counter() > start + TURN_SECONDS
        )
        self.seconds += time.perf_counter() - start


def finish(*sides):
    while running := [side for side in sides if side.left]:
        min(running, key=lambda side: side.tokens).take_turn()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--requests", type=int, nargs="+", help="for each number of clients")
    parser.add_argument("--earlier", type=int, default=0)
    arguments = parser.parse_args()
    plain = Runtime.load(EngineArgs(model=arguments.model, draft=None, weights=arguments.weights))
    draft, isolated = ["auto", "learned"] if arguments.earlier else "auto", not arguments.earlier
    drafters = load_drafters(draft, plain.target, learns=False)
    prompts, limit = read_prompts(arguments.prompts), arguments.max_tokens
    earlier, prompts = prompts[: arguments.earlier], prompts[arguments.earlier :]
    counts = arguments.requests or [len(prompts)] * len(arguments.clients)
    for clients, count in zip(arguments.clients, counts, strict=True):
        runtimes = plain, plain.with_drafters(drafters)
        finish(Side(runtimes[1], earlier, clients, limit, isolated))
        sides = [Side(runtime, prompts[:count], clients, limit, isolated) for runtime in runtimes]
        finish(*sides)
        pairs = list(zip(*(side.requests for side in sides), strict=True))
        row = {"clients": clients, "requests": len(pairs)}
        row["plain"], row["speculative"] = (side.tokens / side.seconds for side in sides)
        row["identical"] = sum(first.tokens == second.tokens for first, second in pairs)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
