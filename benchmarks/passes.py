"""The cost of a pass by tokens, beside this machine's memory bandwidth and FMA peak.

Limits and passes alternate, and each ratio is the median over rounds of that round's ratio.
"""

import argparse
import ctypes
import json
import os
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median

from draftline.backends.model import SequenceInput, prefill
from draftline.backends.native.backend import NativeBackend
from draftline.bench.environment import hardware
from draftline.checkpoint.registry import open_checkpoint

BUFFER_BYTES = 2 << 30
# Ways to read memory: streams for each thread, and prefetch distances into L1 and L2.
# The fastest is the limit.
PATTERNS = [(1, 0, 0), (1, 2048, 0), (4, 0, 0), (4, 512, 0), (8, 512, 0), (4, 384, 4096)]


class Limits:
    def __init__(self, threads):
        with tempfile.TemporaryDirectory() as folder:
            library, source = f"{folder}/limits.so", Path(__file__).with_name("limits.cpp")
            native = "-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"
            flags = ["-std=c++17", "-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, *flags, "-pthread", source, "-o", library], check=True)
            self.library = ctypes.CDLL(library)
        self.library.allocate.restype = ctypes.c_void_p
        self.library.bandwidth.restype = self.library.fma_peak.restype = ctypes.c_double
        self.threads, self.size = threads, ctypes.c_size_t(BUFFER_BYTES)
        self.memory = ctypes.c_void_p(self.library.allocate(self.size))
        if not self.memory:
            raise SystemExit("measuring bandwidth needs 2 GiB of free memory")

    def bandwidth(self, pattern):
        return self.library.bandwidth(self.memory, self.size, self.threads, *pattern)

    def fma_peak(self):
        """The first run after other work reads about a tenth low, which would flatter us."""
        return max(self.library.fma_peak(self.threads) for _ in range(3))


def prefilled(model, length):
    prefill(cache := model.new_cache(), model, range(length))
    return cache


def one_pass(model, cache, rows):
    model.forward([SequenceInput.chain(cache, range(rows), range(rows))])
    cache.keep([])


def seconds_for(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def measure(arguments):
    """A result for each model, in each weight format."""
    backend = NativeBackend(arguments.threads)
    models = {
        (model, weights): backend.load(open_checkpoint(model), weights)
        for model in arguments.model
        for weights in arguments.weights
    }
    caches = {name: prefilled(model, arguments.context) for name, model in models.items()}
    limits, rounds = Limits(backend.threads), {name: [] for name in models}
    for _ in range(arguments.rounds):
        for name, model in models.items():
            this = {"fma": limits.fma_peak()}
            this["prefill"] = seconds_for(prefilled, model, arguments.prefill)
            this |= {pattern: limits.bandwidth(pattern) for pattern in PATTERNS}
            for rows in sorted({1, *arguments.rows}):
                this[rows] = seconds_for(one_pass, model, caches[name], rows)
            rounds[name].append(this)
            this["first"] = next(iter(rounds.values()))[-1]
    machine = hardware() | {"kernels": backend.instruction_set, "threads": backend.threads}
    return [
        {"format_version": 1, "hardware": machine}
        | {"settings": vars(arguments) | {"model": name[0], "weights": name[1]}}
        | summarise(model.info, rounds[name], arguments)
        for name, model in models.items()
    ]


def summarise(info, rounds, arguments):
    def typical(figure):
        return median(map(figure, rounds))

    best = max(PATTERNS, key=lambda pattern: typical(lambda run: run[pattern]))
    # A prefill token stops at the last layer's keys and values, so that layer is not counted.
    prefill_flops = 2 * info.parameters * (1 - 1 / info.layers) * arguments.prefill
    return {
        "model": asdict(info),
        "bandwidth_gb_per_second": typical(lambda run: run[best]) / 1e9,
        "fma_peak_gflops": typical(lambda run: run["fma"]) / 1e9,
        "share_of_bandwidth": typical(lambda run: info.pass_bytes / run[1] / run[best]),
        "prefill_tokens_per_second": typical(lambda run: arguments.prefill / run["prefill"]),
        "prefill_share_of_fma": typical(lambda run: prefill_flops / run["prefill"] / run["fma"]),
        "prefill_against_first": typical(lambda run: run["first"]["prefill"] / run["prefill"]),
        "passes": [
            {
                "rows": rows,
                "ms": typical(lambda run, rows=rows: run[rows] * 1e3),
                "against_one_row": typical(lambda run, rows=rows: run[rows] / run[1]),
                "against_first": typical(lambda run, rows=rows: run["first"][rows] / run[rows]),
            }
            for rows in arguments.rows
        ],
    }


def show(result):
    print(
        "{settings[model]}, {settings[weights]}: {model[own_bytes]:,} bytes\n"
        "limits of {bandwidth_gb_per_second:.1f} GB/s and "
        "{fma_peak_gflops:.0f} GFLOP/s\n"
        "one token streams weights at {share_of_bandwidth:.0%} of that bandwidth\n"
        "prefill: {prefill_tokens_per_second:.1f} tokens/s, {prefill_share_of_fma:.0%} of that "
        "peak, {prefill_against_first:.2f} times the first one's\n"
        "tokens     ms  against one  speed against the first".format(**result)
    )
    for row in result["passes"]:
        print("{rows:6} {ms:6.1f}  {against_one_row:11.2f}  {against_first:.2f}".format(**row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["HuggingFaceTB/SmolLM2-1.7B-Instruct"])
    parser.add_argument("--weights", nargs="+", default=["stored"], help="all take turns")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rows", type=int, nargs="+", default=[*range(1, 9), 12, 16])
    parser.add_argument("--context", type=int, default=64, help="tokens before each pass")
    parser.add_argument("--prefill", type=int, default=192, help="tokens in the timed prompt")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="a line for each format")
    arguments = parser.parse_args()
    for result in measure(arguments):
        if arguments.json:
            print(json.dumps(result))
        else:
            show(result)


if __name__ == "__main__":
    main()
