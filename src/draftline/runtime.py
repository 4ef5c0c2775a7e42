"""A loaded target with its drafters, engine and scheduler.

`LLM` is the public face of one. The commands, the server, the benchmarks and training use it
directly, through its public members.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

from draftline import checks
from draftline.backends.model import Model
from draftline.backends.selection import BackendSelector, SharedResources, Target
from draftline.engine import streams
from draftline.engine.engine import Engine
from draftline.engine.handles import MAX_RUNNING
from draftline.engine.idle_prefill import IdlePrefill
from draftline.engine.input_processor import InputProcessor
from draftline.engine.kv_budget import KvBudget
from draftline.engine.progress import OnProgress
from draftline.engine.request import Request
from draftline.engine.results import Chunk, Result, collect
from draftline.engine.scheduler import Scheduler
from draftline.errors import UsageError
from draftline.prompts.layouts import as_messages
from draftline.prompts.rows import Prompt
from draftline.sampling.params import SamplingParams
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.planner.planner import Planner
from draftline.spec_decode.planner.policy import FixedChain, FixedTree, Policy
from draftline.spec_decode.registry import Draft, load_drafters, memory_path
from draftline.text.chat import ChatTemplate, Message
from draftline.text.conversation import ChatOptions, Conversation
from draftline.text.encoding import read_text

Input = str | Sequence[int] | Sequence[Message] | Conversation


@dataclass(frozen=True)
class EngineArgs:
    """The arguments of `LLM`, which documents them."""

    model: Any
    _: KW_ONLY
    revision: str | None = None
    lora: Any = None
    draft: Draft = "auto"
    draft_tokens: int | str = "auto"
    tree_nodes: int | None = None
    weights: str = "stored"
    draft_weights: str = "auto"
    verifier: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    device: Any = "auto"
    dtype: Any = "auto"
    tokenizer: Any = None
    trust_remote_code: bool = False
    kv_memory: int | str | None = None
    max_context: int | None = None
    memory: Any = None
    chat_template: Any = None
    thinking: bool | None = None
    prefix_cache: Any = None
    prefix_cache_size: int | str = "20GB"

    def selector(self, shared: SharedResources | None = None) -> BackendSelector:
        names = {field.name for field in fields(BackendSelector)} - {"shared"}
        return BackendSelector(shared=shared, **{name: getattr(self, name) for name in names})


class Runtime:
    def __init__(
        self, target: Target, engine: Engine, inputs: InputProcessor, budget: KvBudget
    ) -> None:
        self.target, self.engine, self.inputs, self.budget = target, engine, inputs, budget
        self.scheduler = Scheduler(engine, budget)
        self.idle_prefill = IdlePrefill(inputs, engine, budget, self.scheduler)

    @classmethod
    def load(
        cls,
        args: EngineArgs,
        *,
        learns: bool = True,
        saves: bool = True,
        fastest: bool = False,
        shared: SharedResources | None = None,
    ) -> "Runtime":
        """`learns` and `saves` are as in `load_drafters`, and `fastest` as in `load_target`."""
        kv_memory = None if args.kv_memory is None else checks.size("kv_memory", args.kv_memory)
        policy = _fixed_policy(args.draft_tokens, args.tree_nodes)
        checks.choice("verifier", args.verifier, ("auto", "coupled", "rejection"))
        memory = memory_path(args.memory, args.draft)
        if not isinstance(args.thinking, bool | None):
            raise UsageError("thinking must be True, False or None")
        template_file = args.chat_template
        source = None if template_file is None else read_text(_path("chat_template", template_file))
        if source is not None and not source.strip():
            raise UsageError(f"the chat template {args.chat_template} is empty; name another file")
        folder = None if args.prefix_cache is None else _path("prefix_cache", args.prefix_cache)
        store_size = checks.size("prefix_cache_size", args.prefix_cache_size)
        selector = args.selector(shared)
        target = selector.load_target(
            args.model, args.revision, args.tokenizer, args.lora, fastest=fastest
        )
        drafters = load_drafters(args.draft, target, memory=memory, learns=learns, saves=saves)
        engine = _engine(target.model, drafters, policy, time.perf_counter)
        budget = KvBudget(engine, kv_memory, args.max_context and selector.max_context)
        template = None
        if source is not None:
            if source.rstrip().endswith("%}"):  # an editor's blank lines would end every prompt
                source = source.rstrip()
            named_tokens = target.checkpoint.tokenizer.named_tokens
            template = ChatTemplate(os.fspath(args.chat_template), source, named_tokens)
            template.check()
        inputs = InputProcessor(
            target.checkpoint,
            target.model.info,
            min(budget.context_length, selector.max_context or budget.context_length),
            args.verifier,
            template,
            args.thinking,
        )
        if folder:
            engine.caches.keep_on_disk(target.backend.prefix_store(folder, store_size))
        return cls(target, engine, inputs, budget)

    def with_drafters(
        self,
        drafters: Iterable[BaseDrafter],
        policy: Policy | None = None,
        *,
        model: Model | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> "Runtime":
        """The same target with an engine of its own, and by default a new planner. A replay gives
        a `model` that stands in for the target's, and its `clock`."""
        target = replace(self.target, model=model or self.target.model)
        engine = _engine(target.model, list(drafters), policy, clock)
        return Runtime(target, engine, self.inputs, KvBudget(engine, self.budget.kv_memory, None))

    def describe(self) -> dict[str, Any]:
        checkpoint = self.target.checkpoint
        lora = {"lora": checkpoint.adapter.name} if checkpoint.adapter else {}
        return {
            "model": {"name": checkpoint.name, "revision": checkpoint.revision, **lora},
            "drafters": [
                {"name": drafter.name, "revision": drafter.revision}
                for drafter in self.engine.drafters
            ],
            "context_length": self.inputs.context_length,
        } | self.target.backend.describe(self.target.model)

    def as_input(self, content: Input, raw: bool = False) -> Input:
        """Text goes through the chat template where the model has one."""
        if isinstance(content, str) and self.inputs.chat_template.exists and not raw:
            return [{"role": "user", "content": content}]
        return content

    def input_for(self, row: Prompt, raw: bool) -> Input:
        """Returns what to send for a row of a prompt file, with any tools that it has."""
        if not (options := row.chat_options):
            return self.as_input(row.content, raw)
        if raw and isinstance(row.content, str):
            raise UsageError(f"{min(options)} needs a list of messages, not a raw prompt")
        return Conversation.of(as_messages(row.content), options)

    def request(
        self,
        prompt: Any,
        params: SamplingParams,
        chat_options: ChatOptions | None = None,
        *,
        chat: bool | None = None,
    ) -> Request:
        """Unless `chat` says, a list that holds a mapping is a conversation."""
        if isinstance(prompt, Conversation):
            return self.inputs.chat(prompt, params)[0]
        if chat is None:
            chat = isinstance(prompt, list | tuple) and any(
                isinstance(item, Mapping) for item in prompt
            )
        if chat:
            return self.inputs.chat(Conversation.of(prompt, chat_options or {}), params)[0]
        for name, value in (chat_options or {}).items():
            if value is not None:
                raise UsageError(f"{name} needs a list of messages, not a raw prompt")
        return self.inputs.completions([self.inputs.encode(prompt)], params)[0]

    def run(self, request: Request) -> Result:
        return collect(streams.stream(self.scheduler, request))

    def stream(
        self, prompt: Input, on_progress: OnProgress | None = None, /, **options: Any
    ) -> Generator[Chunk, None, None]:
        """By default the progress of a long prefill is logged."""
        request = self.request(prompt, *self.split_options(options))
        return streams.stream(self.scheduler, request, on_progress)

    def generate_batch(self, prompts: Sequence[Input], /, **options: Any) -> list[Result]:
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise UsageError("prompts must be a list of prompts; for one, use generate")
        (params, chat_options), requests, results = self.split_options(options), [], {}
        for index, prompt in enumerate(prompts):
            try:
                requests.append((index, self.request(prompt, params, chat_options)))
            except UsageError as error:
                raise UsageError(f"prompt {index}: {error}") from error
        with closing(streams.as_completed(self.scheduler, requests, MAX_RUNNING)) as answers:
            for index, result in answers:
                if isinstance(result, Exception):
                    raise result
                results[index] = result
        return [results[index] for index in sorted(results)]

    def clear_cache(self) -> None:
        self.scheduler.clear_cache()

    def split_options(self, options: dict[str, Any]) -> tuple[SamplingParams, ChatOptions]:
        """A Modelfile's parameters stand in for those that are left out."""
        known = SamplingParams.__annotations__ | ChatOptions.__annotations__
        if unknown := sorted(options.keys() - known.keys()):
            raise UsageError(f"there is no option {unknown[0]}; the options are {', '.join(known)}")
        chat = {name: options.pop(name) for name in ChatOptions.__annotations__ if name in options}
        options = {**self.target.checkpoint.modelfile.options, **options}
        return SamplingParams(**options), cast(ChatOptions, chat)


def _path(name: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"{name} must be a path, not {given!r:.60}")
    return Path(given).expanduser()


def _engine(
    model: Model, drafters: list[BaseDrafter], policy: Policy | None, clock: Callable[[], float]
) -> Engine:
    return Engine(model, drafters, policy or Planner(model.info, clock), clock)


def _fixed_policy(draft_tokens: int | str, tree_nodes: int | None) -> Policy | None:
    if draft_tokens != "auto" and tree_nodes is not None:
        raise UsageError("draft_tokens gives a chain and tree_nodes a tree; set only one of them")
    if draft_tokens != "auto":
        return FixedChain(checks.whole("draft_tokens, unless it is auto,", draft_tokens, 0, 128))
    return None if tree_nodes is None else FixedTree(checks.whole("tree_nodes", tree_nodes, 1, 128))
