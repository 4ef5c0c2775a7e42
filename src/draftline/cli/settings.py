"""Reads a command's flags from a TOML file. The environment and the command line come before it."""

import tomllib
from pathlib import Path

import typer

from draftline.errors import UsageError
from draftline.text.encoding import read_text


def read_settings(context: typer.Context, path: str | None) -> str | None:
    if path is None:
        return None
    try:
        given = tomllib.loads(read_text(Path(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML ({error}); mend it") from None
    flags = {flag.name: flag for flag in context.command.params if flag.name != "config"}
    context.default_map = {}
    for key, value in given.items():
        if not (flag := flags.get(name := key.replace("-", "_"))):
            raise UsageError(
                f"{path} sets {key!r:.60}, which is no flag; see --help for their names"
            )
        values = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in values) or (
            len(values) != 1 and not flag.multiple
        ):
            raise UsageError(f"{key} in {path} must be one text, number or truth value; mend it")
        context.default_map[name] = [*map(str, values)] if flag.multiple else str(values[0])
    return path
