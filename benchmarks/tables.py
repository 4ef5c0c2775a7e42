"""Measures and writes the tables of docs/performance.md. All take two hours on two cores.

Each result is saved as it ends, so a run that is stopped goes on from there. A result from another
processor is measured again. It needs the `peers` extra, and `llama-quantize` and `ollama` on the
path.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from table_runs import MEASUREMENTS, Inputs
from table_text import TABLES

from draftline import DraftlineError
from draftline.bench.environment import hardware
from draftline.storage import write_text

FORMAT_VERSION = 1
PAGE = Path(__file__).parents[1] / "docs/performance.md"


def result_of(name, inputs, is_fresh):
    path, machine = inputs.folder / f"{name}.json", hardware()
    stamp = [FORMAT_VERSION, machine["processor"], machine["logical_cores"]]
    if path.exists() and not is_fresh:
        saved = json.loads(path.read_text())
        if [saved["format_version"], saved["processor"], saved["cores"]] == stamp:
            return saved["result"]
    print(f"measuring {name}", file=sys.stderr)
    record = dict(zip(("format_version", "processor", "cores"), stamp, strict=True))
    record["result"] = MEASUREMENTS[name](inputs)
    write_text(path, json.dumps(record))
    return record["result"]


def with_table(page, name, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    place = re.compile(rf"(<!-- table: {name} -->\n)(\|.*\n)*")
    if not place.search(page):
        raise DraftlineError(f"{PAGE} has no line `<!-- table: {name} -->`; put it back")
    return place.sub(lambda found: found[1] + "\n".join(lines) + "\n", page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", type=Path, required=True, help="the first of each category is used")
    add("--corpus", type=Path, required=True, help="more of them, such as Spec-Bench's file")
    add("--heads", type=Path, help="holds the folders eagle3, medusa and exit")
    add("--folder", type=Path, default=Path("build/tables"), help="for results")
    add("--gguf-folder", type=Path, default=Path("build/gguf"))
    add("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    add("--again", nargs="+", default=(), choices=MEASUREMENTS, help="ignore these saved results")
    arguments = parser.parse_args()
    inputs = Inputs(arguments)
    names = (name for name in MEASUREMENTS if name.partition("-")[0] in arguments.tables)
    results = {name: result_of(name, inputs, name in arguments.again) for name in names}
    page = PAGE.read_text()
    for name in arguments.tables:
        page = with_table(page, name, list(TABLES[name](results)))
    write_text(PAGE, page)


if __name__ == "__main__":
    try:
        main()
    except DraftlineError as error:
        sys.exit(f"error: {error}")
