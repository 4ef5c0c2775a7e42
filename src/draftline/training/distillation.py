"""Distils a small model towards the target (Zhou et al. 2024), and saves it as it was stored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from draftline.backends.torch.backend import quietly
from draftline.checkpoint.protocol import Checkpoint
from draftline.storage import replacing, writing
from draftline.training import learner
from draftline.training.examples import Example
from draftline.training.learner import Learner, Loss, SoftTargets, Teacher


class DraftLearner(Learner):
    def __init__(self, teacher: Teacher, student: Any, source: Checkpoint) -> None:
        """`source` is where the student came from."""
        super().__init__()
        self.student, self._source = student, source
        stored = source.config.get("dtype", source.config.get("torch_dtype"))
        self._dtype = getattr(torch, stored if stored in ("float16", "bfloat16") else "float32")
        self._size = min(len(student.get_input_embeddings().weight), len(teacher.output))
        self._context = getattr(student.config, "max_position_embeddings", None) or 2**30

    def forward(self, batch: Sequence[Example]) -> Loss:
        logits, best, probabilities, actual = [], [], [], []
        for example in batch:
            tokens = example.tokens[:-1][-self._context :]
            count = min(len(example.tokens) - example.first(self.training), len(tokens))
            known = tokens.where(tokens < self._size, 0)
            logits.append(
                self.student(known[None], use_cache=False).logits[0, -count:, : self._size]
            )
            best.append(example.best_tokens[-count:])
            probabilities.append(example.probabilities[-count:])
            actual.append(example.tokens[-count:])
        everything = torch.arange(self._size).to(tokens)
        targets = SoftTargets(torch.cat(best), torch.cat(probabilities), everything, sampled=False)
        places = torch.arange(sum(map(len, actual))).to(tokens)
        losses = targets.loss_of_logits(torch.cat(logits), places, torch.cat(actual))
        return learner.by_position([losses])

    def optimiser(self) -> torch.optim.Optimizer:
        # A wider model needs smaller steps to keep what it knows.
        rate = 0.08 / self.student.get_input_embeddings().weight.shape[1]
        return torch.optim.AdamW(self.parameters(), rate, betas=(0.9, 0.98), weight_decay=0)

    def save(self, folder: Path) -> None:
        with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            with quietly(), writing(folder):
                self.student.to(self._dtype).save_pretrained(staging)
            paths = [*self._source.tokenizer_files(), *Path(staging).iterdir()]
            for path in sorted(paths, key=lambda path: path.name == "config.json"):
                with replacing(folder / path.name, private=False) as partial:
                    (shutil.move if path.parent == Path(staging) else shutil.copy)(path, partial)
