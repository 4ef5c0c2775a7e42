"""One request's output so far, and the checks that every token goes through."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline._loops import DraftTree
from draftline.backends.cache.computed import Computed
from draftline.backends.cache.hashed_text import HashedText, whole_pages
from draftline.backends.cache.prefix_cache import PrefixCache, Requester
from draftline.backends.model import ModelInfo, Output
from draftline.engine.output_processor import OutputProcessor
from draftline.engine.results import Chunk, FinishReason, Stats
from draftline.engine.thinking_budget import ThinkingBudget
from draftline.errors import ModelError
from draftline.sampling.grammar import Grammar
from draftline.sampling.logits import Array, to_host
from draftline.sampling.logprobs import TokenLogprob, logprob_of
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.base import ROOT, SessionContext
from draftline.spec_decode.speculation import Draft
from draftline.text.chat import Message

_PROMPT_TAIL = (
    16  # tokens, which a client that renders its own template may spell differently later
)


def partings_near_end(prompt: Sequence[int]) -> list[int]:
    return [whole_pages(max(len(prompt) - _PROMPT_TAIL, 0)), len(prompt)]


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        *,
        prediction: NDArray[np.int32],
        eos_ids: Collection[int],
        context_length: int,
        output: OutputProcessor,
        messages: Sequence[Message] = (),
        requester: Requester | None = None,
        partings: Collection[int] = (),
        hint: Grammar | None = None,
        thinking_budget: ThinkingBudget | None = None,
    ) -> None:
        """`hint` is a grammar that only guides drafts. `partings` are the lengths at which
        later prompts are likely to part from this one. By default they are near its end."""
        self.prompt, self.prediction = tuple(prompt), prediction
        self.sampler, self.params = sampler, sampler.params
        self.tokens, self.messages = list(prompt), messages
        self.text = HashedText(self.params.cache_salt, self.tokens)
        self.requester = requester or Requester()
        self.partings = partings or partings_near_end(prompt)
        self.drafts = Counter[str]()  # passes in which each drafter had a token
        # Drafted tokens by drafter and depth.
        self.drafted, self.accepted = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
        self.stats = Stats(prompt_tokens=len(prompt))
        self.finish_reason: FinishReason | None = None
        self.generated = 0
        self.remaining = min(self.params.max_tokens, context_length - len(prompt))
        self.eos_ids, self.output, self.hint = eos_ids, output, hint
        self._thinking_budget = thinking_budget
        grammar = sampler.grammar or hint
        self.overtime = grammar.overtime if grammar else None
        self.prompt_logprobs: list[TokenLogprob] = []
        """From the second token on, as far as prefill has come."""
        self.admitted: float | None = None
        """When it first left the queue, by `time.perf_counter`."""

    @property
    def unscored(self) -> range:
        """The places in the prompt whose logits are still needed, for the next token's logprob."""
        wanted = 0 if self.params.prompt_logprobs is None else len(self.prompt) - 1
        return range(len(self.prompt_logprobs), wanted)

    def score_prompt(self, logits: Array) -> None:
        """Takes the logits of the first unscored places."""
        for place, row in zip(self.unscored, to_host(logits), strict=False):
            token, top = self.prompt[place + 1], self.params.prompt_logprobs or 0
            self.prompt_logprobs.append(logprob_of(token, row, top))

    def session_context(
        self, tree: DraftTree, computed: Computed, prefixes: PrefixCache, target: ModelInfo
    ) -> SessionContext:
        return SessionContext(
            prompt=self.prompt,
            prediction=self.prediction,
            vocab_size=target.vocab_size,
            hidden_states=computed.hidden_states.rows,
            cache_salt=self.params.cache_salt,
            target_cache=computed.cache,
            sampler=self.sampler,
            tree=tree,
            messages=self.messages,
            prefixes=prefixes,
            requester=self.requester,
        )

    def verify(self, draft: Draft, output: Output) -> tuple[list[int], Chunk]:
        """Walks down the tree, committing one token at each node, exactly as plain decoding would.
        Returns the nodes that gave a token, and those tokens."""
        nodes, logits = range(len(draft.tokens)), output.rows
        children = dict(zip(zip(draft.parents, draft.tokens, strict=True), nodes, strict=True))
        path: list[int] = []
        tokens, pieces, sources = [], [], []
        node: int | None = ROOT
        while node is not None and not self.finish_reason:
            if path and self.overtime and self.overtime.is_spent:
                break
            budget, grammar = self._thinking_budget, self.sampler.grammar
            forced = budget.next_token(self.output.is_reasoning, grammar) if budget else None
            if (token := self.sampler.sample(logits, node) if forced is None else forced) < 0:
                raise ModelError(
                    "the model's logits are not finite; its weights may be damaged, or need a "
                    "wider type than float16"
                )
            source, child = "target", children.get((node, token))
            if node in draft.parents:
                source = draft.drafters[child] if child else "corrected"
                self._count(len(path), source if child else None)
            path.append(node)
            tokens.append(token)
            sources.append(source)
            pieces.append(self._commit(token))
            node = child

        for drafter in set(draft.drafters[1:]):
            self.drafts[drafter] += 1
        for index in nodes[1:]:
            self.drafted[draft.drafters[index], draft.depths[index]] += 1
        top, logprobs = self.params.logprobs, None
        if top is not None:
            rows = zip(tokens, to_host(output.logits[path]), strict=True)
            logprobs = [logprob_of(token, row, top) for token, row in rows]
        self.stats.generated_tokens = self.generated
        parts, content_tokens = self.output.take()
        return path, Chunk(
            parts=parts,
            content_tokens=content_tokens,
            token_ids=tokens,
            pieces=pieces,
            sources=sources,
            logprobs=logprobs,
            finish_reason=self.finish_reason,
            stats=self.stats if self.finish_reason else None,
            prompt_logprobs=(self.finish_reason and self.prompt_logprobs) or None,
        )

    def end_at_prompt(self) -> Chunk:
        """Returns the only chunk of a request for no tokens, once its prompt is prefilled."""
        self.finish_reason = "length"
        return Chunk(
            token_ids=[],
            pieces=[],
            sources=[],
            logprobs=None if self.params.logprobs is None else [],
            finish_reason=self.finish_reason,
            stats=self.stats,
            prompt_logprobs=self.prompt_logprobs or None,
        )

    def count_step(
        self, draft: Draft | None, seconds: float, draft_seconds: float, target_seconds: float
    ) -> None:
        stats = self.stats
        if self.generated <= (draft is not None):
            stats.first_token_seconds += seconds
            return
        if draft is not None:  # else it is prefilling its own answer again, after a preemption
            stats.decoded_tokens = self.generated - 1
            stats.target_passes += 1
            stats.drafted_tokens += len(draft.tokens) - 1
        stats.decode_seconds += seconds
        stats.draft_seconds += draft_seconds
        stats.target_seconds += target_seconds

    def _commit(self, token: int) -> str:
        """Checks for EOS, stop strings, then the limit. Returns the text that is released."""
        self.tokens.append(token)
        self.generated += 1
        self.remaining -= 1
        self.sampler.commit(token)
        if self.hint:
            self.hint.follow(token)
        is_eos, grammar = token in self.eos_ids, self.sampler.grammar
        ends = is_eos or bool(grammar and grammar.complete)
        last, may_stop = ends or not self.remaining, self.generated > self.params.min_tokens
        text = self.output.push(token, is_eos=is_eos, last=last, may_stop=may_stop)
        if last or self.output.is_complete:
            self.finish_reason = "stop" if ends or self.output.is_complete else "length"
        return text

    def _count(self, depth: int, drafter: str | None) -> None:
        """`drafter` is the one whose guess was right at this depth, if any was."""
        checked, accepted_counts = self.stats.checked_by_position, self.stats.accepted_by_position
        if depth == len(checked):
            checked.append(0)
            accepted_counts.append(0)
        checked[depth] += 1
        if drafter is not None:
            accepted_counts[depth] += 1
            self.accepted[drafter, depth + 1] += 1
