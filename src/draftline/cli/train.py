"""`draftline train`"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from draftline import checks
from draftline.cli import flags
from draftline.errors import ModelError, UsageError, one_line
from draftline.extras import INSTALL_TORCH
from draftline.logger import log


def train(
    kind: Annotated[str, typer.Argument(help="eagle3, medusa, exit or draft.")],
    *,
    context: typer.Context,
    prompts: Annotated[Path, typer.Option(help="Prompts like those that the model will get.")],
    out: Annotated[Path, typer.Option(help="A folder for the drafter.")],
    model: flags.TargetFlags,
    draft: Annotated[str | None, typer.Option(help="The small model that `draft` distils.")] = None,
    minutes: Annotated[float, typer.Option(help="For the answers and the training.")] = 60,
    epochs: Annotated[float, typer.Option(help="It ends after these, if there is time left.")] = 8,
    data: Annotated[
        Path | None, typer.Option(help="Keeps the answers and hidden states here, for other runs.")
    ] = None,
    disk: Annotated[str, typer.Option(help="The most for the target's hidden states.")] = "20GB",
    max_tokens: flags.MaxTokens = 256,
    raw: flags.Raw = False,
) -> None:
    """Train a drafter on a model's own answers. Run again, it goes on where it was stopped."""
    from draftline.batch.options import warn_of_unused_options
    from draftline.prompts.rows import read_rows

    if sys.platform == "win32":
        raise UsageError(
            "training does not run on Windows; train under WSL 2, and use the result here"
        )
    checks.choice("the kind", kind, ("eagle3", "medusa", "draft", "exit"))
    if kind == "draft" and not draft:
        raise UsageError("`train draft` starts from a small model; name it with --draft")
    if draft and kind != "draft":
        raise UsageError(f"`train {kind}` makes a new head; leave out --draft")
    checks.number("--minutes", minutes, 0.001, 1e6)
    checks.number("--epochs", epochs, 0.001, 1e6)
    disk_bytes = 0 if disk == "0" else checks.size("--disk", disk)
    rows, errors, bad, *_ = read_rows(prompts)
    if bad > len(rows):
        raise errors[0]
    if bad:
        log.warning("leaving out %d of %d rows; the first is %s", bad, bad + len(rows), errors[0])
    warn_of_unused_options(rows)
    try:
        from draftline.training.job import TrainingJob
    except (ImportError, OSError) as error:
        raise ModelError(f"training needs PyTorch ({one_line(error)}); {INSTALL_TORCH}") from error
    TrainingJob(
        kind=kind,
        prompts=rows,
        out=out,
        data=data,
        student=draft,
        minutes=minutes,
        epochs=epochs,
        disk_bytes=disk_bytes,
        max_tokens=max_tokens,
        raw=raw,
        target=model.arguments(),
    ).run(partial(model.load, fastest=not flags.is_given(context, "weights")))
