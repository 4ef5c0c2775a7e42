"""A benchmark's result as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

_MAX_SAMPLES, _LONGEST_PROMPT = 16, 600


def render(result: Mapping[str, Any]) -> str:
    """`result` is what `draftline bench --json` prints."""
    prompts = result["prompts"]
    sources = Counter(source for prompt in prompts for source in prompt["sources"])
    drafters = [
        source for source, _ in sources.most_common() if source not in ("target", "corrected")
    ]
    kinds = {name: f"d{index % 5}" for index, name in enumerate(drafters)}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template("report.html").render(
        result,
        sources=sources,
        kinds=kinds | {"corrected": "corrected", "target": "target"},
        samples=prompts[:: -(-len(prompts) // _MAX_SAMPLES)],
        spent={
            side: _time_spent([prompt[side]["stats"] for prompt in prompts])
            for side in ("plain", "speculative")
        },
        excerpt=_excerpt,
    )
    return page.encode(errors="replace").decode()


def _time_spent(stats: list[dict[str, float]]) -> dict[str, float]:
    first, decode, target, draft = (
        sum(record[f"{name}_seconds"] for record in stats)
        for name in ("first_token", "decode", "target", "draft")
    )
    rest = max(decode - target - draft, 0)
    return {"Prompts": first, "Target passes": target, "Drafting": draft, "The rest": rest}


def _excerpt(prompt: str | list[dict[str, Any]]) -> str:
    text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
    half = _LONGEST_PROMPT // 2
    return text if len(text) <= _LONGEST_PROMPT else f"{text[:half]} […] {text[-half:]}"
