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
    sources = Counter(source for it in prompts for source in it["sources"])
    drafters = [it for it, _ in sources.most_common() if it not in ("target", "corrected")]
    kinds = {it: f"d{index % 5}" for index, it in enumerate(drafters)}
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
            side: _time_spent([it[side]["stats"] for it in prompts])
            for side in ("plain", "speculative")
        },
        excerpt=_excerpt,
    )
    return page.encode(errors="replace").decode()


def _time_spent(stats: list[dict[str, float]]) -> dict[str, float]:
    first, decode, target, draft = (
        sum(it[f"{name}_seconds"] for it in stats)
        for name in ("first_token", "decode", "target", "draft")
    )
    rest = max(decode - target - draft, 0)
    return {"Prompts": first, "Target passes": target, "Drafting": draft, "The rest": rest}


def _excerpt(prompt: str | list[dict[str, Any]]) -> str:
    text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
    half = _LONGEST_PROMPT // 2
    return text if len(text) <= _LONGEST_PROMPT else f"{text[:half]} […] {text[-half:]}"
