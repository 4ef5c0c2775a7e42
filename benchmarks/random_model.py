"""Writes bf16 weights of a config's real shapes, for timing a family that is not at hand.

The values are one random run, repeated, so the model says nothing. Its tokens are numbers.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from draftline.checkpoint.config import Config
from draftline.models.registry import read_spec
from draftline.models.spec import Weight, parts_of

RUN = 1_000_003  # a prime, so that no two rows are alike


def write(config, folder):
    spec, header, size = read_spec(Config(str(folder), config)), {}, 0
    for weight in dict.fromkeys(parts_of(spec, Weight)):
        if not (spec.tied and weight == spec.output):
            span = [size, size := size + 2 * math.prod(weight.shape)]
            header[weight.name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
    values = np.random.default_rng(0).normal(0, 0.02, RUN).astype(np.float32)
    run, text = (values.view(np.uint32) >> 16).astype("<u2").tobytes(), json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = WordLevel({str(token): token for token in range(config["vocab_size"])}, "0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size, len(run)):
            file.write(run[: size - done])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write(json.loads(arguments.config.read_text()), arguments.folder)
