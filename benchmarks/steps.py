"""Times plain and speculative steps from one thread to all of them. It downloads nothing.

The target and the draft have random weights in the shapes of SmolLM2-1.7B and 135M, and run with
the default planner, lookup and learned. Acceptance is synthetic: see counting.py.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import random_model
from counting import Counting

from draftline.backends.machine import default_threads
from draftline.bench.comparison import interleave
from draftline.engine.results import collect
from draftline.runtime import EngineArgs, Runtime

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"target": (2048, 8192, 24, 32, 32), "draft": (576, 1536, 30, 9, 3)}
TINY = {"target": (256, 512, 8, 4, 2), "draft": (64, 128, 1, 2, 1)}
LLAMA = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
COLUMNS = {
    "Threads": "d",
    "Plain step, ms": ".1f",
    "Speculative step, ms": ".1f",
    "In the target": ".1f",
    "In the draft": ".1f",
    "Elsewhere": ".2f",
    "Tokens a step": ".2f",
    "Decode speed-up": ".2f",
}


class Timed(Counting):
    """Adds up the time of its passes, but for prefill and plain decoding."""

    seconds, is_counted = 0.0, False

    def forward(self, batch, *layers):
        start = time.perf_counter()
        outputs = super().forward(batch, *layers)
        self.seconds += Timed.is_counted * (time.perf_counter() - start)
        return outputs


def counted(stream):
    for chunk in stream:
        Timed.is_counted = False
        yield chunk
        Timed.is_counted = True


def measure(folder, threads, arguments):
    drafts = [folder / "draft", "lookup", "learned"]
    loaded = Runtime.load(
        EngineArgs(folder / "target", draft=drafts, weights=arguments.weights, threads=threads)
    )
    target, drafters = Timed(loaded.target.model, is_draft=False), loaded.engine.drafters
    drafters[0].model = draft = Timed(drafters[0].model, is_draft=True)
    plain, drafting = (loaded.with_drafters(own, model=target) for own in ([], drafters))
    prompt, options = range(arguments.context), {"max_tokens": arguments.tokens}
    streams = plain.stream(prompt, **options), counted(drafting.stream(prompt, **options))
    expected, result = map(collect, interleave(streams, lambda: None))
    assert result == expected
    stats, seconds = result.stats, result.stats.decode_seconds
    parts = seconds, target.seconds, draft.seconds, seconds - target.seconds - draft.seconds
    return (
        threads,
        1e3 / expected.stats.tokens_per_second,
        *(1e3 * part / stats.target_passes for part in parts),
        stats.tokens_per_pass,
        stats.tokens_per_second / expected.stats.tokens_per_second,
    )


def main():
    most = default_threads()
    doublings = sorted({most, *(1 << power for power in range(most.bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=doublings)
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--context", type=int, default=128, help="tokens in the prompt")
    parser.add_argument("--tokens", type=int, default=200, help="in each answer")
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the script")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # for the quantised weights
        for name, shape in (TINY if arguments.tiny else SHAPES).items():
            sizes = dict(zip((*SIZES, "num_key_value_heads"), shape, strict=True))
            random_model.write(LLAMA | sizes, Path(folder, name))
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for threads in arguments.threads:
            cells = map(format, measure(Path(folder), threads, arguments), COLUMNS.values())
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
