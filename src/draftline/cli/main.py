"""The entry point, which turns every expected failure into one line and an exit status."""

import errno
import io
import os
import signal
import sys
from typing import Annotated

import typer

from draftline.cli.advise import advise
from draftline.cli.audit import audit
from draftline.cli.batch import batch
from draftline.cli.bench import bench
from draftline.cli.chat import chat
from draftline.cli.flags import Command, LogLevel, with_flag_groups
from draftline.cli.generate import generate
from draftline.cli.models import models
from draftline.cli.serve import serve
from draftline.cli.train import train
from draftline.errors import DraftlineError, UsageError
from draftline.logger import log
from draftline.terminal import printable

_CLOSED_PIPE_STATUS = 141  # as a shell reports SIGPIPE

app = typer.Typer(
    help="Exact speculative decoding: the same text, sooner.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, batch, serve, bench, advise, audit, train, models):
    settings = {"auto_envvar_prefix": "DRAFTLINE"} if command is serve else None
    app.command(cls=Command, context_settings=settings)(with_flag_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("draftline", version("draftline"))
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
    log_level: LogLevel = None,
) -> None:
    """Each acts through its own callback."""


def main() -> int:
    _prepare_streams()
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # most of Windows has none
    arguments = sys.argv[1:] or ["--help"]
    if arguments in (["--help"], ["-h"]):  # importing rich would more than double its time
        app.rich_markup_mode = None
    try:
        status = app(arguments, prog_name="draftline", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except DraftlineError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}; see --help", 2)
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except MemoryError:
        return _fail("out of memory; use a smaller model, int8 or int4 weights, or less text", 1)
    except OSError as error:
        # Python would try to flush standard output again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE_STATUS if _is_closed_pipe(error) else _fail(str(error), 1)


def _prepare_streams() -> None:
    """Text is UTF-8 whatever the locale. Input that is not fails later, with a clear message."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
    if sys.platform == "win32":
        from colorama import just_fix_windows_console

        just_fix_windows_console()  # so that it obeys colour codes


def _is_closed_pipe(error: OSError) -> bool:
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _fail(message: str, status: int) -> int:
    log.debug("the error's traceback:", exc_info=True)
    print("error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return status
