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

from draftline.backends import machine
from draftline.backends.cache.hashed_text import shared_length
from draftline.backends.selection import Target
from draftline.backends.torch.backend import TorchBackend, usable_device
from draftline.batch.keys import fingerprint, keyed, prompt_settings, settings_of
from draftline.batch.results import ResultsFile
from draftline.batch.rows import request_for
from draftline.checkpoint.files import split_revision
from draftline.checkpoint.registry import open_checkpoint
from draftline.errors import ModelError, UsageError
from draftline.logger import log
from draftline.models.heads.eagle import usual_layers
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime
from draftline.spec_decode.planner.policy import FixedChain
from draftline.spec_decode.registry import load_drafter
from draftline.spec_decode.siblings import share_vocabulary
from draftline.storage import writing
from draftline.training.answers import add_answers, stored_answers
from draftline.training.checkpoint import TrainingState
from draftline.training.distillation import DraftLearner
from draftline.training.eagle import EagleLearner
from draftline.training.early_exit import ExitLearner
from draftline.training.examples import Example, Text, common_tokens
from draftline.training.learner import Learner, Teacher, sampled_states
from draftline.training.loop import Loop
from draftline.training.medusa import MedusaLearner
from draftline.training.states import States
from draftline.training.subspace import width_for

_ANSWERING_SHARE = 0.5  # of the time, at most
_FEWEST_TEXTS, _SHORTEST_ANSWER, _MAX_HELD_OUT = 4, 2, 48
_HEADS: Mapping[str, type[EagleLearner | MedusaLearner]] = {
    "eagle3": EagleLearner,
    "medusa": MedusaLearner,
    "exit": ExitLearner,
}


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
    """Arguments for `EngineArgs`."""

    def run(self, load: Callable[..., Runtime]) -> None:
        if (self.out / "config.json").exists():
            raise UsageError(f"{self.out} holds a model already; name another folder, or remove it")
        self._start, self._rows = time.monotonic(), keyed(self.prompts)
        self._accelerator = accelerator = _accelerator(self.target["device"])
        self._data = self.data or self.out / "data"
        for folder, mode in ((self.out, 0o777), (self._data, 0o700)):
            with writing(folder):
                folder.mkdir(mode, parents=True, exist_ok=True)
        model, revision = split_revision(self.target["model"], self.target["revision"])
        weights, dtype = self.target["weights"], self.target["dtype"]
        settings = settings_of(model, weights, dtype, self.max_tokens, self.raw)
        settings |= prompt_settings(self.target["chat_template"], self.target["thinking"])
        checkpoint = open_checkpoint(model, revision=revision, lora=self.target["lora"])
        # Data that was begun under the sampled digest stays under it.
        self._settings = fingerprint([settings, checkpoint.weights_digest(sampled=True)])
        if not stored_answers(self._data, self._settings):
            self._settings = fingerprint([settings, checkpoint.weights_digest()])
        own = self._data / f"answers-{accelerator.process_index}.jsonl"
        # While it is open, no other run can use the folder.
        with closing(ResultsFile(own)) as results:
            results.use_settings(self._settings)
            self._train(load, results)
        accelerator.end_training()

    def _train(self, load: Callable[..., Runtime], results: ResultsFile) -> None:
        accelerator, path = self._accelerator, self.out / "checkpoint.pt"
        job = fingerprint([self.kind, self.student, self._settings, sorted(self._rows)])
        checkpoint, runtime = self._checkpoint(path, job), self._target(load)
        teacher = Teacher.of(runtime.target, accelerator.device)
        student = self._student(runtime) if self.student else None
        states = self._states(runtime.target)
        if checkpoint:
            log.info("going on from %s", path)
        else:
            self._answer(runtime, states, results)
        answers, spent = self._answers(), time.monotonic() - self._start
        keys = checkpoint.keys if checkpoint else [key for key in self._rows if key in answers]
        texts, held_out = _split(self._texts(runtime, keys, answers))
        size = runtime.target.model.info.hidden_size
        width = width_for(sum(len(text.tokens) - text.start for text in texts), size)
        checkpoint = checkpoint or TrainingState(job, keys, spent, width)

        def example_of(text: Text) -> Example:
            return Example.of(text, states.of(text.tokens.tolist()), accelerator.device)

        torch.manual_seed(0)
        learner = (
            student(teacher)
            if student
            else self._head(teacher, texts, example_of, checkpoint.width or size)
        )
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

    def _checkpoint(self, path: Path, job: str) -> TrainingState | None:
        found = TrainingState.read(path, job) if self._accelerator.is_main_process else None
        shared: list[TrainingState | None] = broadcast_object_list([found])
        return shared[0]

    def _target(self, load: Callable[..., Runtime]) -> Runtime:
        runtime = load(self._placement())
        if not runtime.target.model.info.supports_rollback:
            raise ModelError(
                f"{runtime.target.checkpoint.name} keeps a state that cannot be rewound after a "
                "wrong guess, so no drafter could help it; decode it plainly"
            )
        if self.kind == "exit":
            load_drafter("exit:1", runtime.target)  # which says why a model cannot exit early
        return runtime

    def _states(self, target: Target) -> States:
        """A folder that outlives the run holds what every kind of drafter needs."""
        layers, folder = target.model.info.layers, self._data / f"states-{self._settings}"
        needed = {"eagle3": 3, "exit": 1}.get(self.kind, 0)
        lower = usual_layers(layers)[: None if self.data else needed]
        return States(
            folder, target, (*lower, layers), self.disk_bytes, self._accelerator.num_processes
        )

    def _head(
        self, teacher: Teacher, texts: list[Text], example_of: Callable[[Text], Example], width: int
    ) -> Learner:
        vocabulary = torch.from_numpy(common_tokens(texts, len(teacher.output)))
        sample = sampled_states(map(example_of, texts))
        return _HEADS[self.kind](teacher, vocabulary.to(self._accelerator.device), sample, width)

    def _placement(self) -> dict[str, Any]:
        """Each of several processes has its own target, on its own GPU or share of the cores."""
        processes, device = self._accelerator.num_processes, self._accelerator.device
        if device.type == "cuda":
            return {"device": str(device)} if processes > 1 else {}
        threads = self.target["threads"] or max(machine.default_threads() // processes, 1)
        torch.set_num_threads(threads)
        return {"threads": threads}

    def _student(self, runtime: Runtime) -> Callable[[Teacher], Learner]:
        source = runtime.target.selector.open(self.student)
        if not share_vocabulary(runtime.inputs.tokenizer, source.tokenizer):
            raise UsageError(
                f"{source.name} has another tokenizer than the target, so it cannot learn from it; "
                "start from a small model of the target's family"
            )
        backend = TorchBackend("cpu", torch.get_num_threads(), self.target["trust_remote_code"])
        backend.check(source)
        student = backend.load_module(source, "f32")
        return partial(DraftLearner, student=student, source=source)

    def _answers(self) -> dict[str, list[int]]:
        """Machines need not share a disk."""
        stored = stored_answers(self._data, self._settings).items()
        return dict(gather_object([pair for pair in stored if pair[0] in self._rows]))

    def _answer(self, runtime: Runtime, states: States, results: ResultsFile) -> None:
        accelerator, done = self._accelerator, self._answers()
        left = [pair for pair in self._rows.items() if pair[0] not in done]
        own = dict(left[accelerator.process_index :: accelerator.num_processes])

        def report(count: int) -> None:
            if accelerator.is_main_process and count % max(len(own) // 50, 8) == 0:
                total = min(len(done) + count * accelerator.num_processes, len(self._rows))
                log.info("%d of %d prompts answered", total, len(self._rows))

        add_answers(
            runtime.with_drafters([states.recorder()], FixedChain(0)),
            own,
            results,
            max_tokens=self.max_tokens,
            raw=self.raw,
            seconds=60 * self.minutes * _ANSWERING_SHARE,
            on_answer=report,
        )
        accelerator.wait_for_everyone()

    def _texts(
        self, runtime: Runtime, keys: list[str], answers: Mapping[str, list[int]]
    ) -> list[Text]:
        if not answers.keys() >= set(keys):
            raise UsageError(
                f"{self._data} lacks answers that the run in {self.out} was using; give the same "
                "--data, or remove checkpoint.pt to start again"
            )
        prompts = {
            key: request_for(runtime, self._rows[key], {}, self.raw).prompt
            for key in keys
            if len(answers[key]) >= _SHORTEST_ANSWER
        }
        if len(prompts) < _FEWEST_TEXTS:
            raise UsageError(
                f"only {len(prompts)} of the prompts have answers to learn from; give at least "
                f"{_FEWEST_TEXTS}, and thousands for a good drafter"
            )
        start = shared_length(min(prompts.values()), max(prompts.values()))
        return [
            Text(np.array([*prompt, *answers[key]], np.int32), len(prompt), start)
            for key, prompt in prompts.items()
        ]


def _split(texts: list[Text]) -> tuple[list[Text], list[Text]]:
    """Into those to train on and those to hold out."""
    held_out = texts[:: max(len(texts) // _MAX_HELD_OUT, 10)][:_MAX_HELD_OUT]
    texts = [text for text in texts if not any(text is other for other in held_out)]
    tokens = sum(len(text.tokens) - text.answer for text in texts)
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
