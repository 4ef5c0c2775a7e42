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
    draft_weights: flags.DraftWeights = "int8",
    max_tokens: flags.MaxTokens = 128,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    json: flags.Json = False,
) -> None:
    """Find the fastest draft for a model on this machine."""
    from draftline.bench.advise import Adviser
    from draftline.bench.comparison import checked_inputs
    from draftline.cli import display
    from draftline.text.prompts import read_prompts, spread

    options, chosen = sampling.options(max_tokens=max_tokens), spread(read_prompts(prompts), limit)
    seconds = 60 * checks.number("--search-minutes", search_minutes, 0, 1e6)
    flags.allow_imports(candidate or ())
    llm = model.load(draft_weights=draft_weights)
    inputs = checked_inputs(llm, chosen, options, raw)
    with display.stages() as progress:
        advice = Adviser(llm, progress).advise(inputs, options, candidate or (), seconds)

    usual = asdict(flags.TargetFlags()) | {"model": None, "draft_weights": "int8"}
    words = []
    for name, value in (asdict(model) | {"draft_weights": draft_weights}).items():
        if value != usual[name]:
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    advice["flags"] = shlex.join(
        words + [it for name in advice["drafts"] for it in ("--draft", name)]
    )
    if json:
        settings = asdict(model) | dict(options) | {"draft_weights": draft_weights, "raw": raw}
        return display.print_json(display.saved(settings, llm.describe(), advice))
    _print(advice)


def _print(advice: dict[str, Any]) -> None:
    from draftline.cli.display import figure, print_table

    rows = [
        [
            " + ".join(it["drafts"]),
            figure(it["share_of_target"], "{:.0%}"),
            figure(it["extra_bytes"] and it["extra_bytes"] / 1e6, "{:,.0f} MB"),
            figure(it["acceptance"], "{:.0%}"),
            figure(it["tokens_per_pass"], "{:.2f}"),
            figure(it["speedup"], "{:.2f}x") if it["compatible"] else "unfit",
        ]
        for it in advice["candidates"]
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
    for it in advice["candidates"]:
        if it["note"] and len(it["drafts"]) == 1:
            print(
                f"{it['drafts'][0]}: {'' if it['compatible'] else 'not compatible: '}{it['note']}"
            )
    for warning in advice["warnings"]:
        print(f"Warning: {warning}")
    if advice["drafts"] == ["none"]:
        print("\nSpeculation will not help here with any of these drafts. Use:")
    else:
        print(f"\nFor about {advice['speedup']:.1f}x, use:")
    print(f"  {advice['flags']}")
