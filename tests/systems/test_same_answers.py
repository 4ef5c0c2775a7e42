"""Every system gives Linux's tokens and logprobs, bit for bit.

Run on Linux with a folder's name, this writes there what the tests then compare with. They find
the folder through DRAFTLINE_REFERENCE.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from draftline import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ["safetensors", "int4", "gguf"]
QUESTION = "Summarise this, in French: " + "Tides rise twice a day because the Moon pulls. " * 30
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.9, "seed": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1},
]


def answers(case, folder):
    model = next(folder.glob("*Q4_K_M.gguf")) if case == "gguf" else MODEL
    llm = LLM(model, draft="lookup", **({"weights": case} if case == "int4" else {}))
    chat = [{"role": "user", "content": QUESTION}]
    results = [llm.chat(chat, max_tokens=48, logprobs=3, **options) for options in OPTIONS]
    return json.dumps([[result.token_ids, result.text, result.logprobs] for result in results])


@pytest.mark.skipif("DRAFTLINE_REFERENCE" not in os.environ, reason="nothing to compare with")
@pytest.mark.parametrize("case", CASES)
def test_the_same_tokens_and_logprobs(case):
    folder = Path(os.environ["DRAFTLINE_REFERENCE"])
    assert json.loads(answers(case, folder)) == json.loads((folder / f"{case}.json").read_text())


if __name__ == "__main__":
    for case in CASES:
        Path(sys.argv[1], f"{case}.json").write_text(answers(case, Path(sys.argv[1])))
