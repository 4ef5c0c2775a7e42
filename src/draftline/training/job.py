"""One run of `draftline train`: answers, then training, then the saved drafter."""

import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object

from draftline import offline
from draftline.backends import machine
from draftline.backends.heads.eagle import usual_layers
from draftline.backends.torch.loader import TorchBackend, usable_device
from draftline.checkpoint.files import ModelFiles
from draftline.errors import ModelError, UsageError
from draftline.llm import LLM
from draftline.logger import log
from draftline.spec_decode.planner.fixed import FixedChain
from draftline.spec_decode.siblings import share_vocabulary
from draftline.storage import remove_partial_files, writing
from draftline.text.prompts import Prompt
from draftline.text.tokenizer import Tokenizer
from draftline.training.answers import add_answers, stored_answers
from draftline.training.checkpoint import Checkpoint
from draftline.training.distillation import DraftLearner
from draftline.training.eagle import EagleLearner
from draftline.training.examples import Example, Text, common_tokens
from draftline.training.learner import Learner
from draftline.training.loop import Loop
from draftline.training.medusa import MedusaLearner
from draftline.training.states import States
from draftline.training.teacher import Teacher, teacher_of

_ANSWERING_SHARE = 0.5  # of the time, at most
_FEWEST_TEXTS, _SHORTEST_ANSWER, _MAX_HELD_OUT = 4, 2, 48


@dataclass(kw_only=True)
class TrainingJob:
    """The flags of the command."""

    kind: str
    prompts: list[Prompt]
    out: Path
    data: Path | None
    student: str | None
    minutes: float
    epochs: float
    disk_bytes: int
    max_tokens: int
    raw: bool
    target: Mapping[str, Any]
    """Arguments for `LLM`."""

    def run(self, load: Callable[..., LLM]) -> None:
        if (self.out / "config.json").exists():
            raise UsageError(f"{self.out} holds a model already; name another folder, or remove it")
        self._start, self._rows = time.monotonic(), offline.keyed(self.prompts)
        self._accelerator = accelerator = _accelerator(self.target["device"])
        self._data = self.data or self.out / "data"
        for folder in (self.out, self._data):
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
        model, weights, dtype = (self.target[it] for it in ("model", "weights", "dtype"))
        settings = offline.settings_of(model, weights, dtype, self.max_tokens, self.raw)
        self._settings = offline.fingerprint([settings, ModelFiles(model).weights_digest()])
        own = self._data / f"answers-{accelerator.process_index}.jsonl"
        # While it is open, no other run can use the folder.
        with closing(offline.ResultsFile(own, self._settings)) as results:
            self._train(load, results)
        accelerator.end_training()

    def _train(self, load: Callable[..., LLM], results: offline.ResultsFile) -> None:
        accelerator, path = self._accelerator, self.out / "checkpoint.pt"
        job = offline.fingerprint([self.kind, self.student, self._settings, sorted(self._rows)])
        checkpoint, llm = self._checkpoint(path, job), self._target(load)
        teacher = teacher_of(llm, accelerator.device)
        student = self._student(llm) if self.student else None
        states = self._states(llm._engine.target.info.layers)
        if checkpoint:
            log.info("going on from %s", path)
        else:
            self._answer(llm, states, results)
        answers, spent = self._answers(), time.monotonic() - self._start
        checkpoint = checkpoint or Checkpoint(
            job, [it for it in self._rows if it in answers], spent
        )
        texts, held_out = _split(self._texts(llm, checkpoint.keys, answers))

        def example_of(text: Text) -> Example:
            found = states.of(text.tokens.tolist(), llm._engine.target)
            return Example.of(text, found, accelerator.device)

        torch.manual_seed(0)
        learner = student(teacher) if student else self._head(teacher, texts, example_of)
        learner = learner.to(accelerator.device)
        seconds = max(60 * self.minutes - checkpoint.answering_seconds, 15 * self.minutes)
        loop = Loop(accelerator, learner, example_of, texts, held_out, checkpoint, path)
        loop.run(seconds, self.epochs)
        if accelerator.is_main_process:
            learner.save(self.out)
            path.unlink(missing_ok=True)
            log.info("saved; use it with --draft %s", self.out)
        accelerator.wait_for_everyone()
        if not self.data:
            shutil.rmtree(states.folder.parent, ignore_errors=True)

    def _checkpoint(self, path: Path, job: str) -> Checkpoint | None:
        if self._accelerator.is_local_main_process:
            remove_partial_files(self.out)
        found = Checkpoint.read(path, job) if self._accelerator.is_main_process else None
        shared: list[Checkpoint | None] = broadcast_object_list([found])
        return shared[0]

    def _target(self, load: Callable[..., LLM]) -> LLM:
        llm = load(**self._placement())
        if not llm._engine.target.info.supports_rollback:
            raise ModelError(
                f"{llm._files.name} keeps a state that cannot be rewound after a wrong guess, so "
                "no drafter could help it; decode it plainly"
            )
        return llm

    def _states(self, layers: int) -> States:
        """A folder that outlives the run holds what every kind of drafter needs."""
        lower = usual_layers(layers) if self.kind == "eagle3" or self.data else ()
        folder = self._data / f"states-{self._settings}"
        return States(folder, (*lower, layers), self.disk_bytes, self._accelerator.num_processes)

    def _head(
        self, teacher: Teacher, texts: list[Text], example_of: Callable[[Text], Example]
    ) -> Learner:
        vocabulary = torch.from_numpy(common_tokens(texts)).to(self._accelerator.device)
        kind = EagleLearner if self.kind == "eagle3" else MedusaLearner
        return kind(teacher, vocabulary, [example_of(it) for it in texts[:8]])

    def _placement(self) -> dict[str, Any]:
        """Each of several processes has its own target, on its own GPU or share of the cores."""
        processes, device = self._accelerator.num_processes, self._accelerator.device
        if device.type == "cuda":
            return {"device": str(device)} if processes > 1 else {}
        threads = self.target["threads"] or max(machine.default_threads() // processes, 1)
        torch.set_num_threads(threads)
        return {"threads": threads}

    def _student(self, llm: LLM) -> Callable[[Teacher], Learner]:
        files = ModelFiles(self.student or "")
        text = llm._backends.text_files(files)
        if not share_vocabulary(llm._intake.text.tokenizer, Tokenizer(text)):
            raise UsageError(
                f"{files.name} has another tokenizer than the target, so it cannot learn from it; "
                "start from a small model of the target's family"
            )
        backend = TorchBackend("cpu", torch.get_num_threads(), self.target["trust_remote_code"])
        backend.check(files)
        student = backend.load_module(files, "f32")
        return partial(DraftLearner, student=student, files=files, text=text)

    def _answers(self) -> dict[str, list[int]]:
        """Machines need not share a disk."""
        stored = stored_answers(self._data, self._settings).items()
        return dict(gather_object([it for it in stored if it[0] in self._rows]))

    def _answer(self, llm: LLM, states: States, results: offline.ResultsFile) -> None:
        accelerator, done = self._accelerator, self._answers()
        left = [it for it in self._rows.items() if it[0] not in done]
        own = dict(left[accelerator.process_index :: accelerator.num_processes])

        def report(count: int) -> None:
            if accelerator.is_main_process and count % max(len(own) // 50, 8) == 0:
                total = min(len(done) + count * accelerator.num_processes, len(self._rows))
                log.info("%d of %d prompts answered", total, len(self._rows))

        add_answers(
            llm._redrafted([states.watcher()], FixedChain(0)),
            own,
            results,
            max_tokens=self.max_tokens,
            raw=self.raw,
            seconds=60 * self.minutes * _ANSWERING_SHARE,
            on_answer=report,
        )
        accelerator.wait_for_everyone()

    def _texts(self, llm: LLM, keys: list[str], answers: Mapping[str, list[int]]) -> list[Text]:
        if not answers.keys() >= set(keys):
            raise UsageError(
                f"{self._data} lacks answers that the run in {self.out} was using; give the same "
                "--data, or remove checkpoint.pt to start again"
            )
        texts = []
        for key in (it for it in keys if len(answers[it]) >= _SHORTEST_ANSWER):
            prompt = offline.request_for(llm, self._rows[key], {}, self.raw).prompt
            texts.append(Text(np.array([*prompt, *answers[key]], np.int32), len(prompt)))
        if len(texts) < _FEWEST_TEXTS:
            raise UsageError(
                f"only {len(texts)} of the prompts have answers to learn from; give at least "
                f"{_FEWEST_TEXTS}, and thousands for a good drafter"
            )
        return texts


def _split(texts: list[Text]) -> tuple[list[Text], list[Text]]:
    """Into those to train on and those to hold out."""
    held_out = texts[:: max(len(texts) // _MAX_HELD_OUT, 10)][:_MAX_HELD_OUT]
    texts = [it for it in texts if not any(it is other for other in held_out)]
    tokens = sum(len(it.tokens) - it.answer for it in texts)
    log.info(
        "training on %d answers of %d tokens; %d are held out", len(texts), tokens, len(held_out)
    )
    return texts, held_out


def _accelerator(device: str) -> Accelerator:
    gpu = torch.cuda.is_available() and device.startswith(("auto", "cuda"))
    if gpu and device.startswith("cuda:"):
        torch.cuda.set_device(usable_device(device))
    in_hardware = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else in_hardware()
    # One process may take much longer over its answers than another.
    patience = InitProcessGroupKwargs(backend=None, timeout=timedelta(days=1))
    return Accelerator(
        cpu=not gpu, mixed_precision="bf16" if bf16 else "no", kwargs_handlers=[patience]
    )
