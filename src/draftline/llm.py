"""The public face: load a model, then generate, chat or stream."""

import inspect
from collections.abc import Callable, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, cast

from draftline.engine.results import Chunk, Result
from draftline.runtime import EngineArgs, Input, Runtime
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

    `model` is a Hugging Face Hub id, a folder, a GGUF file, "REPO:QUANT", "ollama:NAME:TAG", a LoRA
    adapter, or a transformers model that is already loaded. `draft` is a smaller model; a head;
    "mtp"; "lookup"; "learned"; "skip", "exit:N" or "self:int4"; a `Drafter`, or "module:Class"; a
    list of these; or None. By default it is chosen for the model. `docs/api.md` has every argument.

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

        The options are vLLM's sampling parameters, such as `max_tokens`, `temperature`, `seed` and
        `stop`; `response_format`, `regex` or `choices` for structured output; `prediction`; and
        `speculate=False` to decode plainly. The default is greedy, unless an Ollama model
        sets its own. `docs/api.md` has them all.
        """
        runtime = self._runtime
        return runtime.run(runtime.request(prompt, *runtime.split_options(options), chat=False))

    def chat(self, messages: Sequence[Message], **options: Any) -> Result:
        """Answers a conversation through the model's chat template.

        `chat_template_kwargs` are variables for the template. `tools`, `tool_choice` and
        `reasoning_effort` are as in OpenAI's API. The other options are `generate`'s.
        """
        runtime = self._runtime
        return runtime.run(runtime.request(messages, *runtime.split_options(options), chat=True))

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
