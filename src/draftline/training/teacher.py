"""The target, as far as a learner needs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftline.backends.native.model import NativeModel
from draftline.llm import LLM


@dataclass(frozen=True)
class Teacher:
    name: str
    config: Mapping[str, Any]
    layers: int
    context_length: int
    embedding: Tensor
    output: Tensor


def teacher_of(llm: LLM, device: torch.device) -> Teacher:
    target: Any = llm._engine.target
    if isinstance(target, NativeModel):
        stacks = target.layout.embedding, target.layout.output
        read = {it: torch.from_numpy(it.parts[0].read_f32()) for it in stacks}
        tables = [read[it] for it in stacks]
    else:
        tables = target.network.tables()
    info, files = target.info, llm._files
    embedding, output = (it[: info.vocab_size].to(device) for it in tables)
    return Teacher(files.name, files.config, info.layers, info.context_length, embedding, output)
