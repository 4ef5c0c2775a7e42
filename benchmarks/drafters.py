"""The decode speed-up of several drafts, which take turns with one plain run, a pass at a time.

They share the target's prefill of each prompt. Each drafter does its own, as in `draftline bench`.
"""

import argparse
import json
from pathlib import Path

from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hashed_text import HashedText
from draftline.backends.cache.hidden_states import HiddenStateCache
from draftline.backends.cache.prefix_cache import TARGET, Requester
from draftline.backends.model import prefill
from draftline.bench.comparison import Comparison, interleave, report
from draftline.engine.results import collect
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.base import hidden_layers_of
from draftline.spec_decode.registry import load_drafters


def share_prefill(runtimes, tokens):
    target = runtimes[0].target.model
    wanted = [hidden_layers_of(runtime.engine.drafters, target.info) for runtime in runtimes]
    layers = sorted({layer for own in wanted for layer in own.values()})
    states = prefill(cache := target.new_cache(), target, tokens, layers)
    for runtime, own in zip(runtimes, wanted, strict=True):
        hidden = HiddenStateCache(list(own), target.info.hidden_size)
        hidden.extend(states[[layers.index(layer) for layer in own.values()]])
        runtime.clear_cache()
        text, computed = HashedText("", tokens), Computed(cache, hidden)
        runtime.engine.caches.prefixes.put(TARGET, Requester(), text, len(tokens), computed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="+", help="each as --draft takes it; join several with +")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--json", type=Path, help="for each draft, a report as `bench` gives it")
    arguments = parser.parse_args()
    plain = Runtime.load(EngineArgs(model=arguments.model, draft=None, weights=arguments.weights))
    runtimes = [
        plain.with_drafters(load_drafters(draft.split("+"), plain.target, saves=False))
        for draft in arguments.drafts
    ]
    runs, options = {draft: [] for draft in arguments.drafts}, {"max_tokens": arguments.max_tokens}
    for prompt in read_prompts(arguments.prompts):
        given = plain.as_input(prompt.content)
        share_prefill(
            [plain, *runtimes], plain.request(given, SamplingParams(**options)).prompt[:-1]
        )
        streams = [runtime.stream(given, **options) for runtime in (plain, *runtimes)]
        expected, *results = map(collect, interleave(streams, lambda: None))
        for own, result in zip(runs.values(), results, strict=True):
            own.append(Comparison(prompt, expected, result, result == expected))
    reports = {draft: report(own) for draft, own in runs.items()}
    if arguments.json:
        arguments.json.write_text(json.dumps(reports))
    for draft, found in reports.items():
        overall = found["overall"]
        low, high = overall["decode_speedup_95"] or [float("nan")] * 2
        print(
            f"{draft}: {overall['decode_speedup']:.2f}x ({low:.2f} to {high:.2f}), "
            f"{overall['tokens_per_pass']:.2f} tokens a pass, "
            f"{overall['identical']} of {overall['prompts']} identical"
        )
        speedups = ((name, own["decode_speedup"]) for name, own in found["categories"].items())
        print("   ", ", ".join(f"{name} {speedup:.2f}" for name, speedup in speedups if speedup))


if __name__ == "__main__":
    main()
