"""Compares the planner with fixed chains, by replaying answers as `draftline advise` does.

The target's passes are timed once and then simulated. The drafters and Python take real time.
"""

import argparse
from pathlib import Path

from draftline.bench.pass_costs import PassTimer
from draftline.bench.replay import Replay, record
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime
from draftline.spec_decode.planner.policy import FixedChain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", nargs="+", default="auto")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--lengths", type=int, nargs="*", default=range(1, 9))
    arguments = parser.parse_args()
    runtime = Runtime.load(
        EngineArgs(model=arguments.model, draft=arguments.draft, weights=arguments.weights)
    )
    prompts = [runtime.as_input(prompt.content) for prompt in read_prompts(arguments.prompts)]
    options, drafters = {"max_tokens": 128}, runtime.engine.drafters
    recordings = record(runtime, prompts, options, drafters, lambda: None)
    times = PassTimer(runtime.engine.target, recordings[0].cache, recordings[0].tokens).measure()
    replay = Replay(runtime, recordings, options, times)
    plain = replay.run([]).stats.tokens_per_second
    policies = {"planner": None} | {
        f"chain of {length}": FixedChain(length) for length in arguments.lengths
    }
    for name, policy in policies.items():
        print(
            f"{name:12} {replay.run(drafters, policy).stats.tokens_per_second / plain:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
