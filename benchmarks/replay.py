"""Compares drafting policies without the machine's noise.

It replays the answers in a saved `draftline bench --json` result. The real drafters, planner and
engine run, but the target only looks up its recorded token, and time passes on a simulated clock
at the costs in saved `passes.py --json` results. Python's own time is left out.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from draftline import LLM
from draftline.backends.model import COMMITTED, ModelInfo, Output
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter
from draftline.engine.budget import Budget
from draftline.engine.engine import Engine
from draftline.engine.planning.fixed import FixedChain
from draftline.engine.planning.planner import Planner
from draftline.engine.scheduler import Scheduler
from draftline.measure.prompts import read_prompts


class Clock:
    def __init__(self):
        self.now, self.random = 0.0, np.random.default_rng(0)

    def __call__(self):
        return self.now

    def spend(self, costs, rows):
        """Timings vary by 5%, so that the planner has to see through noise as it really does."""
        sizes, times = zip(*((it["rows"], it["ms"] / 1e3) for it in costs["passes"]), strict=True)
        further = max(rows - sizes[-1], 0) / costs["prefill_tokens_per_second"]
        self.now += (np.interp(rows, sizes, times) + further) * self.random.normal(1, 0.05)


class Positions:
    """A cache that knows only where each row lies in the text."""

    nbytes = 0

    def __init__(self):
        self.length, self.rows = 0, []

    def keep(self, path):
        self.truncate(self.length + len(path))

    def truncate(self, length):
        self.length, self.rows = length, []


class RecordedTarget:
    kv_bytes = 0

    def __init__(self, costs, clock):
        self.info, self.costs, self.clock, self.text = ModelInfo(**costs["model"]), costs, clock, []

    def new_cache(self):
        return Positions()

    def forward(self, batch, hidden_layers=()):
        (rows,) = batch
        positions = rows.cache.rows
        for parent in rows.parents:
            positions.append(rows.cache.length if parent == COMMITTED else positions[parent] + 1)
        logits = np.zeros((len(rows.wanted), self.info.vocab_size), np.float32)
        for index, row in enumerate(rows.wanted):
            logits[index, self.text[min(positions[row] + 1, len(self.text) - 1)]] = 1e4
        self.clock.spend(self.costs, len(rows.tokens))
        return [Output(logits, None)]


class PricedDraft:
    kv_bytes = 0

    def __init__(self, model, costs, clock):
        self.info, self.new_cache = model.info, model.new_cache
        self.model, self.costs, self.clock = model, costs, clock

    def forward(self, batch, hidden_layers=()):
        self.clock.spend(self.costs, len(batch[0].tokens))
        return self.model.forward(batch, hidden_layers)


def replay(llm, runs, options, target_costs, draft_costs, length, lookup):
    """The stats of each run. `llm` is the draft model, which lends its tokenizer too."""
    clock = Clock()
    target = RecordedTarget(target_costs, clock)
    drafters = [ModelDrafter("draft", None, PricedDraft(llm._engine.target, draft_costs, clock))]
    drafters += [LookupDrafter()] * lookup
    policy = Planner(target.info, drafters, clock) if length is None else FixedChain(length)
    engine, stats = Engine(target, drafters, policy, clock), []
    llm._scheduler = Scheduler(engine, Budget(engine, 1 << 40, None))
    for prompt, answer in runs:
        llm.clear_cache()
        target.text = prompt + answer
        result = llm.generate(prompt, **options)
        assert result.token_ids == answer
        stats.append(result.stats)
    return stats


def rate(stats):
    return sum(it.decoded_tokens for it in stats) / sum(it.decode_seconds for it in stats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prompts", "bench", "target_costs", "draft_costs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--lengths", type=int, nargs="*", default=range(1, 9))
    arguments = parser.parse_args()
    bench, target_costs, draft_costs = (
        json.loads(path.read_text())
        for path in (arguments.bench, arguments.target_costs, arguments.draft_costs)
    )
    draft = draft_costs["settings"]
    llm = LLM(draft["model"], weights=draft["weights"], draft=None)
    runs = [
        (
            llm._intake.encode_chat([{"role": "user", "content": it.content}], None),
            ran["plain"]["token_ids"],
        )
        for it, ran in zip(read_prompts(arguments.prompts), bench["prompts"], strict=True)
    ]
    options = {name: bench["settings"][name] for name in ("max_tokens", "temperature", "seed")}
    plain = rate(replay(llm, runs, options, target_costs, draft_costs, 0, False))
    print("policy       draft model  with lookup")
    for length in (None, *arguments.lengths):
        rates = [
            rate(replay(llm, runs, options, target_costs, draft_costs, length, lookup)) / plain
            for lookup in (False, True)
        ]
        name = "planner" if length is None else f"chain of {length}"
        print(f"{name:12} {rates[0]:10.3f}x {rates[1]:11.3f}x", flush=True)


if __name__ == "__main__":
    main()
