"""Turns the results of `table_runs.py` into rows. Each function yields a heading row first."""


def named(results, prefix):
    """The results whose names have that prefix, by the rest."""
    return {
        name.removeprefix(prefix): result
        for name, result in results.items()
        if name.startswith(prefix)
    }


def speedups(report):
    overall = report["overall"]
    lowest = min(filter(None, (own["decode_speedup"] for own in report["categories"].values())))
    yield f"{overall['decode_speedup']:.2f}x"
    yield "{:.2f} to {:.2f}".format(*overall["decode_speedup_95"])
    yield f"{lowest:.2f}x"
    yield f"{overall['tokens_per_pass']:.2f}"
    yield f"{overall['identical']} of {overall['prompts']}"


SPEEDUPS = "Decode speed-up", "Interval", "Lowest category", "Tokens a pass", "Identical"


def requests(results):
    yield "Q4_K_M of", "Plain, tokens/s", "Speculative", "Whole-request speed-up", *SPEEDUPS
    for model, report in named(results, "requests-").items():
        overall = report["overall"]
        sides = (overall[side]["decode_tokens_per_second"] for side in ("plain", "speculative"))
        rates, whole = (f"{rate:.1f}" for rate in sides), overall["end_to_end_speedup"]
        yield model, *rates, f"{whole:.2f}x", *speedups(report)


def peers(results):
    yield "Tokens a second", "Prefill", "Decode", "Whole requests", "Answers unchanged by drafting"
    for name, engine in results["peers"].items():
        label = {"ollama": "Ollama"}.get(name) or name.replace("llama", "llama.cpp")
        kinds = "prefill", "decode", "whole_request"
        rates = (f"{engine[f'{kind}_tokens_per_second']:.1f}" for kind in kinds)
        same = engine["same_as_its_plain"]
        yield label.replace("+draft", ", drafting"), *rates, "" if same is None else same


def passes(results):
    (result,) = results["passes"]
    one, *more = result["passes"]
    limits = "Memory bandwidth", "fp32 FMA peak", "Prefill, against that peak"
    sizes = (f"{more[0]['rows']} tokens, against one", *(row["rows"] for row in more[1:]))
    yield *limits, "One token", "Share of bandwidth", *sizes
    yield (
        f"{result['bandwidth_gb_per_second']:.0f} GB/s",
        f"{result['fma_peak_gflops']:.0f} GFLOP/s",
        f"{result['prefill_share_of_fma']:.0%}",
        f"{one['ms']:.0f} ms",
        f"{result['share_of_bandwidth']:.0%}",
        *(f"{row['against_one_row']:.2f}" for row in more),
    )


def load(results):
    yield "Prompts", "Clients", "Plain, tokens/s", "Speculative", "Speed-up", "Identical"
    for kind, name in (("Mixed", "load-mixed"), ("Maths, with `learned`", "load-similar")):
        for row in results[name]:
            plain, drafted = row["plain"], row["speculative"]
            figures = f"{plain:.1f}", f"{drafted:.1f}", f"{drafted / plain:.2f}x"
            yield kind, row["clients"], *figures, "{identical} of {requests}".format(**row)


def drafters(results):
    yield "Drafting alone", *SPEEDUPS
    for name, report in results["drafters"].items():
        yield name, *speedups(report)


def long_contexts(results):
    columns = {
        "prompt": "Prompt tokens",
        "ms a new token": "Prefill of each further one, ms",
        "plain ms": "A plain token, ms",
        "tokens a pass": "Tokens a pass",
        "speed-up": "Decode speed-up",
        "peak GB": "Peak memory, GB",
    }
    yield tuple(columns.values())
    for row in results["long_contexts"]:
        yield tuple(row[key] for key in columns)


def accuracy(results):
    models = named(results, "accuracy-")
    names = (row["weights"].replace("stored", "bf16") for row in next(iter(models.values())))
    yield "Perplexity, and size", *names
    for size, rows in models.items():
        cells = (f"{row['perplexity']:.3f}; {row['bytes'] / 1e6:,.0f} MB" for row in rows)
        yield f"SmolLM2-{size}", *cells


TABLES = {
    rows_of.__name__: rows_of
    for rows_of in (
        requests,
        peers,
        passes,
        load,
        drafters,
        long_contexts,
        accuracy,
    )
}
