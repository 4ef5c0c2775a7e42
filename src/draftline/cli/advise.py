"""`draftline advise`"""

import shlex
from dataclasses import asdict
from typing import Annotated, Any

import typer

from draftline import checks
from draftline.cli import flags


def advise(
    *,
    prompts: flags.Prompts = None,
    limit: flags.Sample = 16,
    candidate: Annotated[
        list[str] | None, typer.Option(help="A draft to try, as --draft takes it. May be repeated.")
    ] = None,
    search_minutes: Annotated[
        float, typer.Option(help="After these it tries no more drafts of its own finding.")
    ] = 3,
    model: flags.TargetFlags,
    draft_weights: flags.DraftWeights = "auto",
    max_tokens: flags.MaxTokens = 128,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    json: flags.Json = False,
) -> None:
    """Find the fastest draft for a model on this machine."""
    from draftline.bench.advise import Adviser
    from draftline.bench.comparison import checked_inputs
    from draftline.cli import display
    from draftline.prompts.rows import evenly_spaced, read_prompts, warn_of_unused_fields

    options, chosen = (
        sampling.options(max_tokens=max_tokens),
        evenly_spaced(read_prompts(prompts), limit),
    )
    warn_of_unused_fields(chosen)
    seconds = 60 * checks.number("--search-minutes", search_minutes, 0, 1e6)
    flags.allow_imports(candidate or ())
    runtime = model.load({"draft_weights": draft_weights})
    inputs = checked_inputs(runtime, chosen, options, raw)
    with display.stages() as progress:
        advice = Adviser(runtime, progress).advise(inputs, options, candidate or (), seconds)

    usual = asdict(flags.TargetFlags()) | {"model": None, "draft_weights": "auto"}
    words = []
    for name, value in (asdict(model) | {"draft_weights": draft_weights}).items():
        if value is False and usual[name] is None:
            words.append(f"--no-{name}")
        elif value != usual[name]:
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    advice["flags"] = shlex.join(
        words + [word for name in advice["drafts"] for word in ("--draft", name)]
    )
    if json:
        settings = asdict(model) | dict(options) | {"draft_weights": draft_weights, "raw": raw}
        return display.print_json(display.saved(settings, runtime.describe(), advice))
    _print(advice)


def _print(advice: dict[str, Any]) -> None:
    from draftline.cli.display import figure, print_table

    rows = [
        [
            " + ".join(candidate["drafts"]),
            figure(candidate["share_of_target"], "{:.0%}"),
            figure(candidate["extra_bytes"] and candidate["extra_bytes"] / 1e6, "{:,.0f} MB"),
            figure(candidate["acceptance"], "{:.0%}"),
            figure(candidate["tokens_per_pass"], "{:.2f}"),
            figure(candidate["speedup"], "{:.2f}x") if candidate["compatible"] else "unfit",
        ]
        for candidate in advice["candidates"]
    ]
    if rows:
        print(
            f"Plain decoding: {advice['plain_tokens_per_second']:.1f} tokens/s. Replayed on "
            f"{advice['tokens']} tokens from {advice['prompts']} prompts."
        )
        headers = [
            "Draft",
            "Size",
            "Extra\nmemory",
            "Accep-\ntance",
            "Tokens\na pass",
            "Speed-\nup",
        ]
        print_table(headers, rows)
    for candidate in advice["candidates"]:
        if candidate["note"] and len(candidate["drafts"]) == 1:
            verdict = "" if candidate["compatible"] else "not compatible: "
            print(f"{candidate['drafts'][0]}: {verdict}{candidate['note']}")
    for warning in advice["warnings"]:
        print(f"Warning: {warning}")
    if advice["drafts"] == ["none"]:
        print("\nSpeculation will not help here with any of these drafts. Use:")
    else:
        print(f"\nFor about {advice['speedup']:.1f}x, use:")
    print(f"  {advice['flags']}")
