"""The perplexity of one model in several formats, on the same text.

A format is one of `--weights`, or a GGUF file's type such as `Q4_K_M`. `llama:Q4_K_M` runs that
file on llama.cpp, with a window of at most 512 tokens.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from gguf_export import export
from llama_api import Llama

from draftline.backends.model import SequenceInput
from draftline.backends.native.backend import NativeBackend
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.logprobs import logprob_of
from draftline.text.encoding import read_text


def load(arguments, name):
    """Returns a function from tokens to their logits, and the size of the weights."""
    backend = NativeBackend()
    if name in backend.weight_formats:
        model = backend.load(open_checkpoint(arguments.model), name)
    else:
        path = export(arguments.model, name.removeprefix("llama:"), arguments.gguf_folder)
        if name.startswith("llama:"):
            return Llama(path, backend.threads).logits, path.stat().st_size
        model = backend.load(open_checkpoint(path))

    def logits(tokens):
        sequence = SequenceInput.chain(model.new_cache(), tokens, range(len(tokens)))
        return model.forward([sequence])[0].logits

    return logits, model.info.own_bytes


def losses(logits, tokens, window):
    for first in range(0, len(tokens) - 1, window):
        text = tokens[first : first + window + 1]
        for token, row in zip(text[1:], logits(text[:-1]), strict=True):
            yield -logprob_of(token, row, 0).logprob


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", default=["stored", "int8", "w8a8", "int4"])
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--gguf-folder", type=Path, default=Path("build/gguf"))
    parser.add_argument("--json", action="store_true", help="a line for each format")
    arguments = parser.parse_args()
    tokenizer = open_checkpoint(arguments.model).tokenizer
    tokens = tokenizer.encode(read_text(arguments.text))[: arguments.tokens + 1]
    if not arguments.json:
        print("weights           MB  perplexity  against the first, with standard error")
    first = None
    for name in arguments.weights:
        logits, size = load(arguments, name)
        loss = np.fromiter(losses(logits, tokens, arguments.window), float)
        del logits
        if arguments.json:
            print(json.dumps({"weights": name, "bytes": size, "perplexity": np.exp(loss.mean())}))
            continue
        first = loss if first is None else first
        change, error = np.expm1((loss - first).mean()), (loss - first).std() / len(loss) ** 0.5
        figures = f"{size / 1e6:6.0f} {np.exp(loss.mean()):11.3f}  {change:+.2%} ± {error:.2%}"
        print(f"{name:13} {figures}", flush=True)


if __name__ == "__main__":
    main()
