"""A pass on two cores, of which one is slowed, beside a pass on each core alone.

A real-time process takes the slow core for a few microseconds at a time, so this needs Linux and
the right to use SCHED_FIFO.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from draftline.backends.model import SequenceInput, prefill
from draftline.backends.native.backend import NativeBackend
from draftline.checkpoint.registry import open_checkpoint

THIEF = """
import os, sys, time
os.sched_setaffinity(0, [int(sys.argv[1])])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print(flush=True)
parent = os.getppid()
while os.getppid() == parent:
    time.sleep(40e-6)
    end = time.perf_counter() + float(sys.argv[2]) / 1e6
    while time.perf_counter() < end:
        pass
"""


def timer(arguments, caller, worker=None):
    """Returns a function that times a pass with the threads on those CPUs."""
    os.sched_setaffinity(0, [caller if worker is None else worker])  # the pool's threads inherit it
    model = NativeBackend(1 if worker is None else 2).load(
        open_checkpoint(arguments.model), arguments.weights
    )
    prefill(cache := model.new_cache(), model, range(arguments.context))

    def seconds(tokens):
        os.sched_setaffinity(0, [caller])
        start = time.perf_counter()
        model.forward([SequenceInput.chain(cache, range(tokens), [tokens - 1])])
        cache.keep([])
        return time.perf_counter() - start

    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="stored")
    parser.add_argument("--context", type=int, default=64, help="tokens before the pass")
    parser.add_argument("--stolen", default="10", help="microseconds at a time")
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    fast, slow = sorted(os.sched_getaffinity(0))[:2]
    places = {
        "fast": [fast],
        "slow": [slow],
        "slow worker": [fast, slow],
        "slow caller": [slow, fast],
    }
    timers = {name: timer(arguments, *cpus) for name, cpus in places.items()}
    command = [sys.executable, "-c", THIEF, str(slow), arguments.stolen]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as thief:
        if not thief.stdout.readline():
            sys.exit("cannot slow a core; run this as root")
        try:
            for tokens in (1, 6, 64):
                rounds = [
                    [each(tokens) for each in timers.values()] for _ in range(arguments.rounds)
                ]
                speeds = [median(row[0] / row[at] for row in rounds) for at in range(len(timers))]
                figures = (
                    f"{name} {speed:.2f}" for name, speed in zip(timers, speeds, strict=True)
                )
                print(f"speed in a pass of {tokens}:", ", ".join(figures), flush=True)
        finally:
            thief.kill()


if __name__ == "__main__":
    main()
