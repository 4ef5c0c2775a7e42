"""All that was released is still there: exports, signatures, flags, routes, metrics, JSON keys.

`surface.txt` has one fact a line. `python tests/released/record.py surface` adds new ones.
"""

import dataclasses
import inspect
import json
import urllib.request
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families
from support.serving import HELLO, Server
from support.shapes import key_paths

import draftline
from draftline.cli.main import app

SURFACE = Path(__file__).with_name("surface.txt")
TOOL = {"type": "function", "function": {"name": "wave"}}
REQUESTS = {
    "chat": ("chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
    "tool call": (
        "chat/completions",
        {"messages": HELLO, "tools": [TOOL], "tool_choice": "required", "max_tokens": 90},
    ),
    "completion": ("completions", {"prompt": "ab", "logprobs": 0, "echo": False}),
    "refusal": ("completions", {"prompt": "ab", "best_of": 3}),
}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "include_sources": True}}


def parameters(name, function):
    found = inspect.signature(function).parameters.values()
    required = [
        parameter.name
        for parameter in found
        if parameter.default is parameter.empty and "VAR" not in parameter.kind.name
    ]
    yield f"{name} requires {', '.join(required) or 'nothing'}"
    for index, parameter in enumerate(found):
        place = "by keyword" if "KEYWORD_ONLY" in parameter.kind.name else f"at {index}"
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name} takes further keywords"
        elif parameter.default is parameter.empty:
            yield f"{name} takes {parameter.name} {place}"
        else:
            yield f"{name} takes {parameter.name} {place}, by default {parameter.default!r}"


def library():
    for name in draftline.__all__:
        exported = getattr(draftline, name)
        yield f"draftline exports {name}"
        if issubclass(exported, Exception):
            yield from (f"{name} is a {base.__name__}" for base in exported.__mro__[1:])
            continue
        if not getattr(exported, "_is_protocol", False):
            yield from parameters(name, exported)
        if dataclasses.is_dataclass(exported):
            yield from (f"{name} has {field.name}" for field in dataclasses.fields(exported))
        for member, value in vars(exported).items():
            if not member.startswith("_"):
                yield f"{name} has {member}"
                if inspect.isfunction(value):
                    yield from parameters(f"{name}.{member}", value)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        required = [option.name for option in command.params if option.required]
        yield f"draftline {name} requires {', '.join(required) or 'nothing'}"
        for option in command.params:
            traits = [f"by default {option.default!r}"]
            traits += ["a switch"] * getattr(option, "is_flag", False)
            traits += ["repeatable"] * option.multiple
            traits += [f"or ${option.envvar}"] * bool(option.envvar)
            for flag in (*option.opts, *option.secondary_opts):
                yield f"draftline {name} {flag}: {', '.join(traits)}"


def fetch(url, body=None):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def replies(url):
    for name, (route, body) in REQUESTS.items():
        for kind, more in (("whole", {}), ("streamed", STREAMED)):
            status, text = fetch(f"{url}/v1/{route}", {"max_tokens": 8, "seed": 0} | body | more)
            yield f"a {kind} {name} has status {status}"
            for data in text.replace("data: ", "").replace("[DONE]", "").split("\n"):
                paths = key_paths(json.loads(data or "{}"), opaque=("top_logprobs", "by_drafter"))
                yield from (f"a {kind} {name} has {path}" for path in paths)


def routes(url):
    described = json.loads(fetch(f"{url}/openapi.json")[1])
    for path, methods in described["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for name, schema in described["components"]["schemas"].items():
        yield f"schema {name} requires {', '.join(schema.get('required', ['nothing']))}"
        for field, traits in schema["properties"].items():
            yield f"schema {name} takes {field}, by default {json.dumps(traits.get('default'))}"
    yield f"GET / has status {fetch(url)[0]}"
    for path in ("/health", "/v1/models", "/v1/models/any"):
        keys = key_paths(json.loads(fetch(url + path)[1]))
        yield from (f"GET {path} has {key}" for key in keys)


def metrics(url):
    for family in text_string_to_metric_families(fetch(f"{url}/metrics")[1]):
        for sample in family.samples:
            yield f"metric {sample.name}, a {family.type} by {sorted(sample.labels)}"


def surface(target):
    flags = ["--draft", target, "--draft-tokens=2", "--served-name=any"]
    with Server(target, *flags) as server:
        served = [*replies(server.url), *routes(server.url), *metrics(server.url)]
    return {*library(), *commands(), *served}


def test_nothing_that_was_released_has_gone(target):
    assert sorted(set(SURFACE.read_text().splitlines()) - surface(target)) == []
