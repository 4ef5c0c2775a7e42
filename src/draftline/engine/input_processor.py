"""Turns a prompt and its options into a request, and refuses what the model cannot take."""

import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from draftline import checks
from draftline.backends.model import ModelInfo
from draftline.checkpoint.files import ModelFiles
from draftline.engine.request import Request
from draftline.errors import ContextError, UsageError
from draftline.sampling.grammar import Grammars, json_rule
from draftline.sampling.noise import GumbelNoise
from draftline.sampling.params import SamplingParams
from draftline.sampling.verifiers import CoupledVerifier, RejectionVerifier, Verifier
from draftline.text.chat import ChatTemplate, Message
from draftline.text.detokenizer import Detokenizer
from draftline.text.eos_tokens import EosTokens
from draftline.text.token_bytes import TokenBytes
from draftline.text.tokenizer import Tokenizer


class Vocabulary:
    """All that a model's files say about text. Reading it needs no weights."""

    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = Tokenizer(files)
        self.template = ChatTemplate(files, self.tokenizer)
        self.eos_tokens = EosTokens(files, self.tokenizer)
        self.generation_config = files.read_json("generation_config.json")


class InputProcessor:
    def __init__(
        self, text: Vocabulary, target: ModelInfo, context_length: int, verifier: str
    ) -> None:
        self.text, self.context_length = text, context_length
        self._target, self._verifier = target, verifier

    def encode(self, prompt: str | Sequence[int], *, special: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if len(prompt) > self.context_length * self.text.tokenizer.longest_token:
            raise self._too_long(f"{len(prompt)} characters")
        return self.text.tokenizer.encode(prompt, add_special_tokens=special) if prompt else []

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None
    ) -> Sequence[int]:
        return self.encode(self.text.template.render(messages, variables), special=False)

    def requests(
        self,
        prompt: Sequence[int],
        options: SamplingParams,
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
        checks.token_ids("logit_bias", list(options.logit_bias or ()), size)
        prediction = () if options.prediction is None else options.prediction
        if isinstance(prediction, str):
            prediction = self.text.tokenizer.encode(prediction[: 16 * self.context_length])
        prediction = checks.token_ids("the prediction", prediction, size)
        eos_ids, grammar = self.text.eos_tokens.ids(options.stop, chat=chat), None
        if lark is None and options.schema is not None:
            lark = f"start: {json_rule(options.schema)}"
        if lark is not None:
            grammar = self._grammars.compile(lark, eos_ids)
        return [
            Request(
                prompt,
                options,
                prediction=prediction,
                verifier=self._verifier_for(options, choice),
                eos_ids=eos_ids,
                context_length=self.context_length,
                detokenizer=Detokenizer(self.text.tokenizer, () if chat else prompt),
                chains_only=not self._target.supports_trees,
                grammar=grammar.copy() if grammar and choice else grammar,
            )
            for choice in range(choices)
        ]

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(TokenBytes(self.text.tokenizer, ()), self._target.vocab_size)

    def _too_long(self, length: str) -> ContextError:
        return ContextError(
            f"the prompt has {length}, which leaves no room in the context of "
            f"{self.context_length} tokens; shorten it"
        )

    def _verifier_for(self, options: SamplingParams, choice: int) -> Verifier:
        if self._verifier == "rejection" and options.seed is not None:
            raise UsageError(
                "a seed cannot be used with the rejection verifier, whose text depends on the "
                "draft; drop the seed, or use the coupled verifier"
            )
        if options.temperature == 0:
            return CoupledVerifier(None)
        if self._verifier == "rejection":
            return RejectionVerifier(np.random.default_rng())
        seed = secrets.randbits(64) if options.seed is None else options.seed
        return CoupledVerifier(GumbelNoise(seed, self._target.vocab_size, choice))
