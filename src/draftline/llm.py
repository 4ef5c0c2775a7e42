"""The public face: load a model, then generate, chat or stream."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from draftline import checks
from draftline.backends.model import Model
from draftline.backends.selection import Backends
from draftline.engine import streams
from draftline.engine.engine import Engine
from draftline.engine.input_processor import InputProcessor, Vocabulary
from draftline.engine.kv_budget import KvBudget
from draftline.engine.request import Request
from draftline.engine.results import Chunk, Result, collect
from draftline.engine.scheduler import MAX_RUNNING, Scheduler
from draftline.errors import UsageError
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.guard import name_of
from draftline.spec_decode.planner.fixed import FixedChain, FixedTree
from draftline.spec_decode.planner.planner import Planner
from draftline.spec_decode.planner.policy import Policy
from draftline.spec_decode.protocol import Drafter
from draftline.spec_decode.registry import Draft, DraftLoader
from draftline.text.chat import Message

if TYPE_CHECKING:
    from torch.nn import Module


class GenerateOptions(TypedDict, total=False):
    """The options of `LLM.generate`, which `chat` and `stream` take too."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    speculate: bool
    prediction: str | Sequence[int] | None
    response_format: Mapping[str, Any] | None
    cache_salt: str


Input = str | Sequence[int] | Sequence[Message]


class LLM:
    """A target model and its drafters. No drafter or setting for one changes the output.

    Any number of threads may use it at once, and their requests share passes.

    Args:
        model: A Hugging Face Hub id, a folder, or a transformers model that is already loaded.
        draft: A smaller model; an EAGLE or Medusa head; "lookup"; "skip", "exit:N" or "self:int4";
            a `Drafter`, or "module:Class"; a list of these; or None. "auto" is lookup, plus the
            target's sibling if one is known.
        draft_tokens: "auto" lets the planner size each draft. A number gives a fixed chain.
        tree_nodes: Gives a tree of this many drafted tokens instead.
        weights: The target's precision: "stored", "f32", "f16", "bf16", "int8", "w8a8" or "int4".
        draft_weights: The same for a draft model or a head.
        verifier: How sampled drafts are checked: "auto", "coupled" or "rejection". The last takes
            no seed.
        backend: "native", "torch", or "auto": a CUDA GPU, else native if it can, else PyTorch.
        device: For PyTorch: "auto", "cpu", "cuda", "cuda:1", "mps" and so on.
        dtype: For PyTorch: "auto" (as stored), "float32", "float16" or "bfloat16".
        tokenizer: For a model that is already loaded: its tokenizer, or a Hub id or folder.
        trust_remote_code: Lets transformers run the code that a model comes with.
        kv_memory: The most for KV caches, in bytes or as "4GB". By default, half of what is free.
        max_context: The most tokens in a prompt and its answer, if fewer than the model allows.
        threads: By default, one for each core that the process may use.

    Raises:
        ModelError: A model cannot be found, read or run.
        UsageError: An argument is not valid.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Module",
        *,
        draft: Draft = "auto",
        draft_tokens: int | str = "auto",
        tree_nodes: int | None = None,
        weights: str = "stored",
        draft_weights: str = "int8",
        verifier: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        device: Any = "auto",
        dtype: Any = "auto",
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        kv_memory: int | str | None = None,
        max_context: int | None = None,
    ) -> None:
        kv_memory = None if kv_memory is None else checks.size("kv_memory", kv_memory)
        max_context = None if max_context is None else checks.whole("max_context", max_context, 2)
        fixed = _fixed_policy(draft_tokens, tree_nodes)
        checks.choice("verifier", verifier, ("auto", "coupled", "rejection"))
        self._backends = backends = Backends(
            backend=backend,
            device=device,
            dtype=dtype,
            weights=weights,
            draft_weights=draft_weights,
            threads=threads,
            trust_remote_code=trust_remote_code,
        )
        self._files, text_files, load = backends.open_target(model, tokenizer)
        text = Vocabulary(text_files)
        target = load()
        self._drafts = DraftLoader(text_files, text.tokenizer, backends, target, self._files)
        self._kv_memory = kv_memory
        budget = self._use(target, self._drafts.load(draft), fixed, max_context)
        self._intake = InputProcessor(text, target.info, budget.context_length, verifier)

    @property
    def drafters(self) -> list[str]:
        """The names of the drafters in use."""
        return [name_of(drafter) for drafter in self._engine.drafters]

    @property
    def has_chat_template(self) -> bool:
        return self._intake.text.template.exists

    def describe(self) -> dict[str, Any]:
        """What was loaded and how it runs, as JSON values, for the record of an experiment."""
        return {
            "model": {"name": self._files.name, "revision": self._files.revision},
            "drafters": [
                {"name": name_of(drafter), "revision": getattr(drafter, "revision", None)}
                for drafter in self._engine.drafters
            ],
            "context_length": self._intake.context_length,
        } | self._backends.describe(self._engine.target)

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int = 512,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        speculate: bool = True,
        prediction: str | Sequence[int] | None = None,
        response_format: Mapping[str, Any] | None = None,
        cache_salt: str = "",
    ) -> Result:
        """Continues raw text or token ids.

        Args:
            max_tokens: The most to generate. The model's context is a limit too.
            temperature: 0 is greedy.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest tokens that make up this much probability.
            min_p: Sample among tokens at least this share as likely as the best.
            seed: Makes sampling repeatable, with or without a draft.
            stop: Strings that end the answer. They are left out of its text.
            logprobs: Report each token's logprob and this many of the best, before any rule.
            logit_bias: What to add to the logits of some token ids, from -100 to 100.
            repetition_penalty: Above 1, discourages tokens in the prompt or the answer.
            presence_penalty: Taken from the logit of each token in the answer.
            frequency_penalty: The same, for each time that it occurs.
            speculate: False decodes plainly.
            prediction: Text that much of the answer is expected to repeat, such as the file being
                edited. It only affects speed.
            response_format: As in OpenAI's API: holds the answer to JSON, or to a JSON schema.
            cache_salt: Only requests with the same salt share cached prefixes.
        """
        given = locals()
        options = SamplingParams(
            **{option.name: given[option.name] for option in fields(SamplingParams)}
        )
        return self._answer(self._request(prompt, options, chat=False))

    def chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Result:
        """Answers a conversation through the model's chat template.

        `chat_template_kwargs` are variables for the template. The options are `generate`'s.
        """
        return self._answer(
            self._request(messages, _options(options), chat_template_kwargs, chat=True)
        )

    def generate_batch(
        self,
        prompts: Sequence[Input],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Result]:
        """Answers many prompts together, each as `stream` would alone. Results are in order."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError("prompts must be a list of prompts; for one, use generate")
        checked, requests, results = _options(options), [], {}
        for index, prompt in enumerate(prompts):
            try:
                requests.append((index, self._request(prompt, checked, chat_template_kwargs)))
            except UsageError as error:
                raise UsageError(f"prompt {index}: {error}") from error
        with closing(streams.as_completed(self._scheduler, requests, MAX_RUNNING)) as answers:
            for index, result in answers:
                if isinstance(result, Exception):
                    raise result
                results[index] = result
        return [results[index] for index in sorted(results)]

    def stream(
        self,
        prompt_or_messages: Input,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Chunk, None, None]:
        """Yields tokens as they are committed. Closing or dropping the stream frees the request.

        Text and token ids are continued as by `generate`, and messages answered as by `chat`.
        """
        request = self._request(prompt_or_messages, _options(options), chat_template_kwargs)
        return streams.stream(self._scheduler, request)

    def clear_cache(self) -> None:
        """Frees the KV caches that are kept so that later requests can reuse their prefixes."""
        self._scheduler.clear_cache()

    def _use(
        self,
        target: Model,
        drafters: Sequence[Drafter],
        fixed: Policy | None,
        context: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> KvBudget:
        policy = fixed or Planner(target.info, drafters, clock)
        self._engine = Engine(target, drafters, policy, clock)
        budget = KvBudget(self._engine, self._kv_memory, context)
        self._scheduler = Scheduler(self._engine, budget)
        return budget

    def _redrafted(self, drafters: Sequence[Drafter], fixed: Policy | None = None) -> "LLM":
        """The same target, with other drafters and an engine of its own."""
        other = copy(self)
        other._use(self._engine.target, drafters, fixed)
        return other

    def _request(
        self,
        given: Any,
        options: SamplingParams,
        variables: Mapping[str, Any] | None = None,
        *,
        chat: bool | None = None,
    ) -> Request:
        if chat is None:
            chat = isinstance(given, list | tuple) and any(isinstance(it, Mapping) for it in given)
        if variables is not None and not chat:
            raise UsageError("chat_template_kwargs needs a list of messages, not a raw prompt")
        prompt = self._intake.encode_chat(given, variables) if chat else self._intake.encode(given)
        return self._intake.requests(prompt, options, chat=chat)[0]

    def _answer(self, request: Request) -> Result:
        return collect(streams.stream(self._scheduler, request))


def as_input(llm: LLM, content: Input, raw: bool = False) -> Input:
    """Text goes through the chat template where the model has one."""
    if isinstance(content, str) and llm.has_chat_template and not raw:
        return [{"role": "user", "content": content}]
    return content


def _fixed_policy(draft_tokens: int | str, tree_nodes: int | None) -> Policy | None:
    if draft_tokens == "auto":
        return (
            None
            if tree_nodes is None
            else FixedTree(checks.whole("tree_nodes", tree_nodes, 1, 128))
        )
    if tree_nodes is not None:
        raise UsageError("draft_tokens gives a chain and tree_nodes a tree; set only one of them")
    return FixedChain(checks.whole("draft_tokens, unless it is auto,", draft_tokens, 0, 128))


def _options(given: GenerateOptions) -> SamplingParams:
    known = GenerateOptions.__annotations__
    if unknown := sorted(given.keys() - known.keys()):
        raise UsageError(f"there is no option {unknown[0]}; the options are {', '.join(known)}")
    return SamplingParams(**given)
