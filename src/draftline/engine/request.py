"""One request's output so far, and the checks that every token goes through."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from draftline.backends.prefix_cache import NO_HISTORY, History
from draftline.engine.output_processor import OutputProcessor
from draftline.engine.results import Chunk, FinishReason, Stats
from draftline.errors import ModelError
from draftline.sampling.arrays import Array, is_tensor, library_of, row_max, to_host
from draftline.sampling.grammar import Grammar, Overtime
from draftline.sampling.logprobs import TokenLogprob, logprob_of
from draftline.sampling.sampler import Sampler
from draftline.spec_decode.drafters.ngram_index import IndexedTokens
from draftline.spec_decode.tree import ROOT, DraftTree
from draftline.text.chat import Message


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        *,
        prediction: Sequence[int],
        eos_ids: Collection[int],
        context_length: int,
        output: OutputProcessor,
        choice: int = 0,
        messages: Sequence[Message] = (),
        history: History = NO_HISTORY,
        hint: Grammar | None = None,
    ) -> None:
        """`hint` is a grammar that only guides drafts."""
        self.prompt, self.prediction = IndexedTokens.of(prompt), IndexedTokens.of(prediction)
        self.sampler, self.params, self.choice = sampler, sampler.params, choice
        self.tokens, self.messages, self.history = list(prompt), messages, history
        self.drafts = Counter[str]()  # passes in which each drafter had a token
        # Drafted tokens by drafter and depth.
        self.drafted, self.accepted = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
        self.stats = Stats(prompt_tokens=len(prompt))
        self.finish_reason: FinishReason | None = None
        self._end = min(len(prompt) + self.params.max_tokens, context_length)
        self.eos_ids, self.output, self.hint = eos_ids, output, hint
        grammar = sampler.grammar or hint
        self.overtime = grammar.overtime if grammar else Overtime()
        self.prompt_logprobs: list[TokenLogprob] = []
        """From the second token on, as far as prefill has come."""
        self.admitted: float | None = None
        """When it first left the queue, on the monotonic clock."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def remaining(self) -> int:
        return self._end - len(self.tokens)

    @property
    def unscored(self) -> range:
        """The places in the prompt whose logits are still needed, for the next token's logprob."""
        wanted = 0 if self.params.prompt_logprobs is None else len(self.prompt) - 1
        return range(len(self.prompt_logprobs), wanted)

    def score_prompt(self, logits: Array) -> None:
        """With the logits of the first unscored places."""
        for place, row in zip(self.unscored, to_host(logits), strict=False):
            token, top = self.prompt[place + 1], self.params.prompt_logprobs or 0
            self.prompt_logprobs.append(logprob_of(token, row, top))

    def decide(self, tree: DraftTree, logits: Array) -> Callable[[int], int]:
        """Gives the token at a node, or -1 if its logits are not finite. A CPU decides a node when
        `verify` reaches it. A GPU decides them all now, so that the host waits for it only once."""

        def tokens(nodes: slice, paths: Sequence[Sequence[int]]) -> list[int]:
            xp, rows = library_of(logits), logits[nodes]
            finite = xp.isfinite(row_max(rows))[:, 0]
            if not is_tensor(rows) and not finite.all():
                return [-1]
            scores, positions = (
                self.sampler.processors.apply(rows, paths),
                self.sampler.positions(paths),
            )
            found = self.sampler.verifier.decide(scores, positions, tree.draws[nodes])
            decided: list[int] = xp.where(finite, found, -1).tolist()
            return decided

        if is_tensor(logits):
            return tokens(slice(None), tree.paths).__getitem__
        return lambda node: tokens(slice(node, node + 1), [()])[0]

    def verify(
        self, tree: DraftTree, logits: Array, token_at: Callable[[int], int]
    ) -> tuple[list[int], Chunk]:
        """Walks down the tree, committing one token at each node, exactly as plain decoding would.
        Returns the nodes that gave a token, and those tokens."""
        path: list[int] = []
        tokens, pieces, sources = [], [], []
        node: int | None = ROOT
        while node is not None and not (self.finish_reason or (path and self.overtime.is_spent)):
            if (token := token_at(node)) < 0:
                raise ModelError(
                    "the model's logits are not finite; its weights may be damaged, or need a "
                    "wider type than float16"
                )
            children = tree.children[node]
            if children:
                self._count(len(path), accepted=token in children)
            path.append(node)
            node = children.get(token)
            tokens.append(token)
            pieces.append(self._commit(token))
            sources.append(tree.sources[node] if node else "corrected" if children else "target")

        kept = [*path[1:], node] if node else path[1:]
        self.drafts.update(set(tree.sources[1:]))
        self.drafted.update(zip(tree.sources[1:], map(len, tree.paths[1:]), strict=True))
        self.accepted.update((tree.sources[index], len(tree.paths[index])) for index in kept)
        top, logprobs = self.params.logprobs, None
        if top is not None:
            rows = zip(tokens, to_host(logits[path]), strict=True)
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
        )

    def count_step(
        self, tree: DraftTree | None, seconds: float, draft_seconds: float, target_seconds: float
    ) -> None:
        stats = self.stats
        if self.generated <= (tree is not None):
            stats.first_token_seconds += seconds
            return
        if tree is not None:  # else it is prefilling its own answer again, after a preemption
            stats.decoded_tokens = self.generated - 1
            stats.target_passes += 1
            stats.drafted_tokens += len(tree) - 1
        stats.decode_seconds += seconds
        stats.draft_seconds += draft_seconds
        stats.target_seconds += target_seconds

    def _commit(self, token: int) -> str:
        """Checks for EOS, stop strings, then the limit. Returns the text that is released."""
        self.tokens.append(token)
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

    def _count(self, depth: int, accepted: bool) -> None:
        checked, accepted_counts = self.stats.checked_by_position, self.stats.accepted_by_position
        if depth == len(checked):
            checked.append(0)
            accepted_counts.append(0)
        checked[depth] += 1
        accepted_counts[depth] += accepted
