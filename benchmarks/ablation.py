"""What each of the planner's mechanisms earns, by replay on a simulated clock.

The engine, the planner and lookup are the real ones, and take the processor time that they use.
The target replays its recorded answers. The draft model's logits are real, and computed once.
Passes of both cost what they do on the machines of docs/performance.md, with noise.

    draftline batch FILE -o greedy.jsonl --max-tokens 128
    draftline batch FILE -o sampled.jsonl --max-tokens 128 --temperature 0.8 --seed 1
    python benchmarks/ablation.py FILE greedy.jsonl sampled.jsonl LOCALITY=0 JUMP_SHARE=0,JUMP_STD=0

Each further argument changes some of spec_decode/planner/constants.py.
"""

import argparse
import json
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from draftline.backends.cache.hashed_text import shared_length
from draftline.backends.model import COMMITTED, Output, SequenceInput
from draftline.engine.results import total
from draftline.engine.streams import as_completed
from draftline.prompts.rows import read_prompts
from draftline.runtime import EngineArgs, Runtime
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.drafters.draft_model import ModelDrafter
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.planner import constants

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 96)
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.8, "seed": 1}}


@dataclass(frozen=True)
class Costs:
    one_token: float  # seconds
    relative: tuple[float, ...]  # for each of SIZES
    per_context_token: float = 0
    attention_knee: float = 5.5  # tokens of a sequence, past which arithmetic bounds attention

    def seconds(self, batch):
        tokens = sum(len(seq.tokens) for seq in batch)
        attended = sum(
            seq.cache.length * max(len(seq.tokens) / self.attention_knee, 1) for seq in batch
        )
        products = np.interp(tokens, SIZES, self.relative) * max(tokens / SIZES[-1], 1)
        return self.one_token * products + self.per_context_token * attended


BF16 = Costs(0.080, (1, 1.02, 1.03, 1.12, 1.28, 1.52, 2.10, 2.99, 4.07, 22.2), 6e-6)
INT8 = Costs(0.038, (1, 1.04, 1.26, 1.54, 1.84, 2.18, 2.90, 4.47, 5.64, 30.8), 6e-6)
INT4 = Costs(0.025, (1, 1.13, 1.40, 1.72, 2.03, 2.43, 3.36, 4.86, 6.60, 33.4), 6e-6)
AVX512 = Costs(0.129, (1, 1, 1, 1, 1, 1, 1.04, 1.35, 1.81, 10.6), 12e-6)
SMALL = Costs(0.012, (1, 1.05, 1.12, 1.2, 1.3, 1.45, 1.9, 2.7, 3.5, 14), 7e-7)
DRAFT = Costs(0.0055, (1, 1.04, 1.2, 1.4, 1.6, 1.9, 2.4, 3.5, 4.4, 19), 7e-7)
FLAT = Costs(0.008, (1, 1, 1, 1.01, 1.01, 1.01, 1.02, 1.03, 1.04, 1.25))


@dataclass(frozen=True)
class Workload:
    target: Costs = BF16
    draft: Costs | None = DRAFT
    sampling: tuple[str, ...] = ("greedy",)
    clients: int = 1
    max_tokens: int = 128
    prompt_tokens: range = range(10**6)
    padding: int = 0  # tokens added to every second prompt
    wrong: float = 0  # the share of places where the draft is as sure as ever, of other tokens
    lookup: bool = True
    prediction: bool = False  # the answer is given, with every twentieth token changed
    busy: bool = False  # a neighbour comes and goes
    cold: bool = False  # each request has a new planner, as in `draftline generate`


WORKLOADS = {
    "bf16": Workload(),
    "int4": Workload(INT4),
    "avx512": Workload(AVX512),
    "flat": Workload(FLAT, replace(FLAT, one_token=0.0015)),
    "cold": Workload(INT8, cold=True),
    "mixed": Workload(sampling=("greedy", "sampled")),
    "busy": Workload(INT8, busy=True),
    "long": Workload(padding=5000, prompt_tokens=range(200, 10**6)),
    "long135": Workload(replace(SMALL, attention_knee=2), None, padding=5000),
    "brief": Workload(INT4, max_tokens=12),
    "lookup": Workload(draft=None),
    "lookup4": Workload(INT4, None),
    "edit": Workload(prediction=True),
    "costly": Workload(draft=INT4),
    "useless": Workload(INT8, wrong=1, lookup=False),
    "misled": Workload(INT8, wrong=0.4),
    "small": Workload(SMALL),
    "tiny": Workload(replace(DRAFT, one_token=0.003), SMALL),
    "idle": Workload(SMALL, wrong=1, lookup=False),
    "idle3": Workload(replace(DRAFT, one_token=0.003), SMALL, wrong=1, lookup=False),
    "4 avx512": Workload(AVX512, clients=4, prompt_tokens=range(200)),
    "4 users": Workload(clients=4, prompt_tokens=range(200)),
    "16 users": Workload(clients=16, prompt_tokens=range(200)),
}


class Clock:
    """This thread's processor time, but for passes, which take what they are given."""

    def __init__(self, seed, busy):
        self._offset, self._busy, self._passes, self.position = 0.0, busy, 0, 0
        self._random = np.random.default_rng(seed)

    def __call__(self):
        return time.thread_time() + self._offset

    @contextmanager
    def taking(self, costs, batch):
        start, seconds = time.thread_time(), costs.seconds(batch)
        self._passes += 1
        if self._busy:  # by position in the text, so that every variant meets the same load
            seconds *= (1 + 0.6 * (self.position // 48 % 2)) * (1 + 3 * (self._passes % 97 == 0))
        seconds *= self._random.lognormal(0, 0.05)
        yield
        self._offset += seconds - (time.thread_time() - start)


class TextCache:
    nbytes = 0
    length = property(lambda self: len(self.tokens))
    pending = property(lambda self: len(self.paths))

    def __init__(self, tokens=()):
        self.tokens, self.paths = list(tokens), []

    def restorable(self, length):
        return length

    def fork(self, length):
        return TextCache(self.tokens[:length])

    def keep(self, path):
        self.tokens += self.paths[path[-1]] if len(path) else ()
        self.paths = []

    def truncate(self, length):
        self.tokens, self.paths = self.tokens[:length], []


class SimulatedModel:
    """`top_logits(cache, path)` gives token ids and their logits."""

    kv_bytes = 0
    new_cache = TextCache
    free_memory = staticmethod(lambda: 1 << 30)

    def __init__(self, info, costs, clock, top_logits):
        size = int(costs.one_token * 4e10)
        arithmetic = int(costs.one_token * costs.relative[-1] * 1e9)
        self.info = replace(info, pass_bytes=size, parameters=arithmetic, kv_bytes_per_token=0)
        self.info = replace(self.info, free_tokens=100 if costs.relative[-1] < 2 else 5)
        self._costs, self._clock, self._top_logits = costs, clock, top_logits

    def forward(self, batch, hidden_layers=()):
        with self._clock.taking(self._costs, batch):
            return list(map(self._output, batch))

    def _output(self, seq):
        cache, first = seq.cache, seq.cache.pending
        for token, parent in zip(seq.tokens, seq.parents, strict=True):
            cache.paths.append((*(() if parent == COMMITTED else cache.paths[parent]), token))
        logits = np.full((len(seq.logits_indices), self.info.vocab_size), -50, np.float32)
        for row, index in zip(logits, seq.logits_indices, strict=True):
            tokens, values = self._top_logits(cache, cache.paths[first + index])
            row[tokens] = values
        return Output(logits, np.empty((0, 0, 0)))


class DraftLogits:
    """A real draft model's best logits, remembered by the last 128 tokens that they follow."""

    def __init__(self, model):
        self._model, self._known, self._caches = model, {}, {}

    def __call__(self, cache, path):
        key = hash((*cache.tokens[-128:], *path)[-128:])
        if key not in self._known:
            self._known[key] = self._compute([*cache.tokens, *path])
        return self._known[key]

    def spoiled(self, share, cache, path):
        tokens, values = self(cache, path[:1] if share == 1 else path)
        if hash((cache.length + len(path), (*cache.tokens[-1:], *path)[-1])) % 100 < 100 * share:
            tokens = (tokens * 31 + 7 * len(path)) % self._model.info.vocab_size
        return tokens, values

    def _compute(self, text):
        held = self._caches.pop(key := tuple(text[:64]), None)
        cache, computed = held or (self._model.new_cache(), [])
        cache.truncate(shared_length(computed, text[:-1]))
        seq = SequenceInput.chain(cache, text[cache.length :], [len(text) - cache.length - 1])
        (logits,) = self._model.forward([seq])[0].logits
        cache.keep(range(len(seq.tokens)))
        self._caches = dict([*self._caches.items(), (key, (cache, text))][-64:])
        tokens = np.argpartition(logits, -48)[-48:]
        return tokens, logits[tokens] - logits.max()


class Ablation:
    def __init__(self, arguments):
        # The draft model stands in for the target's tokenizer and sizes.
        self._runtime = runtime = Runtime.load(
            EngineArgs(model=arguments.draft, draft=None, weights="int8", threads=1)
        )
        self._draft_logits, self._answers = DraftLogits(runtime.target.model), {}
        self._prompts = {
            prompt.number: runtime.request(
                runtime.as_input(prompt.content), SamplingParams()
            ).prompt
            for prompt in read_prompts(arguments.prompts)
        }
        for sampling in SAMPLING:
            rows = map(json.loads, getattr(arguments, sampling).read_text().splitlines())
            self._answers[sampling] = {row["line"]: row["token_ids"] for row in rows}

    def texts(self, workload):
        """(sampling, prompt, answer) for each request."""
        prompts = self._prompts.items()
        chosen = [pair for pair in prompts if len(pair[1]) in workload.prompt_tokens]
        filler = [token for _, prompt in reversed(chosen) for token in prompt[40:]]
        for index, (line, prompt) in enumerate(chosen * (1 + workload.clients // 16)):
            sampling = workload.sampling[index % len(workload.sampling)]
            if index % 2 and workload.padding:
                head = 140 * (len(prompt) > 200)  # a long prompt keeps its instruction first
                prompt = (*prompt[:head], *filler[: workload.padding][::-1], *prompt[head:])
            yield sampling, prompt, self._answers[sampling][line]

    def rate(self, workload, seed, speculate=True):
        """Tokens a second: while decoding for one client, and with prefill for several."""
        texts, clock = list(self.texts(workload)), Clock(seed, workload.busy)
        np.random.default_rng(seed).shuffle(texts)
        following = {}
        for _, prompt, answer in texts:
            text = (*prompt, *answer)
            for end in range(len(prompt), len(text)):
                following[end, text[:end][-64:]] = text[end]

        def recorded(cache, path):
            clock.position = cache.length
            key = cache.length + len(path), (*cache.tokens[-64:], *path)[-64:]
            return following.get(key, 0), 1e9

        info, drafters = self._runtime.target.model.info, [LookupDrafter()]
        target = SimulatedModel(info, workload.target, clock, recorded)
        if workload.draft:
            logits = partial(self._draft_logits.spoiled, workload.wrong)
            draft = SimulatedModel(info, workload.draft, clock, logits)
            drafters = [ModelDrafter("draft", None, draft), *drafters * workload.lookup]
        results, start = [], clock()
        for group in [[text] for text in texts] if workload.cold else [texts]:
            runtime = self._runtime.with_drafters(drafters, model=target, clock=clock)
            runtime.clear_cache()
            requests = []
            for index, (sampling, prompt, answer) in enumerate(group):
                options = {"speculate": speculate, "cache_salt": str(index), **SAMPLING[sampling]}
                if workload.prediction:
                    options["prediction"] = [
                        token if (place + index) % 20 else 42 for place, token in enumerate(answer)
                    ]
                params = SamplingParams(max_tokens=workload.max_tokens, **options)
                requests.append((answer, runtime.request(prompt, params)))
            for answer, result in as_completed(runtime.scheduler, requests, workload.clients):
                assert result.token_ids == answer[: workload.max_tokens]
                results.append(result.stats)
        stats = total(results)
        if workload.clients > 1:
            return stats.generated_tokens / (clock() - start)
        return stats.tokens_per_second


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("prompts", *SAMPLING):
        parser.add_argument(name, type=Path)
    parser.add_argument("variants", nargs="*", metavar="NAME=VALUE[,...]")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    ablation, workloads = Ablation(arguments), [WORKLOADS[name] for name in arguments.workloads]

    def rates(seeds=arguments.seeds, **options):
        table = [
            [ablation.rate(load, seed, **options) for seed in range(seeds)] for load in workloads
        ]
        return np.mean(table, axis=1)

    print(*(f"{name:>8}" for name in arguments.workloads))
    rates(seeds=1)  # computing the draft's logits would disturb the first figures
    baseline = rates()
    speedups = baseline / rates(speculate=False)
    print(*(f"{ratio:7.3f}x" for ratio in speedups), "against plain decoding", flush=True)
    for variant in arguments.variants:
        changes = (change.split("=") for change in variant.split(","))
        with mock.patch.multiple(constants, **{name: json.loads(text) for name, text in changes}):
            print(*(f"{ratio - 1:+8.1%}" for ratio in rates() / baseline), variant, flush=True)


if __name__ == "__main__":
    main()
