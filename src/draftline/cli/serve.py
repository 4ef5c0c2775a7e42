"""`draftline serve`"""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftline.cli import flags
from draftline.cli.settings import read_settings
from draftline.errors import DraftlineError, UsageError

if TYPE_CHECKING:
    from draftline.server.service import Service

_KEY_VARIABLE = "DRAFTLINE_API_KEY"
_FOR_ONE_MODEL = ("revision", "lora", "chat_template", "memory", "trace")
_ray, _several = flags.panel("Replicas"), flags.panel("Several models")
_default = flags.panel("Defaults, in place of the model's")


@dataclass(frozen=True)
class _ModelFlags(flags.ModelFlags):
    model: Annotated[
        list[str] | None,
        flags.panel("Model")("--model", "-m", help=f"{flags.MODEL_HELP} May be repeated."),
    ] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class _Defaults:
    temperature: Annotated[float | None, _default()] = None
    top_k: Annotated[int | None, _default()] = None
    top_p: Annotated[float | None, _default()] = None
    min_p: Annotated[float | None, _default()] = None
    seed: Annotated[int | None, _default()] = None
    repetition_penalty: Annotated[float | None, _default()] = None
    presence_penalty: Annotated[float | None, _default()] = None
    frequency_penalty: Annotated[float | None, _default()] = None

    def options(self) -> dict[str, Any]:
        from draftline.sampling.params import SamplingParams

        given = {name: value for name, value in asdict(self).items() if value is not None}
        SamplingParams(**given)
        return given


def serve(
    models: Annotated[list[str] | None, typer.Argument(help="As --model.")] = None,
    *,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            is_eager=True,
            callback=read_settings,
            help="TOML, with flags' names as keys.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="8000, or 11434 with --ollama. 0 takes a free one."),
    ] = None,
    served_name: Annotated[
        list[str] | None, typer.Option(help="The model's name to clients. May be repeated.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar=_KEY_VARIABLE, help="What clients must send. Repeat for each tenant."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most answers under way or waiting; then 429.")
    ] = 512,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="A web page's origin to allow by CORS. May be repeated."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="A Host header to accept on loopback with no key. May be repeated."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="A cap on every answer.")] = None,
    model: _ModelFlags,
    defaults: _Defaults,
    ollama: Annotated[bool, _several("--ollama", help="Serve all of Ollama's store.")] = False,
    memory_budget: Annotated[
        str | None, _several(help="For all weights and KV caches. By default, 80% of what is free.")
    ] = None,
    keep_alive: Annotated[str, _several(help="How long an idle model stays; -1 for ever.")] = "5m",
    embedding_model: Annotated[
        list[str] | None,
        _several(metavar="[NAME=]ID", help="One for sentence-transformers. May be repeated."),
    ] = None,
    replicas: Annotated[int | None, _ray(min=1, help="Run this many copies on Ray Serve.")] = None,
    gpus_per_replica: Annotated[float | None, _ray(min=0, help="By default, up to one.")] = None,
    ray_address: Annotated[str | None, _ray(help="A cluster. By default, this machine.")] = None,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, with a playground at /."""
    sources = [*dict.fromkeys([*(models or ()), *_unsplit("DRAFTLINE_MODEL", model.model)])]
    sources = sources or [flags.DEFAULT_MODEL] * (not ollama)
    is_pool = ollama or len(sources) > 1
    if replicas is None and (gpus_per_replica or ray_address):
        raise UsageError("--gpus-per-replica and --ray-address are for replicas; add --replicas N")
    if replicas and sys.platform == "win32":
        raise UsageError("replicas do not run on Windows; leave out --replicas, or use WSL 2")
    if replicas and model.trace:
        raise UsageError("--trace follows one engine; leave out --replicas")
    for_one = {name: getattr(model, name) for name in _FOR_ONE_MODEL} | {"replicas": replicas}
    for name in filter(for_one.get, for_one if is_pool else ()):
        raise UsageError(f"--{name.replace('_', '-')} is for one model; serve only one with it")
    if memory_budget and not is_pool:
        raise UsageError("--memory-budget is for several models; for one, use --kv-memory")
    keys = _unsplit(_KEY_VARIABLE, api_key)
    if not all(map(str.strip, keys)):
        raise UsageError("the API key is empty; give one, or leave out --api-key")
    _require("ray", ["ray"] if replicas else [])
    _require("server", ["fastapi", "uvicorn", "prometheus_client"])
    _require("embeddings", ["sentence_transformers"] if embedding_model else [])

    from draftline.server import listener as http
    from draftline.server.app import Settings
    from draftline.server.catalogue import Catalogue
    from draftline.server.embeddings import Embedder
    from draftline.server.service import LocalService

    settings = Settings(
        Catalogue(_by_name(sources, served_name or ()), with_store=ollama),
        keys,
        max_queue,
        origins=tuple(origin.rstrip("/") for origin in allow_origin or ()),
        hosts=(host, *(allow_host or ())),
        default_options=defaults.options(),
        max_tokens=max_tokens,
    )
    values: dict[str, Any] = asdict(model) | {"model": next(iter(sources), "")}
    first = flags.ModelFlags(**values)
    port = (http.OLLAMA_PORT if ollama else 8000) if port is None else port
    with http.bind(host, port, keyed=bool(keys)) as listener:
        embedders = {
            given.partition("=")[0]: Embedder(
                given.split("=", 1)[-1], model.threads, model.trust_remote_code
            )
            for given in embedding_model or ()
        }
        running: AbstractContextManager[Service]
        if replicas:
            from draftline.server.replicas import on_ray

            running = on_ray(first.arguments(), replicas, gpus_per_replica, ray_address, max_queue)
        elif is_pool:
            running = _pool(first.arguments(), sources, ollama, memory_budget, keep_alive)
        else:
            # No client's drafts may come from another's text, unless the operator asks for that.
            running = closing(LocalService(first.load(learns=False)))
        with running as service:
            http.serve(service, replace(settings, embedders=embedders), listener)


def _unsplit(variable: str, values: Sequence[str] | None) -> tuple[str, ...]:
    """Typer splits a repeatable flag's variable at its spaces, but here it holds one value."""
    whole = os.environ.get(variable)
    return (whole,) if whole and [*(values or ())] == whole.split() else tuple(values or ())


def _require(extra: str, modules: Iterable[str]) -> None:
    if not all(map(find_spec, modules)):
        raise DraftlineError(f'the {extra} extra is needed; run `pip install "draftline[{extra}]"`')


def _by_name(sources: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    if len(sources) == 1 and names:
        return dict.fromkeys(names, sources[0])
    if names and len({*names}) != len(sources):
        raise UsageError(
            f"the models are {', '.join(sources):.200}; give each a --served-name of its own"
        )
    return dict(zip(names or sources, sources, strict=False))


def _pool(
    arguments: dict[str, Any], sources: Sequence[str], ollama: bool, budget: str | None, idle: str
) -> "AbstractContextManager[Service]":
    """A mistake in a flag or a name shows now, and not at the first request."""
    from draftline.checkpoint.gguf.ollama import manifests_by_name
    from draftline.runtime import EngineArgs
    from draftline.server.api.ollama_schema import duration_seconds
    from draftline.server.model_pool import ModelPool

    try:
        keep_alive = duration_seconds(idle)
    except ValueError as error:
        raise UsageError(f"--keep-alive is {idle!r:.60}; {error}") from None
    selector = EngineArgs(**arguments).selector()
    if ollama:
        manifests_by_name()
    for source in sources:
        selector.open(source).weight_bytes()  # which downloads them
    return closing(ModelPool(arguments, budget, keep_alive))
