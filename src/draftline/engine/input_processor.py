"""Turns a prompt and its parameters into a request, and refuses what the model cannot take."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from draftline import checks
from draftline.backends.model import ModelInfo
from draftline.checkpoint.protocol import Checkpoint
from draftline.engine.request import Request
from draftline.errors import ContextError, UsageError
from draftline.sampling.grammar import Grammars, json_rule
from draftline.sampling.noise import GumbelNoise
from draftline.sampling.params import SamplingParams
from draftline.sampling.sampler import Sampler
from draftline.sampling.verifiers import CoupledVerifier, RejectionVerifier, Verifier
from draftline.spec_decode.drafters.ngram_index import IndexedTokens
from draftline.text.chat import Message
from draftline.text.detokenizer import Detokenizer
from draftline.text.stops import EosTokens
from draftline.text.token_bytes import TokenBytes

PIECE_LENGTH = 1 << 16
"""Characters. Tokenising takes about 250 bytes for each, so a longer text is read in pieces."""

_PREDICTION_CONTEXTS = 4  # an answer may skip parts of its prediction, so it can be the longer


class InputProcessor:
    def __init__(
        self, checkpoint: Checkpoint, target: ModelInfo, context_length: int, verifier: str
    ) -> None:
        self.tokenizer, self.chat_template = checkpoint.tokenizer, checkpoint.chat_template
        self.eos_tokens = EosTokens(checkpoint.eos_token_ids, self.tokenizer)
        self.context_length, self._target, self._verifier = context_length, target, verifier
        self._grammars: Grammars | None = None

    def encode(self, prompt: str | Sequence[int], *, special: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if self._cannot_fit(prompt):
            raise self._too_long(f"{len(prompt)} characters")
        return self.tokenizer.encode(prompt, add_special_tokens=special) if prompt else []

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None
    ) -> Sequence[int]:
        return self.encode(self.chat_template.render(messages, variables), special=False)

    def requests(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        chat: bool,
        choices: int = 1,
        lark: str | None = None,
        messages: Sequence[Message] = (),
    ) -> list[Request]:
        """One for each choice. `lark` is a grammar to take the place of `response_format`.
        `messages` are for drafters, as in `EngineContext`."""
        return self.batch(
            [prompt], params, chat=chat, choices=choices, lark=lark, messages=messages
        )

    def batch(
        self,
        prompts: Iterable[Sequence[int]],
        params: SamplingParams,
        *,
        chat: bool,
        choices: int = 1,
        lark: str | None = None,
        messages: Sequence[Message] = (),
    ) -> list[Request]:
        """`requests` for each prompt in turn. They share one prediction and one compilation."""
        checked = list(map(self._checked, prompts))
        checks.token_ids("logit_bias", list(params.logit_bias or ()), self._target.vocab_size)
        prediction = self._prediction(params)
        eos_ids, grammar = self.eos_tokens.ids(params.stop, chat=chat), None
        if lark is None and params.schema is not None:
            lark = f"start: {json_rule(params.schema)}"
        if lark is not None:
            self._grammars = self._grammars or Grammars(
                TokenBytes(self.tokenizer, ()), self._target.vocab_size
            )
            grammar = self._grammars.compile(lark, eos_ids)
        requests: list[Request] = []
        for prompt in checked:
            seen = np.unique(prompt) if params.repetition_penalty != 1 else ()
            for choice in range(choices):
                own_grammar = grammar.copy() if grammar and requests else grammar
                request = Request(
                    prompt,
                    Sampler(params, seen, self._verifier_for(params, choice), own_grammar),
                    prediction=prediction,
                    eos_ids=eos_ids,
                    context_length=self.context_length,
                    detokenizer=Detokenizer(self.tokenizer, () if chat else prompt),
                    choice=choice,
                    messages=messages,
                )
                requests.append(request)
        return requests

    def _cannot_fit(self, text: str) -> bool:
        """Whether it is certainly over the context. It reads no further than it takes to know."""
        longest = self.tokenizer.longest_token
        if len(text) > self.context_length * longest:
            return True
        if len(text) <= PIECE_LENGTH:
            return False
        # A cut can spell out the token that it falls in, and change the merges next to it.
        tokens, slack = 0, longest + 64
        for piece in _pieces(text):
            # Invalid Unicode is reported, with its position, when the whole text is encoded.
            tokens += len(self.tokenizer.encode(piece.encode(errors="ignore").decode())) - slack
            if tokens >= self.context_length:
                return True
        return False

    def _checked(self, prompt: Sequence[int]) -> IndexedTokens:
        if not isinstance(prompt, list) or len(prompt) < self.context_length:  # else no need
            prompt = checks.token_ids("the prompt", prompt, self._target.vocab_size)
        if len(prompt) >= self.context_length:
            raise self._too_long(f"{len(prompt)} tokens")
        if not prompt:
            raise UsageError("the prompt is empty; give some text to continue")
        return IndexedTokens(prompt)

    def _prediction(self, params: SamplingParams) -> IndexedTokens:
        """It affects only speed, so text may be cut short, and tokenised in pieces."""
        given = () if params.prediction is None else params.prediction
        if isinstance(given, str):
            limit, tokens = _PREDICTION_CONTEXTS * self.context_length, list[int]()
            for piece in _pieces(given[: 4 * limit]):
                if len(tokens) < limit:
                    tokens += self.tokenizer.encode(piece)
            given = tokens[:limit]
        size = self._target.vocab_size
        prediction = IndexedTokens(checks.token_ids("the prediction", given, size))
        if prediction and params.speculate:
            prediction.ngram_index()  # now, since a step would keep every request waiting for it
        return prediction

    def _too_long(self, length: str) -> ContextError:
        return ContextError(
            f"the prompt has {length}, which leaves no room in the context of "
            f"{self.context_length} tokens; shorten it"
        )

    def _verifier_for(self, params: SamplingParams, choice: int) -> Verifier:
        if self._verifier == "rejection" and params.seed is not None:
            raise UsageError(
                "a seed cannot be used with the rejection verifier, whose text depends on the "
                "draft; drop the seed, or use the coupled verifier"
            )
        if params.temperature == 0:
            return CoupledVerifier(None)
        if self._verifier == "rejection":
            return RejectionVerifier(np.random.default_rng())
        # Unseeded at temperature 0.8 this decodes 1.14 times as fast as rejection, so it is "auto".
        seed = secrets.randbits(64) if params.seed is None else params.seed
        return CoupledVerifier(GumbelNoise(seed, self._target.vocab_size, choice))


def _pieces(text: str) -> Iterator[str]:
    """Each is cut before a space if there is one near its end, as most tokenizers would cut it."""
    start = 0
    while start < len(text):
        end = start + PIECE_LENGTH
        if end < len(text) and (space := text.rfind(" ", end - 100, end)) > 0:
            end = space
        yield text[start:end]
        start = end
