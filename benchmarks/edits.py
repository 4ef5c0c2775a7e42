"""What drafts gain where a model rewrites a file: as text, and escaped inside a call's JSON.

Plain decoding, the server's default drafters, and those with a `lookup` that matches only the
prompt's own tokens take turns a pass at a time.
"""

import argparse
from pathlib import Path

from draftline.bench.comparison import interleave
from draftline.engine.results import collect
from draftline.runtime import EngineArgs, Runtime
from draftline.spec_decode.drafters.lookup import LookupDrafter

ARGUMENTS = {name: {"type": "string"} for name in ("path", "content")}
WRITE_FILE = {
    "name": "write_file",
    "description": "Writes the whole of a file.",
    "parameters": {"type": "object", "properties": ARGUMENTS, "required": [*ARGUMENTS]},
}
IN_A_CALL = {"tools": [{"function": WRITE_FILE}], "tool_choice": "required"}


def cases(path, change):
    text = path.read_text()
    numbered = "".join(f"{at:6}\t{line}" for at, line in enumerate(text.splitlines(True), 1))
    for name, shown, ending, options in (
        ("as text", text, "Give the whole file back, and nothing else.", {}),
        ("in a call", text, "Write the whole file with write_file.", IN_A_CALL),
        (
            "in a call, from numbered lines",
            numbered,
            "Write the whole file with write_file, without the line numbers.",
            IN_A_CALL,
        ),
    ):
        question = f"This is {path.name}:\n```\n{shown}```\n{change} {ending}"
        yield name, [{"role": "user", "content": question}], options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("change", help="such as: Rename the function f to g.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    arguments = parser.parse_args()
    runtime = Runtime.load(EngineArgs(arguments.model, thinking=False), learns=False)
    drafters = [
        LookupDrafter() if drafter.name == LookupDrafter.name else drafter
        for drafter in runtime.engine.drafters
    ]
    literal = runtime.with_drafters(drafters)
    for name, messages, options in cases(arguments.file, arguments.change):
        options = options | {"max_tokens": 1200}
        streams = [
            runtime.stream(messages, **options, speculate=False),
            runtime.stream(messages, **options),
            literal.stream(messages, **options),
        ]
        plain, *drafted = map(collect, interleave(streams, lambda: None))
        same = all(result == plain for result in drafted)
        print(f"{name}: {len(plain.token_ids)} tokens, {plain.finish_reason}, identical: {same}")
        for label, stats in zip(
            ("default", "literal lookup"), (r.stats for r in drafted), strict=True
        ):
            gain = plain.stats.decode_seconds / stats.decode_seconds
            print(f"  {label}: {gain:.2f}x, {stats.tokens_per_pass:.1f} tokens a pass", flush=True)


if __name__ == "__main__":
    main()
