"""The cost of a pass and of a prefill, against another installation from 2c96b27 on.

Each runs in its own process. They take turns, and a ratio is the median over rounds.
"""

import argparse
import json
from statistics import median

from releases import ask, workers

WORKER = """
import json, sys, time
from draftline.backends.model import SequenceInput, prefill
from draftline.backends.native.backend import NativeBackend
from draftline.checkpoint.registry import open_checkpoint
model = NativeBackend().load(open_checkpoint(sys.argv[1]), sys.argv[2])
prefill(cache := model.new_cache(), model, range(64))
for line in sys.stdin:
    (kind, tokens), start = json.loads(line), time.perf_counter()
    if kind == "prefill":
        prefill(model.new_cache(), model, range(tokens))
    else:
        model.forward([SequenceInput.chain(cache, range(tokens), range(tokens))])
        cache.keep([])
    print(1e3 * (time.perf_counter() - start), flush=True)
"""


def compare(arguments, model, weights):
    jobs = [("pass", rows, arguments.rounds) for rows in arguments.rows]
    jobs += [("prefill", tokens, arguments.prefill_rounds) for tokens in arguments.prefill]
    with workers([arguments.python], WORKER, model, weights) as (other, this):
        for kind, tokens, rounds in jobs:
            order, times = [other, this], {other: [], this: []}
            for _ in range(rounds):
                for worker in order:
                    times[worker].append(ask(worker, [kind, tokens]))
                order.reverse()
            ratio = median(then / now for then, now in zip(*times.values(), strict=True))
            figures = {"other": median(times[other]), "this": median(times[this]), "ratio": ratio}
            yield {"model": model, "weights": weights, "kind": kind, "tokens": tokens} | figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("python", help="the other installation's interpreter")
    add("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-1.7B-Instruct"])
    add("--weights", nargs="+", default=["stored"])
    add("--rows", type=int, nargs="*", default=[1, 4, 6, 8], help="tokens in a pass")
    add("--prefill", type=int, nargs="*", default=[96], help="tokens in a prompt")
    add("--rounds", type=int, default=21)
    add("--prefill-rounds", type=int, default=5)
    add("--json", action="store_true", help="a line for each figure")
    arguments = parser.parse_args()
    line = "{kind:>9} of {tokens:4}: {other:8.1f} ms there, {this:8.1f} here, {ratio:.2f}x"
    for model in arguments.models:
        for weights in arguments.weights:
            if not arguments.json:
                print(model, weights)
            for row in compare(arguments, model, weights):
                print(json.dumps(row) if arguments.json else line.format(**row), flush=True)


if __name__ == "__main__":
    main()
