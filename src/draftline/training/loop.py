"""Takes optimiser steps until the time or the epochs are spent, in any number of processes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator

from draftline.errors import ModelError
from draftline.logger import log
from draftline.training.checkpoint import TrainingState
from draftline.training.examples import Example, Text, batches
from draftline.training.learner import Learner

_WARM_UP_STEPS = 20
_COOLING = 0.6  # the share of the run, at its end, over which the learning rate falls to zero
_REPORTS = 40  # in a run
_CHORE_SHARE = 0.03  # of the time, for saving, and again for trials on held-out text


@dataclass
class Loop:
    accelerator: Accelerator
    learner: Learner
    example_of: Callable[[Text], Example]
    texts: Sequence[Text]
    held_out: Sequence[Text]
    checkpoint: TrainingState
    path: Path

    def run(self, seconds: float, epochs: float) -> None:
        accelerator, state, optimiser = self.accelerator, self.checkpoint, self.learner.optimiser()
        rate, processes = optimiser.param_groups[0]["lr"], accelerator.num_processes
        if state.weights:
            self.learner.load_state_dict(state.weights)
            optimiser.load_state_dict(state.optimiser)
        shared = accelerator.prepare(self.learner)
        next_trial = state.training_seconds + self._evaluate(
            f"at step {state.batches // processes}"
        )
        start, before = time.monotonic() - state.training_seconds, 0.0
        next_save, losses = 0.0, list[float]()
        own = islice(
            batches(self.texts), state.batches + accelerator.process_index, None, processes
        )
        for epoch, batch in own:
            state.training_seconds, step = time.monotonic() - start, state.batches // processes
            # Every process must stop at the same step.
            shares = [state.training_seconds / max(seconds, 1e-9), epoch / epochs]
            share = float(accelerator.gather(torch.tensor(shares, device=accelerator.device)).max())
            if share >= 1 and step:
                break
            if accelerator.is_main_process and state.training_seconds >= next_save:
                next_save = state.training_seconds + max(
                    self._save(optimiser), min(seconds / 20, 60)
                )
            if losses and int(share * _REPORTS) > int(before * _REPORTS):
                loss, losses = sum(losses) / len(losses), []
                self._note(f"{share:.0%} trained: step {step}, epoch {epoch:.1f}, loss {loss:.3f}")
                if state.training_seconds >= next_trial:
                    next_trial = state.training_seconds + self._evaluate(f"at step {step}")
            before = share
            factor = min((step + 1) / _WARM_UP_STEPS, max(1 - share, 0) / _COOLING, 1)
            optimiser.param_groups[0]["lr"] = rate * factor
            torch.manual_seed(state.batches + accelerator.process_index)
            losses.append(self._step(shared, optimiser, batch))
            state.batches += processes
        self._evaluate("at the end")
        if (steps := state.batches // processes) < 5 * _WARM_UP_STEPS:
            self._note(
                f"{steps} steps are few to learn from; give more prompts, --minutes or --epochs"
            )

    def _step(
        self, shared: torch.nn.Module, optimiser: torch.optim.Optimizer, batch: list[Text]
    ) -> float:
        loss = shared.train()([self.example_of(text) for text in batch]).loss
        self.accelerator.backward(loss)
        if not torch.nn.utils.clip_grad_norm_(shared.parameters(), 1).isfinite():
            raise ModelError("the loss is not finite; try --dtype bfloat16, or check the weights")
        optimiser.step()
        optimiser.zero_grad()
        return float(loss.detach())

    def _save(self, optimiser: torch.optim.Optimizer) -> float:
        """Returns the seconds to wait until the next time, as `_evaluate` does."""
        start, state = time.monotonic(), self.checkpoint
        state.weights, state.optimiser = self.learner.state_dict(), optimiser.state_dict()
        state.write(self.path)
        return (time.monotonic() - start) / _CHORE_SHARE

    def _evaluate(self, when: str) -> float:
        start = time.monotonic()
        if self.accelerator.is_main_process:
            groups = (self.held_out[at : at + 4] for at in range(0, len(self.held_out), 4))
            with torch.no_grad():
                hits = [
                    self.learner.eval()([*map(self.example_of, group)]).hits for group in groups
                ]
            counts = torch.stack(hits).sum(0).tolist()
            shares = ", ".join(f"{right / max(tried, 1):.1%}" for right, tried in counts)
            log.info("held-out acceptance by position %s: %s", when, shares)
        return (time.monotonic() - start) / _CHORE_SHARE

    def _note(self, text: str) -> None:
        if self.accelerator.is_main_process:
            log.info("%s", text)
