"""Spec-Bench's method: every turn of a question, and a speed-up for each of its six tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from draftline.bench.comparison import Comparison, checked_inputs, compare
from draftline.engine.results import Stats, total
from draftline.prompts.layouts import as_messages
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime
from draftline.sampling.params import GenerateOptions

TASKS = ("mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag")

_MT_BENCH = (
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
)
_TASK_OF = dict.fromkeys(_MT_BENCH, "mt_bench") | {task: task for task in TASKS}


def is_its_file(prompts: Sequence[Prompt]) -> bool:
    return all(prompt.category in _TASK_OF and "turns" in prompt.record for prompt in prompts)


def later_turns(
    runtime: Runtime, previous: Comparison, options: GenerateOptions
) -> Iterator[Comparison]:
    """Each follows the plain answer to the turn before."""
    for turn, text in enumerate(previous.prompt.other_fields.get("turns", ()), 2):
        messages = [
            *as_messages(previous.prompt.content),
            {"role": "assistant", "content": previous.plain.text},
            {"role": "user", "content": text},
        ]
        prompt = replace(previous.prompt, content=messages)
        checked_inputs(runtime, [prompt], options, raw=False)
        yield (previous := replace(compare(runtime, prompt, options), turn=turn))


def table(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """The figures of each task that has questions, and of them all."""
    questions: list[list[Comparison]] = []
    for run in comparisons:
        questions += [[]] if run.turn == 1 else []
        questions[-1].append(run)
    by_task = defaultdict(list)
    for turns in questions:
        by_task[_TASK_OF[turns[0].prompt.category]].append(turns)
    tasks = {task: by_task[task] for task in TASKS if task in by_task} | {"overall": questions}
    return {task: _figures(members) for task, members in tasks.items()}


def _figures(questions: Sequence[Sequence[Comparison]]) -> dict[str, Any]:
    """Its speed is a mean over questions, with prefill included."""

    def speed(stats: Stats) -> float:
        return stats.generated_tokens / (stats.first_token_seconds + stats.decode_seconds)

    plain = [total([run.plain.stats for run in turns]) for turns in questions]
    speculative = [total([run.speculative.stats for run in turns]) for turns in questions]
    return {
        "questions": len(questions),
        "speedup": fmean(map(speed, speculative)) / fmean(map(speed, plain)),
        "mean_accepted_tokens": total(speculative).tokens_per_pass,
    }
