"""`draftline audit`"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from draftline.cli import flags
from draftline.errors import UsageError

_CAUSES = {
    "rounding": "This is rounding: it goes away in float32, or is within its noise.",
    "fault": "This is a fault; please report it.",
}


def audit(
    *,
    prompts: flags.Prompts = None,
    limit: flags.Sample = 4,
    samples: Annotated[
        int, typer.Option(min=0, help="Unseeded tokens to test. More show a smaller bias.")
    ] = 1500,
    model: flags.ModelFlags,
    max_tokens: flags.MaxTokens = 48,
    sampling: flags.SamplingFlags,
    raw: flags.Raw = False,
    json: flags.Json = False,
) -> None:
    """Check that drafting leaves a model's output unchanged. It exits with 1 if it does not."""
    from draftline.bench.audit import Audit
    from draftline.bench.comparison import checked_inputs
    from draftline.cli import display
    from draftline.prompts.rows import evenly_spaced, read_prompts, warn_of_unused_fields

    options, chosen = (
        sampling.options(max_tokens=max_tokens),
        evenly_spaced(read_prompts(prompts), limit),
    )
    warn_of_unused_fields(chosen)
    runtime = model.load(saves=False)
    drafters = [drafter.name for drafter in runtime.engine.drafters]
    if not drafters and not options.get("prediction"):
        raise UsageError("there is no drafter to audit; name one with --draft")
    unseeded = options | {"temperature": sampling.temperature or 1, "seed": None}
    inputs = checked_inputs(runtime, chosen, unseeded, raw)
    with display.stages() as progress:
        work = Audit(
            runtime,
            {
                f"{prompt.id} ({prompt.place})" if prompt.id != prompt.place else prompt.id: given
                for prompt, given in zip(chosen, inputs, strict=True)
            },
            progress,
            lambda: model.load(
                {"backend": "torch", "dtype": "float32", "weights": "stored"}, saves=False
            ),
        )
        checks = [work.compare("greedy", unseeded | {"temperature": 0})]
        if model.verifier != "rejection":  # which takes no seed
            checks.append(work.compare("seeded", unseeded | {"seed": sampling.seed or 0}))
        if samples:
            checks.append(work.sample(unseeded, samples))
    display.fail_if_a_drafter_did(runtime)
    drafted = any(check["drafts_checked"] for check in checks)
    passed = drafted and all(check["passed"] for check in checks)
    if json:
        settings = asdict(model) | dict(options) | {"raw": raw, "samples": samples}
        results = {"passed": passed, "checks": checks}
        display.print_json(display.saved(settings, runtime.describe(), results))
    else:
        print(f"Drafters: {', '.join(drafters) or 'prediction'}")
        for check in checks:
            print(f"{check['name']:9}{'ok' if check['passed'] else 'FAILED':7}", end="")
            print(*(_sampled if "p_values" in check else _compared)(check), sep="\n" + " " * 16)
        print("Passed." if passed else "Failed.")
    if not drafted:
        display.note("error: no token was drafted, so nothing was checked; use longer answers")
    if not passed:
        raise typer.Exit(1)


def _drafts(check: dict[str, Any]) -> str:
    return f"{check['drafts_accepted']} of {check['drafts_checked']} drafts accepted"


def _compared(check: dict[str, Any]) -> list[str]:
    same = check["prompts"] - len(check["differences"])
    lines = [
        f"{same} of {check['prompts']} answers have the same tokens and logprobs; {_drafts(check)}"
    ]
    for difference in check["differences"]:
        lines.append(f"Prompt {difference['prompt']}: {_where(difference)}")
        if difference.get("in_fp32"):
            lines.append(f"  In float32: {_where(difference['in_fp32'])}")
        unknown = f"It could not be run in float32: {difference.get('fp32_error')}"
        lines.append(f"  {_CAUSES.get(difference['cause'], unknown)}")
    return lines


def _where(found: dict[str, Any]) -> str:
    logprobs = f"logprobs differ by up to {found['logprob_error']:.2g}"
    if not found["tokens"]:
        return f"from token {found['position']}, {logprobs}."
    plain, drafted = found["tokens"]
    return (
        f"token {found['position']} is {drafted!r} and not {plain!r}, at a logit gap of "
        f"{found['logit_gap']:.2g}; until then {logprobs}."
    )


def _sampled(check: dict[str, Any]) -> list[str]:
    verdict = "do not follow" if check["biased"] else "follow"
    lines = [
        f"{check['tokens']} tokens {verdict} the target's probabilities "
        f"(least p-value {min(check['p_values'].values()):.2g}); {_drafts(check)}",
        f"The share of the drafters' favourites is off by {check['observed_shift']:+.1%}.",
        f"A bias of {check['detectable_shift']:.1%} would be seen 9 times in 10.",
    ]
    if check["impossible_tokens"]:
        lines.append(f"{check['impossible_tokens']} had no chance under the target.")
    return lines
