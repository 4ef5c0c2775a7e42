"""Checks on the user's own model and prompts that drafting leaves the output alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.backends.cache.hashed_text import shared_length
from draftline.bench.bias import BiasTest
from draftline.bench.reference import Position, along
from draftline.engine.results import Result, TokenLogprob, collect, total
from draftline.errors import DraftlineError
from draftline.logger import Progress
from draftline.runtime import Input, Runtime
from draftline.sampling.params import GenerateOptions, SamplingParams
from draftline.sampling.rejection import Distribution
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.planner.policy import FixedChain, FixedTree

_FP32_NOISE = 2e-3  # in a logit
_CONCURRENCY = 8


@dataclass
class Audit:
    runtime: Runtime
    prompts: dict[str, Input]
    progress: Progress
    in_fp32: Callable[[], Runtime]
    """Loads the same again, on PyTorch in float32."""

    def compare(self, name: str, options: GenerateOptions) -> dict[str, Any]:
        """Tokens and logprobs, with and without drafts."""
        options, runs, differences = options | {"logprobs": 5}, list[Result](), []
        for done, (key, prompt) in enumerate(self.prompts.items()):
            self.progress(f"comparing {name} answers", done / len(self.prompts))
            found, drafted = _first_difference(self.runtime, prompt, options)
            runs += drafted
            if found:
                differences.append({"prompt": key} | found | self._explain(found, prompt, options))
        return {
            "name": name,
            "passed": all(difference["cause"] == "rounding" for difference in differences),
            "prompts": len(self.prompts),
            **_counts(runs),
            "differences": differences,
        }

    def sample(self, options: GenerateOptions, tokens: int) -> dict[str, Any]:
        """Unseeded, drafted tokens against the target's probabilities."""
        runtime, test, runs = self.runtime, BiasTest(), list[Result]()
        prompts = cycle(self.prompts.values())
        if runtime.engine.policy.adaptive:
            runtime = runtime.with_drafters(runtime.engine.drafters, FixedChain(3))
        for _ in range(tokens):  # it ends long before, unless answers are of one token
            self.progress("sampling", test.tokens / tokens)
            needed = -(-(tokens - test.tokens) // max(options["max_tokens"] - 1, 1))
            batch = list(islice(prompts, min(max(needed, 0), _CONCURRENCY)))
            if not batch or (len(runs) > 4 * _CONCURRENCY and not test.tokens):
                break
            for prompt, result in zip(batch, runtime.generate_batch(batch, **options), strict=True):
                runs.append(result)
                request, engine = runtime.request(prompt, SamplingParams(**options)), runtime.engine
                positions = along(engine.target, request, result.token_ids, engine.drafters)
                for position in islice(positions, 1, None):  # the first token is never drafted
                    probabilities = request.sampler.distribution(position.logits, 0)
                    favoured = _favoured(request.sampler, probabilities, position)
                    test.add(probabilities, favoured, position.token)
        found = test.result()
        # Rounding can move a token across the edge of top-k or top-p.
        allowed = 0 if _is_exact(runtime) else test.tokens // 100
        passed = not found["biased"] and test.impossible <= allowed
        return {"name": "unseeded", "passed": passed, **_counts(runs), **found}

    @cached_property
    def _wide(self) -> Runtime:
        self.progress("loading the model in float32", 0)
        return self.in_fp32()

    def _explain(
        self, found: dict[str, Any], prompt: Input, options: GenerateOptions
    ) -> dict[str, Any]:
        if _is_exact(self.runtime):
            return {"cause": "fault"}
        if self.runtime.describe()["dtype"] == "float32":
            return {"cause": _cause_in_fp32(found)}
        try:
            again, _ = _first_difference(self._wide, prompt, options)
        except DraftlineError as error:
            return {"cause": "unknown", "fp32_error": str(error)}
        return {"cause": _cause_in_fp32(again) if again else "rounding", "in_fp32": again}


def _favoured(
    sampler: Sampler, probabilities: Distribution, position: Position
) -> NDArray[np.bool]:
    """The tokens that a verifier would give too often if it were too kind to the drafters."""
    favoured = np.zeros(len(probabilities), bool)
    for picks, logits in position.proposals:
        if logits is not None and len(draft := sampler.distribution(logits, 0)):
            favoured |= draft > probabilities
        elif picks:
            favoured[picks[0][0]] = True
    return favoured


def _cause_in_fp32(found: dict[str, Any]) -> str:
    errors = found["logprob_error"], found["logit_gap"] or 0
    return "rounding" if max(errors) < _FP32_NOISE else "fault"


def _is_exact(runtime: Runtime) -> bool:
    return runtime.target.model.info.batch_invariant


def _forced(runtime: Runtime) -> list[Runtime]:
    """The planner may decline to draft, and then nothing would be checked. So a fixed tree runs
    beside it."""
    if not runtime.engine.policy.adaptive:
        return [runtime]
    return [runtime, runtime.with_drafters(runtime.engine.drafters, FixedTree(6))]


def _first_difference(
    runtime: Runtime, prompt: Input, options: GenerateOptions
) -> tuple[dict[str, Any] | None, list[Result]]:
    runtime.clear_cache()
    plain = collect(runtime.stream(prompt, **options | {"speculate": False, "cache_salt": "plain"}))
    runs = [collect(variant.stream(prompt, **options)) for variant in _forced(runtime)]
    found = [
        difference
        for run in runs
        if (difference := _difference(runtime, prompt, options, plain, run))
    ]
    return max(
        found,
        key=lambda difference: difference["logprob_error"] + (difference["logit_gap"] or 0),
        default=None,
    ), runs


def _difference(
    runtime: Runtime, prompt: Input, options: GenerateOptions, plain: Result, drafted: Result
) -> dict[str, Any] | None:
    assert plain.logprobs and drafted.logprobs
    same = shared_length(plain.token_ids, drafted.token_ids)
    pairs = enumerate(zip(plain.logprobs[: same + 1], drafted.logprobs, strict=False))
    errors = [_error(expected, found, at < same) for at, (expected, found) in pairs]
    noise = 0 if _is_exact(runtime) else _FP32_NOISE
    if plain == drafted or (noise and plain.token_ids == drafted.token_ids and max(errors) < noise):
        return None
    found: dict[str, Any] = {"logprob_error": max(errors), "tokens": None, "logit_gap": None}
    if same == min(len(plain.token_ids), len(drafted.token_ids)):
        first = (at for at, error in enumerate(errors) if error > noise)
        return found | {"position": next(first, same)}
    tokens = plain.token_ids[same], drafted.token_ids[same]
    request = runtime.request(prompt, SamplingParams(**options))
    there = next(islice(along(runtime.target.model, request, plain.token_ids), same, None))
    first_score, second_score = (
        request.sampler.native.score(there.logits, 0, token) for token in tokens
    )
    gap = abs(first_score - second_score)
    texts = [runtime.inputs.tokenizer.decode([token]) for token in tokens]
    return found | {"position": same, "tokens": texts, "logit_gap": min(1e9, gap)}


def _error(expected: TokenLogprob, found: TokenLogprob, same_token: bool) -> float:
    tops = (abs(a - b) for (_, a), (_, b) in zip(expected.top, found.top, strict=True))
    return max([abs(expected.logprob - found.logprob) * same_token, *tops])


def _counts(runs: Sequence[Result]) -> dict[str, int]:
    stats = total([run.stats for run in runs])
    return {
        "tokens": stats.generated_tokens,
        "drafts_checked": sum(stats.checked_by_position),
        "drafts_accepted": stats.accepted_tokens,
    }
