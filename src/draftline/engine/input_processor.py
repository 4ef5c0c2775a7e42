"""Turns a prompt and its parameters into a request, and refuses what the model cannot take."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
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
from draftline.text.chat import Message
from draftline.text.detokenizer import Detokenizer
from draftline.text.stops import EosTokens
from draftline.text.token_bytes import TokenBytes


class InputProcessor:
    def __init__(
        self, checkpoint: Checkpoint, target: ModelInfo, context_length: int, verifier: str
    ) -> None:
        self.tokenizer, self.chat_template = checkpoint.tokenizer, checkpoint.chat_template
        self.eos_tokens = EosTokens(checkpoint.eos_token_ids, self.tokenizer)
        self.context_length, self._target, self._verifier = context_length, target, verifier

    def encode(self, prompt: str | Sequence[int], *, special: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if len(prompt) > self.context_length * self.tokenizer.longest_token:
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
    ) -> list[Request]:
        """One for each choice. `lark` is a grammar to take the place of `response_format`."""
        size = self._target.vocab_size
        if not isinstance(prompt, list) or len(prompt) < self.context_length:  # else no need
            prompt = checks.token_ids("the prompt", prompt, size)
        if len(prompt) >= self.context_length:
            raise self._too_long(f"{len(prompt)} tokens")
        if not prompt:
            raise UsageError("the prompt is empty; give some text to continue")
        checks.token_ids("logit_bias", list(params.logit_bias or ()), size)
        prediction = () if params.prediction is None else params.prediction
        if isinstance(prediction, str):
            prediction = self.tokenizer.encode(prediction[: 16 * self.context_length])
        prediction = checks.token_ids("the prediction", prediction, size)
        eos_ids, grammar = self.eos_tokens.ids(params.stop, chat=chat), None
        if lark is None and params.schema is not None:
            lark = f"start: {json_rule(params.schema)}"
        if lark is not None:
            grammar = self._grammars.compile(lark, eos_ids)
        return [
            Request(
                prompt,
                Sampler(
                    params,
                    prompt,
                    self._verifier_for(params, choice),
                    grammar.copy() if grammar and choice else grammar,
                ),
                prediction=prediction,
                eos_ids=eos_ids,
                context_length=self.context_length,
                detokenizer=Detokenizer(self.tokenizer, () if chat else prompt),
            )
            for choice in range(choices)
        ]

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(TokenBytes(self.tokenizer, ()), self._target.vocab_size)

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
