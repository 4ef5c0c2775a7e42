"""The public face: load a model, then generate, chat or stream."""

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, cast

from draftline.engine.results import Chunk, Result
from draftline.runtime import EngineArgs, Input, Runtime, split_options
from draftline.text.chat import Message

_Fields = ParamSpec("_Fields")


def _takes(
    declared: Callable[_Fields, object],
) -> Callable[[Any], Callable[Concatenate[Any, _Fields], None]]:
    """Gives a method the parameters of a dataclass, for editors and for `help`."""

    def decorate(method: Any) -> Any:
        method.__signature__ = inspect.signature(cast(type, declared).__init__)  # type: ignore[misc]
        return method

    return decorate


class LLM:
    """A target model and its drafters. No drafter or setting for one changes the output.

    Any number of threads may use it at once, and their requests share passes.

    Args:
        model: A Hugging Face Hub id, a folder, a GGUF file, "REPO:QUANT", "ollama:NAME:TAG", a LoRA
            adapter, or a transformers model that is already loaded.
        revision: A branch, tag or commit on the Hub. `ID@revision` says the same, also for a draft.
        lora: The folder or Hub id of a PEFT adapter, which is merged into the model.
        draft: A smaller model; a head; "mtp"; "lookup"; "learned"; "skip", "exit:N" or "self:int4";
            a `Drafter`, or "module:Class"; a list of these; or None. "auto" is lookup and learned,
            plus the target's own head, or its sibling, or else a small model of another family.
        draft_tokens: "auto" lets the planner size each draft. A number gives a fixed chain.
        tree_nodes: Gives a tree of this many drafted tokens instead.
        weights: The target's precision: "stored", "f32", "f16", "bf16", "int8", "w8a8" or "int4".
        draft_weights: The same for a draft model or a head. "auto" is int4 for a draft model that
            costs much beside its target, and otherwise int8.
        verifier: How sampled drafts are checked: "auto", "coupled" or "rejection". The last takes
            no seed.
        backend: "native", "torch", or "auto": a CUDA GPU, else native if it can, else PyTorch.
        device: For PyTorch: "auto", "cpu", "cuda", "cuda:1", "mps" and so on.
        dtype: For PyTorch: "auto" (as stored), "float32", "float16" or "bfloat16".
        tokenizer: For a model that is already loaded: its tokenizer, or a Hub id or folder.
        trust_remote_code: Lets transformers run the code that a model comes with.
        kv_memory: The most for KV caches, in bytes or as "4GB". By default, half of what is free.
        max_context: The most tokens in a prompt and its answer, if fewer than the model allows.
        memory: A file that keeps what "learned" has learned. It holds fragments of past text.
        chat_template: A Jinja file to use in place of the model's template.
        thinking: Turns a model's reasoning on or off, unless a request sets `reasoning_effort`.
        prefix_cache: A folder that keeps prompts' caches for later processes.
        prefix_cache_size: The most that it may hold, in bytes or as "20GB".
        threads: By default, one for each core that the process may use.

    Raises:
        ModelError: A model cannot be found, read or run.
        UsageError: An argument is not valid.
    """

    @_takes(EngineArgs)
    def __init__(self, *arguments: Any, **named: Any) -> None:
        self._runtime = Runtime.load(EngineArgs(*arguments, **named))

    @property
    def drafters(self) -> list[str]:
        """The names of the drafters in use."""
        return [drafter.name for drafter in self._runtime.engine.drafters]

    @property
    def has_chat_template(self) -> bool:
        return self._runtime.inputs.chat_template.exists

    def describe(self) -> dict[str, Any]:
        """What was loaded and how it runs, as JSON values, for the record of an experiment."""
        return self._runtime.describe()

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Result:
        """Continues raw text or token ids.

        Args:
            max_tokens: The most to generate. The model's context is a limit too.
            temperature: 0 is greedy.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest tokens that make up this much probability.
            min_p: Sample among tokens at least this share as likely as the best.
            seed: Makes sampling repeatable, with or without a draft.
            stop: Strings that end the answer. They are left out of its text.
            logprobs: Report each token's logprob and this many of the best, from the raw logits.
            logit_bias: What to add to the logits of some token ids, from -100 to 100.
            repetition_penalty: Above 1, discourages tokens in the prompt or the answer.
            presence_penalty: Taken from the logit of each token in the answer.
            frequency_penalty: The same, for each time that it occurs.
            speculate: False decodes plainly.
            prediction: Text that much of the answer is expected to repeat, such as the file being
                edited. It only affects speed.
            response_format: As in OpenAI's API: holds the answer to JSON, or to a JSON schema.
            cache_salt: Only requests with the same salt share cached prefixes and what is learned.
            regex: Holds the answer to this pattern.
            choices: Holds the answer to one of these strings.
            min_tokens: The answer cannot end before it has this many.
            ignore_eos: True goes on past the model's end-of-sequence tokens.
            stop_token_ids: Further tokens that end the answer.
            skip_special_tokens: False keeps their text in the answer.
            prompt_logprobs: As `logprobs`, for each token of the prompt but the first.
        """
        return self._runtime.run(self._runtime.request(prompt, *split_options(options), chat=False))

    def chat(self, messages: Sequence[Message], **options: Any) -> Result:
        """Answers a conversation through the model's chat template.

        `chat_template_kwargs` are variables for the template. `tools`, `tool_choice` and
        `reasoning_effort` are as in OpenAI's API. The other options are `generate`'s.
        """
        return self._runtime.run(
            self._runtime.request(messages, *split_options(options), chat=True)
        )

    def generate_batch(self, prompts: Sequence[Input], **options: Any) -> list[Result]:
        """Answers many prompts together, each as `stream` would alone. Results are in order."""
        return self._runtime.generate_batch(prompts, **options)

    def stream(self, prompt_or_messages: Input, **options: Any) -> Generator[Chunk, None, None]:
        """Yields tokens as they are committed. Closing or dropping the stream frees the request.

        Text and token ids are continued as by `generate`, and messages answered as by `chat`.
        """
        return self._runtime.stream(prompt_or_messages, **options)

    def clear_cache(self) -> None:
        """Frees the KV caches that are kept so that later requests can reuse their prefixes.
        What was learned stays, but no answer so far will draft for its own prompt."""
        self._runtime.clear_cache()
