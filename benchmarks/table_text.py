"""Turns the results of `table_runs.py` into rows. Each function yields a heading row first."""


def named(results, prefix):
    """The results whose names have that prefix, by the rest. These models are stored in bf16."""
    return {
        name.removeprefix(prefix).replace("stored", "bf16"): result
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
    yield "Model", "Weights", "Plain, tokens/s", "Speculative", "Whole-request speed-up", *SPEEDUPS
    for model, prefix in (("SmolLM2-1.7B", "pair-"), ("SmolLM3-3B", "no-sibling-")):
        for weights, report in named(results, prefix).items():
            overall = report["overall"]
            sides = (overall[side]["decode_tokens_per_second"] for side in ("plain", "speculative"))
            rates, whole = (f"{rate:.1f}" for rate in sides), overall["end_to_end_speedup"]
            yield model, weights, *rates, f"{whole:.2f}x", *speedups(report)


def peers(results):
    rates = "Decode, tokens/s: plain", "Speculative", "Prefill", "Whole requests: plain"
    yield "File", "Engine", *rates, "Speculative", "Answers unchanged by drafting"
    for name, engines in named(results, "peers-").items():
        file = "Granite MoE, Q8_0" if name == "moe" else f"SmolLM2-1.7B, {name}"
        runs = list(engines.values())
        for engine, sides in (("draftline", runs[:2]), ("llama-cpp-python", runs[2:])):
            decode, whole = (
                [f"{side[f'{kind}_tokens_per_second']:.1f}" for side in sides]
                for kind in ("decode", "whole_request")
            )
            prefill = f"{sides[0]['prefill_tokens_per_second']:.0f}"
            yield file, engine, *decode, prefill, *whole, sides[1]["same_as_its_plain"]


def release(results):
    kinds = "prefill", "decode", "whole requests"
    yield "Weights", *(f"{kind.capitalize()}, tokens/s: then, now" for kind in kinds)
    for weights, (row,) in named(results, "release-").items():
        pairs = ((row["other"][kind], row["this"][kind]) for kind in kinds)
        yield weights, *(f"{then:.1f}, {now:.1f} ({now / then:.2f}x)" for then, now in pairs)


def passes(results):
    sizes = [row["rows"] for row in results["passes"][0]["passes"][1:]]
    first = "Prefill, tokens/s", "Against the FMA peak", "One token", "Share of bandwidth"
    yield "Weights", *first, f"{sizes[0]} tokens, against one", *sizes[1:]
    for result in results["passes"]:
        one, *more = result["passes"]
        yield (
            result["settings"]["weights"].replace("stored", "bf16"),
            f"{result['prefill_tokens_per_second']:.0f}",
            f"{result['prefill_share_of_fma']:.0%}",
            f"{one['ms']:.0f} ms",
            f"{result['share_of_bandwidth']:.0%}",
            *(f"{row['against_one_row']:.2f}" for row in more),
        )


def machine(results):
    result = results["passes"][0]
    yield "Processor", "Threads", "Kernels", "Memory bandwidth", "fp32 FMA peak"
    yield (
        *(result["hardware"][key] for key in ("processor", "threads", "kernels")),
        f"{result['bandwidth_gb_per_second']:.0f} GB/s",
        f"{result['fma_peak_gflops']:.0f} GFLOP/s",
    )


def load(results):
    yield "Prompts", "Clients", "Plain, tokens/s", "Speculative", "Speed-up", "Identical"
    for kind, name in (("Mixed", "load"), ("Maths, with `learned`", "similar-load")):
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
    for row in results["long"]:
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
        machine,
        requests,
        peers,
        release,
        passes,
        load,
        drafters,
        long_contexts,
        accuracy,
    )
}
