"""The public face: load a model, then generate, chat or stream."""

import os
import secrets
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from draftline import checks
from draftline.backends.selection import Backends
from draftline.decoding.noise import Noise
from draftline.decoding.options import Options
from draftline.decoding.verifiers import Coupled, Rejection, Verifier
from draftline.drafters.loading import Draft, DraftLoader
from draftline.engine.engine import Engine
from draftline.engine.guard import name_of
from draftline.engine.planning.fixed import FixedChain, FixedTree
from draftline.engine.planning.planner import Planner
from draftline.engine.planning.policy import Policy
from draftline.engine.request import Request
from draftline.engine.results import Chunk, Result
from draftline.errors import UsageError
from draftline.text.chat import ChatTemplate, Message
from draftline.text.detokenizer import Detokenizer
from draftline.text.endings import Endings
from draftline.text.tokenizer import Tokenizer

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


class LLM:
    """A target model and its drafters. No drafter or setting for one changes the output.

    Args:
        model: A Hugging Face Hub id, a folder, or a transformers model that is already loaded.
        draft: A smaller model; "lookup"; a `Drafter`, or "module:Class"; a list of these; or None.
            "auto" is lookup, plus the target's sibling if one is known.
        draft_tokens: "auto" lets the planner size each draft. A number gives a fixed chain.
        tree_nodes: Gives a tree of this many drafted tokens instead.
        weights: The target's precision: "stored", "f32", "f16", "bf16", "int8" or "int4".
        draft_weights: The same for a draft model.
        verifier: How sampled drafts are checked: "auto", "coupled" or "rejection". The last takes
            no seed.
        backend: "native", "torch", or "auto": a CUDA GPU, else native if it can, else PyTorch.
        device: For PyTorch: "auto", "cpu", "cuda", "cuda:1", "mps" and so on.
        dtype: For PyTorch: "auto" (as stored), "float32", "float16" or "bfloat16".
        tokenizer: For a model that is already loaded: its tokenizer, or a Hub id or folder.
        trust_remote_code: Lets transformers run the code that a model comes with.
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
    ) -> None:
        fixed = _fixed_policy(draft_tokens, tree_nodes)
        self._verifier = checks.choice("verifier", verifier, ("auto", "coupled", "rejection"))
        self._backends = backends = Backends(
            backend=backend,
            device=device,
            dtype=dtype,
            weights=weights,
            draft_weights=draft_weights,
            threads=threads,
            trust_remote_code=trust_remote_code,
        )
        self._files, text, load = backends.open_target(model, tokenizer)
        self._tokenizer = Tokenizer(text)
        self._template = ChatTemplate(text, self._tokenizer)
        self._endings = Endings(text, self._tokenizer)
        target, clock = load(), time.perf_counter
        drafters = DraftLoader(text, self._tokenizer, backends, target.info.rewinds).load(draft)
        self._engine = Engine(
            target, drafters, fixed or Planner(target.info, drafters, clock), clock
        )

    @property
    def drafters(self) -> list[str]:
        """The names of the drafters in use."""
        return [name_of(drafter) for drafter in self._engine.drafters]

    @property
    def has_chat_template(self) -> bool:
        return self._template.exists

    def describe(self) -> dict[str, Any]:
        """What was loaded and how it runs, as JSON values, for the record of an experiment."""
        return {
            "model": {"name": self._files.name, "revision": self._files.revision},
            "drafters": [
                {"name": name_of(drafter), "revision": getattr(drafter, "revision", None)}
                for drafter in self._engine.drafters
            ],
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
        """
        given = locals()
        options = Options(**{option.name: given[option.name] for option in fields(Options)})
        return collect(self._start(self._encode(prompt), options, chat=False))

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
        prompt = self._template.encode(messages, chat_template_kwargs)
        return collect(self._start(prompt, _options(options), chat=True))

    def stream(
        self,
        prompt_or_messages: str | Sequence[int] | Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Chunk, None, None]:
        """Yields tokens as they are committed. Closing or dropping the stream frees the request.

        Text and token ids are continued as by `generate`, and messages answered as by `chat`.
        """
        given: Any = prompt_or_messages
        chat = isinstance(given, list | tuple) and any(isinstance(it, Mapping) for it in given)
        if chat_template_kwargs is not None and not chat:
            raise UsageError("chat_template_kwargs needs a list of messages, not a raw prompt")
        prompt = self._template.encode(given, chat_template_kwargs) if chat else self._encode(given)
        return self._start(prompt, _options(options), chat=chat)

    def clear_cache(self) -> None:
        """Frees the KV caches that are kept so that the next request can reuse their prefix."""
        self._engine.clear_cache()

    def _encode(self, prompt: str | Sequence[int]) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        return self._tokenizer.encode(prompt, add_special_tokens=True) if prompt else []

    def _start(
        self, prompt: Sequence[int], options: Options, *, chat: bool
    ) -> Generator[Chunk, None, None]:
        info = self._engine.target.info
        prompt = checks.token_ids("the prompt", prompt, info.vocab_size)
        checks.token_ids("logit_bias", list(options.logit_bias or ()), info.vocab_size)
        if not prompt:
            raise UsageError("the prompt is empty; give some text to continue")
        if len(prompt) >= info.context_length:
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, which leaves no room in the model's context "
                f"of {info.context_length}; shorten it"
            )
        prediction = () if options.prediction is None else options.prediction
        if isinstance(prediction, str):
            prediction = self._tokenizer.encode(prediction)
        request = Request(
            prompt,
            options,
            prediction=checks.token_ids("the prediction", prediction, info.vocab_size),
            verifier=self._verifier_for(options),
            eos_ids=self._endings.ids(options.stop, chat=chat),
            context_length=info.context_length,
            detokenizer=Detokenizer(self._tokenizer, () if chat else prompt),
            chains_only=not info.trees,
        )
        return self._engine.run(request)

    def _verifier_for(self, options: Options) -> Verifier:
        if self._verifier == "rejection" and options.seed is not None:
            raise UsageError(
                "a seed cannot be used with the rejection verifier, whose text depends on the "
                "draft; drop the seed, or use the coupled verifier"
            )
        if options.temperature == 0:
            return Coupled(None)
        if self._verifier == "rejection":
            return Rejection(np.random.default_rng())
        seed = secrets.randbits(64) if options.seed is None else options.seed
        return Coupled(Noise(seed, self._engine.target.info.vocab_size))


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


def _options(given: GenerateOptions) -> Options:
    known = GenerateOptions.__annotations__
    if unknown := sorted(given.keys() - known.keys()):
        raise UsageError(f"there is no option {unknown[0]}; the options are {', '.join(known)}")
    return Options(**given)


def collect(stream: Iterable[Chunk]) -> Result:
    """Joins the chunks of a whole stream."""
    chunks = list(stream)
    last = chunks[-1]
    assert last.finish_reason and last.stats
    return Result(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=last.logprobs and [it for chunk in chunks for it in chunk.logprobs or ()],
        finish_reason=last.finish_reason,
        stats=last.stats,
    )
