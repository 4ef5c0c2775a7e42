"""The perplexity of each weight format on the same text.

`nearest4` is the yardstick for int4: plain round-to-nearest in blocks of 32, with the largest
weight on level -8. It runs with unrounded inputs, and keeps its embedding unrounded too.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from draftline.backends.model import SequenceInput
from draftline.backends.native.backend import NativeBackend
from draftline.checkpoint.registry import open_checkpoint
from draftline.sampling.logprobs import logprob_of
from draftline.text.encoding import read_text

FORMATS = ["stored", "int8", "w8a8", "int4", "nearest4"]


def round_to_nearest(matrix):
    blocks = matrix.reshape(-1, 32)
    extreme = np.take_along_axis(blocks, abs(blocks).argmax(1, keepdims=True), 1)
    scale = (extreme / -8).astype(np.float16).astype(np.float32)
    levels = np.divide(blocks, scale, out=np.zeros_like(blocks), where=scale != 0)
    return (levels.round().clip(-8, 7) * scale).reshape(matrix.shape)


def load(checkpoint, weights):
    if weights != "nearest4":
        return NativeBackend().load(checkpoint, weights)
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: tensor.read_f32() for name, tensor in checkpoint.tensors().left.items()}
        for name in tensors:
            if name.endswith("proj.weight"):
                tensors[name] = round_to_nearest(tensors[name])
        save_file(tensors, Path(folder, "model.safetensors"))
        del tensors
        Path(folder, "config.json").write_text(json.dumps(checkpoint.config.values))
        return NativeBackend().load(open_checkpoint(folder))


def losses(model, tokens, window):
    for first in range(0, len(tokens) - 1, window):
        text = tokens[first : first + window + 1]
        (output,) = model.forward(
            [SequenceInput.chain(model.new_cache(), text[:-1], range(len(text) - 1))]
        )
        for token, logits in zip(text[1:], output.logits, strict=True):
            yield -logprob_of(token, logits, 0).logprob


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--window", type=int, default=512)
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    tokens = checkpoint.tokenizer.encode(read_text(arguments.text))[: arguments.tokens + 1]
    print("weights   perplexity  against the first, with standard error")
    first = None
    for weights in arguments.weights:
        loss = np.fromiter(losses(load(checkpoint, weights), tokens, arguments.window), float)
        first = loss if first is None else first
        change, error = np.expm1((loss - first).mean()), (loss - first).std() / len(loss) ** 0.5
        print(f"{weights:9} {np.exp(loss.mean()):10.3f}  {change:+.2%} ± {error:.2%}", flush=True)


if __name__ == "__main__":
    main()
