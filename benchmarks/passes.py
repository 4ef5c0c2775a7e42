"""The cost of a pass by rows, beside this machine's memory bandwidth and FMA peak.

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

from draftline.backends.model import Rows
from draftline.backends.native.loader import NativeBackend
from draftline.files import ModelFiles
from draftline.measure.environment import hardware

BUFFER_BYTES = 2 << 30
# Ways to read memory, as (streams for each thread, prefetch distance). The fastest is the limit.
PATTERNS = [(1, 0), (1, 2048), (4, 0), (4, 512), (8, 512)]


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
        return self.library.fma_peak(self.threads)


def read_prompt(model, cache, length):
    for first in range(0, length, model.info.prompt_rows):
        tokens = range(first, min(first + model.info.prompt_rows, length))
        model.forward([Rows.chain(cache, tokens)])
        cache.keep(range(len(tokens)))


def seconds_for(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def measure(arguments):
    backend = NativeBackend(arguments.threads)
    model = backend.load(ModelFiles(arguments.model), arguments.weights)
    limits, cache = Limits(backend.threads), model.new_cache()
    read_prompt(model, cache, arguments.context)

    def one_pass(rows):
        model.forward([Rows.chain(cache, range(rows), range(rows))])
        cache.keep([])

    rounds = []
    for _ in range(arguments.rounds):
        this = {"fma": limits.fma_peak()}
        this["prefill"] = seconds_for(read_prompt, model, model.new_cache(), arguments.prefill)
        this |= {pattern: limits.bandwidth(pattern) for pattern in PATTERNS}
        this |= {rows: seconds_for(one_pass, rows) for rows in sorted({1, *arguments.rows})}
        rounds.append(this)

    def typical(figure):
        return median(map(figure, rounds))

    best = max(PATTERNS, key=lambda pattern: typical(lambda it: it[pattern]))
    info = model.info
    # A prompt row stops at the last layer's keys and values, so that layer is not counted.
    prefill_flops = 2 * info.parameters * (1 - 1 / info.layers) * arguments.prefill
    return {
        "format_version": 1,
        "hardware": hardware() | {"kernels": backend.instruction_set, "threads": backend.threads},
        "settings": vars(arguments),
        "model": asdict(info),
        "bandwidth_gb_per_second": typical(lambda it: it[best]) / 1e9,
        "fma_peak_gflops": typical(lambda it: it["fma"]) / 1e9,
        "share_of_bandwidth": typical(lambda it: info.pass_bytes / it[1] / it[best]),
        "prefill_tokens_per_second": typical(lambda it: arguments.prefill / it["prefill"]),
        "prefill_share_of_fma": typical(lambda it: prefill_flops / it["prefill"] / it["fma"]),
        "passes": [
            {
                "rows": rows,
                "ms": typical(lambda it, rows=rows: it[rows] * 1e3),
                "against_one_row": typical(lambda it, rows=rows: it[rows] / it[1]),
            }
            for rows in arguments.rows
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rows", type=int, nargs="+", default=[*range(1, 9), 12, 16])
    parser.add_argument("--context", type=int, default=64, help="tokens before each pass")
    parser.add_argument("--prefill", type=int, default=192, help="tokens in the timed prompt")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    result = measure(arguments)
    if arguments.json:
        return print(json.dumps(result))
    print(
        "limits: {bandwidth_gb_per_second:.1f} GB/s, {fma_peak_gflops:.0f} GFLOP/s\n"
        "one row streams weights at {share_of_bandwidth:.0%} of that bandwidth\n"
        "prefill: {prefill_tokens_per_second:.1f} tokens/s, {prefill_share_of_fma:.0%} of that peak"
        "\nrows       ms  against one row".format(**result)
    )
    for row in result["passes"]:
        print("{rows:4} {ms:8.1f}  {against_one_row:.2f}".format(**row))


if __name__ == "__main__":
    main()
