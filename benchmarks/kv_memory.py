"""KV memory after a long prompt, against what the model's windows need.

The model has gpt-oss-20b's layers, windows and KV heads. All else about it is tiny and random.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psutil

from draftline.runtime import EngineArgs, Runtime

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.families import CASES
from support.tiny import write_family

LAYERS, KV_HEADS, HEAD_DIM, WINDOW = 24, 8, 64, 128
SHAPE = {
    "num_hidden_layers": LAYERS,
    "num_attention_heads": KV_HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "sliding_window": WINDOW,
    "max_position_embeddings": 131_072,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        model = write_family(Path(folder), CASES["gpt-oss"] | SHAPE)
        runtime, memory = Runtime.load(EngineArgs(model, draft=None)), psutil.Process().memory_info
        before = memory().rss
        list(
            runtime.stream([at % 251 for at in range(tokens - 64)], max_tokens=64, ignore_eos=True)
        )
    needed = LAYERS // 2 * (tokens + WINDOW) * KV_HEADS * HEAD_DIM * 4  # keys and values, in f16
    for name, size in ("counted", runtime.budget.used), ("resident", memory().rss - before):
        print(f"{name}: {size / 1e6:.0f} MB, {size / needed:.3f} of the {needed / 1e6:.0f} needed")


if __name__ == "__main__":
    main()
