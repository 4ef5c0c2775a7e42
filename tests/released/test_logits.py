"""Native logits are the same bits as in the release, for each family and weight format.

A deliberate change of arithmetic records them again: `python tests/released/record.py logits`.
"""

import hashlib
import json
import platform
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support.families import CASES
from support.reference import reference, weights_of
from support.tiny import VOCAB, load, native_logits

HASHES = Path(__file__).with_name("logits.json")
FORMATS = ("stored", "f32", "f16", "bf16", "int8", "w8a8", "int4")
TOKENS = [(position * position + 7 * position) % VOCAB for position in range(80)]
# In "mixed types", the parts of a fused matrix differ.
MODELS = CASES | {"deep": {"num_hidden_layers": 8}, "mixed types": {"attention_bias": True}}
MIXED_TYPES = {"k_proj": torch.bfloat16, "v_proj": torch.float16, "up_proj": torch.bfloat16}


def write_checkpoint(case, folder):
    """NumPy keeps the raw streams of its generators the same in every release."""
    model = reference(MODELS[case])
    for name, parameter in weights_of(model):
        bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(parameter.numel()) >> 48
        values = (bits / 2**17 - 0.25 + ("norm" in name or "scal" in name)).reshape(parameter.shape)
        dtype = MIXED_TYPES.get(name.split(".")[-2]) if case == "mixed types" else None
        parameter.data = torch.from_numpy(values).to(dtype or torch.float32)
    model.save_pretrained(folder)


def hashes_of(folder):
    def digest(weights, *skipped_blocks):
        model = load(folder, weights, max_context=256)  # longrope's short regime
        logits = native_logits(model, TOKENS, skipped_blocks)
        return hashlib.sha256(logits.tobytes()).hexdigest()[:12]

    return " ".join([*map(digest, FORMATS), digest("stored", 0, 3)])


def arithmetic_of(instruction_set):
    """Every set but the portable one fuses multiplies with adds, and they give the same bits."""
    return f"{platform.machine()} {'portable' if instruction_set == 'portable' else 'fused'}"


@pytest.mark.parametrize("case", sorted(json.loads(HASHES.read_text())["x86_64 fused"]))
def test_the_same_bits(case, instruction_set, tmp_path):
    recorded = json.loads(HASHES.read_text()).get(arithmetic_of(instruction_set))
    if recorded is None:
        pytest.skip("no hashes have been recorded for this kind of processor")
    write_checkpoint(case, tmp_path)
    assert hashes_of(tmp_path) == recorded[case]
