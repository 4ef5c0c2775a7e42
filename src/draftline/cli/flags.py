"""The flags that commands share. They mirror the arguments of `LLM` and `LLM.generate`.

Commands import the engine only when they run, so that `--help` answers at once.
"""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from draftline import checks
from draftline.cli.foreign_flags import with_our_flags
from draftline.errors import UsageError
from draftline.logger import log
from draftline.text.encoding import read_text

if TYPE_CHECKING:
    from draftline.checkpoint.protocol import Checkpoint
    from draftline.runtime import Runtime
    from draftline.sampling.params import GenerateOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODEL_HELP = "A Hub id, a folder, a GGUF file, REPO:QUANT or ollama:NAME:TAG."


def panel(name: str) -> Callable[..., Any]:
    return functools.partial(typer.Option, rich_help_panel=name)


_model, _sampling = panel("Model"), panel("Sampling")

MaxTokens = Annotated[int, _sampling(min=1, help="The most tokens to generate.")]
MaxTokensOrZero = Annotated[
    int, _sampling(help="The most tokens to generate. With 0 it only fills --prefix-cache.")
]
Prompts = Annotated[
    Path | None, typer.Option(help="JSON, JSON Lines, CSV, or text with a prompt on each line.")
]
Sample = Annotated[int, typer.Option(min=1, help="Use this many, from all over the file.")]
DraftWeights = Annotated[
    str, _model(help="As --weights, for a draft model or a head. auto is int4 or int8, by cost.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Continue the text; skip the chat template.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Speculate = Annotated[bool, typer.Option(help="Use the drafters.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
ShowDrafts = Annotated[
    bool, typer.Option("--show-drafts", help="Colour accepted tokens green, corrected ones red.")
]


@dataclass(frozen=True)
class TargetFlags:
    model: Annotated[
        str,
        _model("--model", "-m", help=MODEL_HELP),
    ] = DEFAULT_MODEL
    revision: Annotated[
        str | None, _model(help="A branch, tag or commit on the Hub. Or write ID@revision.")
    ] = None
    lora: Annotated[
        str | None, _model(metavar="ADAPTER", help="A PEFT adapter to merge into the model.")
    ] = None
    weights: Annotated[str, _model(help="stored, f32, f16, bf16, int8, w8a8 or int4.")] = "stored"
    backend: Annotated[str, _model(help="auto, native or torch.")] = "auto"
    threads: Annotated[int | None, _model(help="By default, one for each core.")] = None
    device: Annotated[str, _model(help="For PyTorch: auto, cpu, cuda, cuda:N or mps.")] = "auto"
    dtype: Annotated[str, _model(help="For PyTorch: auto, float32, float16 or bfloat16.")] = "auto"
    trust_remote_code: Annotated[
        bool, _model("--trust-remote-code", help="Run the code that a model comes with.")
    ] = False
    kv_memory: Annotated[
        str | None,
        _model(help="The most for KV caches, such as 4GB. By default, half of what is free."),
    ] = None
    max_context: Annotated[
        int | None, _model(help="The most tokens in a prompt and its answer.")
    ] = None
    chat_template: Annotated[
        str | None, _model(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None
    thinking: Annotated[
        bool | None,
        _model("--thinking/--no-thinking", help="By default, as the model's template has it."),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """For `EngineArgs`."""
        return asdict(self) | {"draft": None}

    def load(self, changes: dict[str, Any] | None = None, **options: Any) -> "Runtime":
        """`changes` are to the arguments, and `options` are those of `Runtime.load`."""
        from draftline.checkpoint.unrequested import unrequested
        from draftline.cli.display import loading_progress
        from draftline.runtime import EngineArgs, Runtime

        default = unrequested("the default model", "name another with --model")
        with loading_progress(), default if self.model == DEFAULT_MODEL else nullcontext():
            return Runtime.load(EngineArgs(**self.arguments() | (changes or {})), **options)


@dataclass(frozen=True)
class ModelFlags(TargetFlags):
    draft: Annotated[
        list[str] | None,
        _model(
            help="auto (the default), none, mtp, lookup, learned, skip, exit:N, self:int4, a "
            "model, a head, or module:Class with any (arguments). May be repeated."
        ),
    ] = None
    draft_tokens: Annotated[str, _model(help="auto, or the length of a fixed chain.")] = "auto"
    tree_nodes: Annotated[int | None, _model(help="The size of a fixed tree.")] = None
    draft_weights: DraftWeights = "auto"
    verifier: Annotated[str, _model(help="auto, coupled or rejection.")] = "auto"
    memory: Annotated[
        str | None,
        _model(metavar="FILE", help="Keep what is learned here. It holds fragments of past text."),
    ] = None
    prefix_cache: Annotated[
        str | None, _model(metavar="DIR", help="Keep prompts' caches here, for later runs.")
    ] = None
    prefix_cache_size: Annotated[str, _model(help="The most that it may hold.")] = "20GB"
    trace: Annotated[
        str | None, _model(metavar="FILE", help="Write each step's draft tree as a JSON line.")
    ] = None

    def load(self, changes: dict[str, Any] | None = None, **options: Any) -> "Runtime":
        """Only the runtime of the flags themselves is traced, not one with `changes`."""
        from draftline.engine.trace import Trace

        trace = Trace(Path(self.trace)) if self.trace is not None and not changes else None
        runtime = super().load(changes, **options)
        runtime.engine.trace = trace
        return runtime

    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = asdict(self) | {"draft": self.draft or "auto"}
        del arguments["trace"]
        allow_imports(self.draft or ())
        if self.draft_tokens.isdecimal():
            arguments["draft_tokens"] = int(self.draft_tokens)
        return arguments


def allow_imports(drafts: Iterable[str]) -> None:
    """A drafter named as module:Class may be in the current folder."""
    from draftline.spec_decode.registry import IMPORT_PATH

    if any(map(IMPORT_PATH.fullmatch, drafts)):
        sys.path.append(os.getcwd())


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[float, _sampling(help="0 is greedy.")] = 0
    top_k: Annotated[int | None, _sampling(help="Keep this many of the best tokens.")] = None
    top_p: Annotated[float, _sampling(help="Keep this much probability.")] = 1
    min_p: Annotated[float, _sampling(help="Keep tokens this likely, relative to the best.")] = 0
    seed: Annotated[int | None, _sampling(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling(help="A string that ends the answer.")] = None
    logit_bias: Annotated[
        list[str] | None, _sampling(metavar="ID=BIAS", help="Adds to a token's logit.")
    ] = None
    repetition_penalty: Annotated[float, _sampling(help="Above 1, discourages repeats.")] = 1
    presence_penalty: Annotated[float, _sampling(help="Taken from each token used.")] = 0
    frequency_penalty: Annotated[float, _sampling(help="Taken for each use of a token.")] = 0
    min_tokens: Annotated[int, _sampling(help="The answer cannot end before this many.")] = 0
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Go on past the end.")] = False
    regex: Annotated[str | None, _sampling(help="A pattern that the answer must match.")] = None
    grammar: Annotated[str | None, _sampling(help="A GBNF grammar for the answer.")] = None
    thinking_token_budget: Annotated[
        int | None, _sampling(help="Close the reasoning after this many tokens.")
    ] = None
    prediction: Annotated[
        Path | None, typer.Option(help="A file that much of the answer is expected to repeat.")
    ] = None
    response_format: Annotated[
        str | None, typer.Option(help="json_object, or a file with a JSON schema for the answer.")
    ] = None

    def changed(self) -> dict[str, str]:
        """The flags that bear on an answer and are not at their defaults."""
        given, usual = self.options(), SamplingFlags().options()
        names = given.keys() - {"prediction"}
        return {name: str(given.get(name)) for name in names if given.get(name) != usual.get(name)}

    def options(self, **more: object) -> "GenerateOptions":
        """Checked here, so that a mistake does not wait for the model to load."""
        from draftline.sampling.params import SamplingParams

        given: dict[str, Any] = (
            asdict(self) | {"logit_bias": dict(map(_bias, self.logit_bias or ()))} | more
        )
        given["prediction"] = self.prediction and read_text(self.prediction)
        given["response_format"] = _response_format(self.response_format)
        SamplingParams(**given)
        return given


def _response_format(given: str | None) -> object:
    """A file, or the text itself, holds a schema or a whole response_format."""
    if given is None or given in ("text", "json_object"):
        return given and {"type": given}
    try:
        value = json.loads(given if given.lstrip().startswith("{") else read_text(Path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(
            f"the schema in {given:.60} is not valid JSON ({error}); mend it"
        ) from None
    if isinstance(value, dict) and value.get("type") in ("text", "json_object", "json_schema"):
        return value
    return {"type": "json_schema", "json_schema": {"schema": value}}


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise UsageError(f"--logit-bias takes ID=BIAS, such as 504=-2.5, not {text!r}") from None


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the user set that flag, even to its default."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def modelfile_options(context: typer.Context, checkpoint: "Checkpoint") -> "GenerateOptions":
    """Those of an Ollama model that no flag overrides."""
    options = checkpoint.modelfile.options
    return {name: value for name, value in options.items() if not is_given(context, name)}


class Command(TyperCommand):
    """Shows a switch bare. Typer would put `<bool>` after it, as if it took a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if isinstance(option, TyperOption)]
        takes_value = {
            name: not option.is_flag
            for option in options
            for name in (*option.opts, *option.secondary_opts)
        }
        return super().parse_args(ctx, with_our_flags(args, takes_value))

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""
        return parameters


def _set_log_level(level: str | None) -> None:
    if level is not None:
        levels = ("debug", "info", "warning", "error")
        log.setLevel(checks.choice("--log-level", level.lower(), levels).upper())


LogLevel = Annotated[
    str | None,
    typer.Option(
        callback=_set_log_level, help="debug, which shows tracebacks; info; warning; or error."
    ),
]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each parameter that is a dataclass, in its place, and the flag
    that every command has."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)
    parameters.append(
        inspect.Parameter("log_level", parameter.KEYWORD_ONLY, default=None, annotation=LogLevel)
    )

    @functools.wraps(command)
    def run(log_level: str | None, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
