"""The runs behind `tables.py`. Each is one of the other benchmarks, in a process of its own."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from gguf_export import export

from draftline import DraftlineError
from draftline.prompts.layouts import as_messages
from draftline.prompts.rows import read_prompts

SMALL, TARGET = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
NO_SIBLING = "HuggingFaceTB/SmolLM3-3B"
LIMIT = ("--max-tokens", 96)
SHORT = 600  # characters


def by_category(prompts):
    categories = defaultdict(list)
    for prompt in prompts:
        categories[prompt.category].append(prompt)
    return categories


def mixed(categories, each):
    """From the middles of equal parts of each category, which take turns."""
    columns = [
        [prompts[(2 * part + 1) * len(prompts) // (2 * each)] for part in range(each)]
        for prompts in categories.values()
        if len(prompts) >= each
    ]
    return [prompt for row in zip(*columns, strict=True) for prompt in row]


class Inputs:
    """The files that the runs read, which it makes from the command's arguments."""

    def __init__(self, arguments):
        self.folder, self.corpus = arguments.folder, arguments.corpus
        self.heads = arguments.heads
        self.gguf_folder = arguments.gguf_folder
        self.gguf = "--gguf-folder", self.gguf_folder
        self.folder.mkdir(parents=True, exist_ok=True)
        given, corpus = read_prompts(arguments.prompts), read_prompts(arguments.corpus)
        used = {prompt.id for prompt in given}
        rest = [prompt for prompt in corpus if prompt.id not in used]
        others, firsts = by_category(rest), [own[0] for own in by_category(given).values()]
        short = by_category(prompt for prompt in rest if len(str(prompt.content)) < SHORT)
        self.firsts = self._file("firsts", firsts)
        self.unthinking = self._file("unthinking", firsts, system="/no_think")
        self.short = self._file("short", mixed(short, 7))
        self.similar = self._file("similar", others["math_reasoning"])
        articles = (prompt.content for prompt in by_category(corpus)["summarization"])
        self.text = self.folder / "articles.txt"
        self.text.write_text("\n\n".join(text.removeprefix("Summarize: ") for text in articles))

    def _file(self, name, prompts, system=None):
        opening = [{"role": "system", "content": system}] if system else []
        rows = (
            {"id": prompt.id, "category": prompt.category}
            | {"messages": opening + as_messages(prompt.content)}
            for prompt in prompts
        )
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return "--prompts", path


def output_of(program, *arguments, kernels=""):
    start = [Path(__file__).with_name(program)] if "." in program else ["-m", "draftline", program]
    command = [sys.executable, *map(str, (*start, *arguments))]
    environment = os.environ | {"DRAFTLINE_KERNELS": kernels}
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if run.returncode:
        raise DraftlineError(f"this failed, and the earlier results are kept: {' '.join(command)}")
    return run.stdout


def rows_of(program, *arguments, kernels=""):
    return list(map(json.loads, output_of(program, *arguments, kernels=kernels).splitlines()))


def bench(model, inputs):
    prompts = inputs.unthinking if model == NO_SIBLING else inputs.firsts
    flags = "--model", export(model, "Q4_K_M", inputs.gguf_folder), *prompts, *LIMIT, "--json"
    report = json.loads(output_of("bench", *flags))
    return {part: report[part] for part in ("overall", "categories")}


def peers(inputs):
    engines = "--engines", "draftline", "draftline+draft", "llama", "llama+draft", "ollama"
    flags = "--gguf", "Q4_K_M", *engines, *inputs.firsts, *inputs.gguf, *LIMIT, "--json"
    return rows_of("peers.py", *flags, kernels="avx2")[0]["engines"]


def load(inputs):
    levels = "--clients", 1, 4, 16, "--requests", 5, 12, 32
    return rows_of("clients.py", *inputs.short, *levels, *LIMIT)


def similar_load(inputs):
    flags = "--clients", 4, "--requests", 12, "--earlier", 12
    return rows_of("clients.py", *inputs.similar, *flags, *LIMIT)


def drafters(inputs):
    if not inputs.heads:
        raise DraftlineError("the table of drafters needs --heads; or leave it out of --tables")
    eagle, medusa, adapter = (inputs.heads / name for name in ("eagle3", "medusa", "exit"))
    drafts = {
        "SmolLM2-135M": SMALL,
        "`lookup`": "lookup",
        "EAGLE-3": eagle,
        "EAGLE-3 with `lookup`": f"{eagle}+lookup",
        "Medusa": medusa,
        "An early exit's adapter": adapter,
    }
    path = inputs.folder / "drafter-reports.json"
    output_of("drafters.py", *drafts.values(), *inputs.firsts, *LIMIT, "--json", path)
    return dict(zip(drafts, json.loads(path.read_text()).values(), strict=True))


def passes(inputs):
    flags = "--model", export(TARGET, "Q4_K_M", inputs.gguf_folder), "--rounds", 5, "--json"
    return rows_of("passes.py", *flags, "--rows", 1, 2, 4, 6, 8, 12, 16)


def long_contexts(inputs):
    flags = "--weights", "w8a8", "--lengths", 2000, 4000, 8000, *LIMIT, "--json"
    return rows_of("long_context.py", "--prompts", inputs.corpus, *flags)


def accuracy(model, inputs):
    flags = "--model", model, "--tokens", 4096, *inputs.gguf, "--json"
    weights = "--weights", "stored", "int8", "w8a8", "int4", "Q4_K_M", "llama:Q4_K_M"
    return rows_of("perplexity.py", inputs.text, *flags, *weights)


MODELS = {"SmolLM2-1.7B": TARGET, "SmolLM3-3B": NO_SIBLING}
MEASUREMENTS = {
    **{f"requests-{name}": partial(bench, model) for name, model in MODELS.items()},
    "peers": peers,
    "passes": passes,
    "load-mixed": load,
    "load-similar": similar_load,
    "drafters": drafters,
    "long_contexts": long_contexts,
    "accuracy-1.7B": partial(accuracy, TARGET),
    "accuracy-135M": partial(accuracy, SMALL),
}
"""Each name begins with that of its table."""
