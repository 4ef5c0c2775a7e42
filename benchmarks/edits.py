"""What drafts gain where a model rewrites a file: as text, and escaped inside a call's JSON.

Plain decoding, the server's default drafters, and those with a `lookup` that matches only the
prompt's own tokens take turns a pass at a time, in all the cases at once.
"""

import argparse
from itertools import islice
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
    whole = "Give the complete new file, every line of it, with no line numbers"
    as_content = f"{whole}, as the content of write_file."
    for name, shown, ending, options in (
        ("as text", text, f"{whole}, and nothing else.", {}),
        ("in a call", text, as_content, IN_A_CALL),
        ("in a call, from numbered lines", numbered, as_content, IN_A_CALL),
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
    runs = [(runtime, False), (runtime, True), (literal, True)]
    names, streams = [], []
    for name, messages, options in cases(arguments.file, arguments.change):
        names.append(name)
        streams += (
            own.stream(messages, **options, max_tokens=1200, speculate=speculate)
            for own, speculate in runs
        )
    results = map(collect, interleave(streams, lambda: None))
    for name in names:
        plain, default, unaided = islice(results, len(runs))
        print(f"{name}: {len(plain.token_ids)} tokens, identical: {plain == default == unaided}")
        for label, stats in ("default", default.stats), ("literal lookup", unaided.stats):
            gain = plain.stats.decode_seconds / stats.decode_seconds
            print(f"  {label}: {gain:.2f}x, {stats.tokens_per_pass:.1f} tokens a pass")


if __name__ == "__main__":
    main()
