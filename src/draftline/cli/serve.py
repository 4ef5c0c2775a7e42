"""`draftline serve`"""

import os
import sys
from contextlib import closing
from importlib.util import find_spec
from typing import Annotated

import typer

from draftline.cli import flags
from draftline.cli.settings import read_settings
from draftline.errors import DraftlineError, UsageError

_KEY_VARIABLE = "DRAFTLINE_API_KEY"
_ray = flags.panel("Replicas")


def serve(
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
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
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
    model: flags.ModelFlags,
    replicas: Annotated[int | None, _ray(min=1, help="Run this many copies on Ray Serve.")] = None,
    gpus_per_replica: Annotated[float | None, _ray(min=0, help="By default, up to one.")] = None,
    ray_address: Annotated[str | None, _ray(help="A cluster. By default, this machine.")] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, with a playground at /."""
    if replicas is None and (gpus_per_replica or ray_address):
        raise UsageError("--gpus-per-replica and --ray-address are for replicas; add --replicas N")
    if replicas and sys.platform == "win32":
        raise UsageError("replicas do not run on Windows; leave out --replicas, or use WSL 2")
    if replicas and model.trace:
        raise UsageError("--trace follows one engine; leave out --replicas")
    keys, variable = tuple(api_key or ()), os.environ.get(_KEY_VARIABLE)
    if variable and keys == tuple(variable.split()):  # typer has split one key at its spaces
        keys = (variable,)
    if not all(map(str.strip, keys)):
        raise UsageError("the API key is empty; give one, or leave out --api-key")
    needs = {"server": ("fastapi", "uvicorn", "prometheus_client")}
    for extra, modules in (({"ray": ("ray",)} if replicas else {}) | needs).items():
        if not all(map(find_spec, modules)):
            raise DraftlineError(
                f'the {extra} extra is needed; run `pip install "draftline[{extra}]"`'
            )

    from draftline.server import listener as http
    from draftline.server.app import Settings

    origins = tuple(origin.rstrip("/") for origin in allow_origin or ())
    hosts = (host, *(allow_host or ()))
    settings = Settings(tuple(served_name or [model.model]), keys, max_queue, origins, hosts)
    with http.bind(host, port, keyed=bool(keys)) as listener:
        if replicas:
            from draftline.server.replicas import on_ray

            with on_ray(
                model.arguments(), replicas, gpus_per_replica, ray_address, max_queue
            ) as ray:
                http.serve(ray, settings, listener)
        else:
            from draftline.server.service import LocalService

            # No client's drafts may come from another's text, unless the operator asks for that.
            with closing(LocalService(model.load(learns=False))) as local:
                http.serve(local, settings, listener)
