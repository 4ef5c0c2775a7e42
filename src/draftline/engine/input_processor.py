"""Turns a prompt and its parameters into a request, and refuses what the model cannot take."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline import checks
from draftline.backends.cache.prefix_cache import NO_HISTORY, History, Requester
from draftline.backends.model import ModelInfo
from draftline.checkpoint.config import Config
from draftline.checkpoint.protocol import Checkpoint
from draftline.engine.constraints import Constraints
from draftline.engine.next_turn import USER_OPENING, NextTurn, system_messages
from draftline.engine.output_processor import ChatParsing, OutputProcessor
from draftline.engine.request import Request, partings_near_end
from draftline.engine.thinking_budget import ThinkingBudget
from draftline.errors import ContextError, UsageError
from draftline.sampling.grammar import Grammar
from draftline.sampling.params import SamplingParams
from draftline.sampling.rejection import RejectionSampler
from draftline.sampling.sampler import Sampler
from draftline.text.chat import ChatTemplate, Message, checked_messages
from draftline.text.chat_prompt import PromptBuilder
from draftline.text.conversation import Conversation
from draftline.text.detokenizer import Detokenizer
from draftline.text.stops import EosTokens
from draftline.text.tokenizer import ESCAPE

PIECE_LENGTH = 1 << 16
"""Characters. Tokenising takes about 250 bytes for each, so a longer text is read in pieces."""

# The larger of these applies. Only runs of one character fit more into a context, and are slow.
_MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN = 2 << 20, 8
_PREDICTION_CONTEXTS = 4  # an answer may skip parts of its prediction, so it can be the longer


@dataclass(frozen=True)
class _Shared:
    """What the answers to one call have in common."""

    params: SamplingParams
    eos_ids: frozenset[int]
    grammar: Grammar | None
    hint: Grammar | None = None
    chat: ChatParsing | None = None
    messages: Sequence[Message] = ()
    history: History = NO_HISTORY
    partings: Sequence[int] = ()


class InputProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        target: ModelInfo,
        context_length: int,
        verifier: str,
        chat_template: ChatTemplate | None = None,
        thinking: bool | None = None,
    ) -> None:
        self.tokenizer = checkpoint.tokenizer
        self.chat_template = chat_template or checkpoint.chat_template
        self.eos_tokens = EosTokens(checkpoint.eos_token_ids, self.tokenizer)
        self.prompts = PromptBuilder(
            self.chat_template, self.tokenizer, thinking, checkpoint.modelfile.messages
        )
        generation = Config(checkpoint.name, checkpoint.generation_config, "generation config")
        suppressed = generation.entries("suppress_tokens", None, int, [])
        self._suppressed = [token for token in suppressed if 0 <= token < target.vocab_size]
        self.context_length, self._target, self._verifier = context_length, target, verifier
        self._constraints = Constraints(self.tokenizer, target.vocab_size, self.prompts.format)
        self._next_turn = NextTurn(self.prompts, partial(self.encode, special=False))

    def encode(self, prompt: str | Sequence[int], *, special: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        limit = max(_MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * self.context_length)
        if len(prompt) > limit:
            raise self._too_long(f"{len(prompt)} characters, where the limit is {limit}")
        if self._cannot_fit(prompt):
            raise self._too_long(f"{len(prompt)} characters")
        return self.tokenizer.encode(prompt, add_special_tokens=special) if prompt else []

    def chat(
        self, conversation: Conversation, params: SamplingParams, choices: int = 1
    ) -> list[Request]:
        """One for each choice."""
        if not params.max_tokens and _has_only_system_messages(conversation):
            # What is worth warming is how a conversation opens, and some templates need a user.
            opening = self._next_turn.tokens(conversation, [USER_OPENING])
            shared = _Shared(params, frozenset(), None, history=_history_of(conversation))
            return self._requests([self._checked(opening)], shared, choices)
        format, prompt = self.prompts.format, self.prompts.build(conversation)
        tokens = self._checked(self.encode(prompt.text, special=False))
        ends = format.calls.ends if conversation.callable else ()
        eos_ids = self._eos_ids(params, ends, chat=True)
        grammar, hint = self._constraints.for_chat(prompt, conversation, params, eos_ids)
        parsing = ChatParsing(
            format,
            prompt.state,
            {function.name: function for function in conversation.callable},
            self._constraints.markers if params.skip_special_tokens else {},
            conversation.has_one_call,
            text_is_content=params.schema is not None,
        )
        history, partings = _history_of(conversation), list[int]()
        if self._target.needs_snapshots and conversation.starts_an_answer:
            partings = self._next_turn.partings(conversation, tokens)
            if not params.max_tokens:  # the last message of a warming request may go on
                partings += partings_near_end(tokens)
        shared = _Shared(
            params, eos_ids, grammar, hint, parsing, prompt.messages, history, partings
        )
        return self._requests([tokens], shared, choices)

    def guess(
        self, conversation: Conversation, added: Sequence[Message], salt: str, follows: Requester
    ) -> Request:
        """Returns a request that only prefills the conversation with these messages added."""
        tokens = self._checked(self._next_turn.tokens(conversation, added))
        shared = _Shared(SamplingParams(max_tokens=0, cache_salt=salt), frozenset(), None)
        (request,) = self._requests([tokens], shared, 1)
        request.requester = replace(follows, history=_history_of(conversation), is_guess=True)
        return request

    def completions(
        self, prompts: Iterable[Sequence[int]], params: SamplingParams, choices: int = 1
    ) -> list[Request]:
        """One for each choice, of each prompt in turn."""
        if params.thinking_token_budget is not None:
            raise UsageError("thinking_token_budget needs a list of messages, not a raw prompt")
        checked, eos_ids = list(map(self._checked, prompts)), self._eos_ids(params, (), chat=False)
        shared = _Shared(params, eos_ids, self._constraints.for_text(params, eos_ids))
        return self._requests(checked, shared, choices)

    def _eos_ids(
        self, params: SamplingParams, ends: Sequence[str], *, chat: bool
    ) -> frozenset[int]:
        given = checks.token_ids("stop_token_ids", params.stop_token_ids, self._target.vocab_size)
        usual = () if params.ignore_eos else self.eos_tokens.ids([*params.stop, *ends], chat=chat)
        return frozenset((*given, *usual))

    def _requests(
        self, prompts: Sequence[tuple[int, ...]], shared: _Shared, choices: int
    ) -> list[Request]:
        params, size, requests = shared.params, self._target.vocab_size, list[Request]()
        checks.token_ids("logit_bias", list(params.logit_bias or ()), size)
        prediction = self._prediction(params)
        maskable = [token for token in shared.eos_ids if token < size]
        is_fresh = shared.chat and shared.chat.state != "content"
        # A cut would leave text that no longer matches the schema, the regex or any choice.
        stops = () if params.is_structured else params.stop
        for prompt in prompts:
            seen = sorted(set(prompt)) if params.repetition_penalty != 1 else ()
            requester = Requester(shared.history)
            for choice in range(choices):
                grammar, hint = (
                    given.copy() if given and requests else given
                    for given in (shared.grammar, shared.hint)
                )
                detokenizer = Detokenizer(
                    self.tokenizer,
                    () if is_fresh else prompt,
                    skip_special_tokens=params.skip_special_tokens,
                )
                options = {"grammar": grammar, "eos_ids": maskable, "penalised": seen}
                request = Request(
                    prompt,
                    self._sampler(params, choice=choice, **options),
                    prediction=prediction,
                    eos_ids=shared.eos_ids,
                    context_length=self.context_length,
                    output=OutputProcessor(detokenizer, stops, shared.chat),
                    messages=shared.messages,
                    # Otherwise one request's choices would evict every other prefix.
                    requester=replace(requester, leaves_prefixes=choice == 0),
                    partings=shared.partings,
                    hint=hint,
                    thinking_budget=self._thinking_budget(params),
                )
                requests.append(request)
        return requests

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        if (tokens := params.thinking_token_budget) is None:
            return None
        return ThinkingBudget(tokens, self.prompts.format.reasoning, self.tokenizer)

    def _cannot_fit(self, text: str) -> bool:
        """Whether it is certainly over the context. It reads no further than it takes to know."""
        longest = self.tokenizer.longest_token
        if len(text) - text.count(ESCAPE) * len(ESCAPE) > self.context_length * longest:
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

    def _checked(self, prompt: Sequence[int]) -> tuple[int, ...]:
        if not isinstance(prompt, list) or len(prompt) < self.context_length:  # else no need
            prompt = checks.token_ids("the prompt", prompt, self._target.vocab_size)
        if len(prompt) >= self.context_length:
            raise self._too_long(f"{len(prompt)} tokens")
        if not prompt:
            raise UsageError("the prompt is empty; give some text to continue")
        return tuple(prompt)

    def _prediction(self, params: SamplingParams) -> NDArray[np.int32]:
        """It affects only speed, so text may be cut short, and tokenised in pieces."""
        given = () if params.prediction is None else params.prediction
        if isinstance(given, str):
            limit, tokens = _PREDICTION_CONTEXTS * self.context_length, list[int]()
            for piece in _pieces(given[: 4 * limit]):
                if len(tokens) < limit:
                    tokens += self.tokenizer.encode(piece)
            given = tokens[:limit]
        return np.array(
            checks.token_ids("the prediction", given, self._target.vocab_size), np.int32
        )

    def _too_long(self, length: str) -> ContextError:
        # These are OpenAI's words, by which LiteLLM and others know to shorten a history.
        return ContextError(
            f"This model's maximum context length is {self.context_length} tokens, and the prompt "
            f"has {length}, which leaves no room; shorten it"
        )

    def _sampler(self, params: SamplingParams, **options: Any) -> Sampler:
        if self._verifier == "rejection" and params.seed is not None:
            raise UsageError(
                "a seed cannot be used with the rejection verifier, whose text depends on the "
                "draft; drop the seed, or use the coupled verifier"
            )
        size, options["suppressed"] = self._target.vocab_size, self._suppressed
        if params.temperature == 0:
            return Sampler(params, size, **options)
        if self._verifier == "rejection":
            return RejectionSampler(params, size, random=np.random.default_rng(), **options)
        # This is "auto", since its drafts can be trees and the rejection verifier draws one token.
        seed = secrets.randbits(64) if params.seed is None else params.seed
        return Sampler(params, size, seed=seed, **options)


def _history_of(conversation: Conversation) -> History:
    # A switch such as enable_thinking holds no text to guess, and may change between turns.
    variables = conversation.template_variables.values()
    texts = [value for value in variables if not isinstance(value, bool)]
    return History.of((conversation.functions, texts), conversation.messages)


def _has_only_system_messages(conversation: Conversation) -> bool:
    return system_messages(messages := checked_messages(conversation.messages)) == messages


def _pieces(text: str) -> Iterator[str]:
    """Each is cut before a space if there is one near its end, as most tokenizers would cut it."""
    start = 0
    while start < len(text):
        end = start + PIECE_LENGTH
        if end < len(text) and (space := text.rfind(" ", end - 100, end)) > 0:
            end = space
        yield text[start:end]
        start = end
