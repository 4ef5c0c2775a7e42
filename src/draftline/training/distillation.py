"""Distils a small model towards the target (Zhou et al. 2024), and saves it as it was stored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from draftline.backends.torch.loader import quietly
from draftline.checkpoint.files import ModelFiles
from draftline.storage import replacing, writing
from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Graded, Learner, Lessons
from draftline.training.teacher import Teacher

_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class DraftLearner(Learner):
    def __init__(self, teacher: Teacher, student: Any, files: ModelFiles, text: ModelFiles) -> None:
        """`text` holds the student's tokenizer."""
        super().__init__()
        self.student, self._text = student, text
        stored = files.config.get("dtype", files.config.get("torch_dtype"))
        self._dtype = getattr(torch, stored if stored in ("float16", "bfloat16") else "float32")
        self._size = min(len(student.get_input_embeddings().weight), len(teacher.output))
        self._output = teacher.output[: self._size].float()
        self._context = getattr(student.config, "max_position_embeddings", None) or 2**30

    def forward(self, batch: Sequence[Example]) -> Graded:
        logits, final, actual = [], [], []
        for it in batch:
            tokens = it.tokens[:-1][-self._context :]
            rows = min(len(it.tokens) - it.answer, len(tokens))
            known = tokens.where(tokens < self._size, 0)
            logits.append(
                self.student(known[None], use_cache=False).logits[0, -rows:, : self._size]
            )
            final.append(it.states[-1, -rows:])
            actual.append(it.tokens[-rows:])
        everything, states = torch.arange(self._size).to(tokens), torch.cat(final)
        lessons = Lessons(states, self._output, everything, sampled=False)
        places = torch.arange(len(states)).to(tokens)
        graded = lessons.grade_logits(torch.cat(logits), places, torch.cat(actual))
        return learner.by_position([graded])

    def optimiser(self) -> torch.optim.Optimizer:
        # A wider model needs smaller steps to keep what it knows.
        rate = 0.08 / self.student.get_input_embeddings().weight.shape[1]
        return torch.optim.AdamW(self.parameters(), rate, betas=(0.9, 0.98), weight_decay=0)

    def save(self, folder: Path) -> None:
        with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            with quietly(), writing(folder):
                self.student.to(self._dtype).save_pretrained(staging)
            paths = [*filter(None, map(self._text.find, _TEXT_FILES)), *Path(staging).iterdir()]
            for path in sorted(paths, key=lambda it: it.name == "config.json"):
                with replacing(folder / path.name) as partial:
                    (shutil.move if path.parent == Path(staging) else shutil.copy)(path, partial)
