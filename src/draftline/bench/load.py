"""Total throughput under load, with and without speculation."""

import json
import os
import secrets
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

from draftline.errors import DraftlineError, UsageError, one_line
from draftline.prompts.layouts import as_messages
from draftline.prompts.rows import Prompt
from draftline.runtime import Runtime
from draftline.sampling.params import GenerateOptions

Client = Callable[[Prompt, GenerateOptions], tuple[str, int]]
"""Gives an answer's text and its number of tokens."""


def in_process(runtime: Runtime, raw: bool) -> Client:
    def ask(prompt: Prompt, options: GenerateOptions) -> tuple[str, int]:
        (result,) = runtime.generate_batch([runtime.input_for(prompt, raw)], **options)
        return result.text, len(result.token_ids)

    return ask


def over_http(url: str, raw: bool) -> Client:
    """For `draftline serve`. DRAFTLINE_API_KEY holds its key, if it has one."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"--url must be such as http://127.0.0.1:8000, not {url!r:.60}")
    base, headers = url.rstrip("/").removesuffix("/v1"), {"Content-Type": "application/json"}
    if key := os.environ.get("DRAFTLINE_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"

    def ask(prompt: Prompt, options: GenerateOptions) -> tuple[str, int]:
        body: dict[str, Any] = dict(options) | {"top_k": options.get("top_k") or 0}
        body["prediction"] = body["prediction"] and {
            "type": "content",
            "content": body["prediction"],
        }
        content, route = prompt.content, "chat/completions"
        if isinstance(content, str) and raw:
            body["prompt"], route = content, "completions"
        else:
            body |= {"messages": as_messages(content), **prompt.chat_options}
        request = urllib.request.Request(f"{base}/v1/{route}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=3600) as response:
                reply = json.load(response)
            choice = reply["choices"][0]
            return str(choice.get("message") or choice["text"]), reply["usage"]["completion_tokens"]
        except (OSError, ValueError, LookupError) as error:
            refused = isinstance(error, urllib.error.HTTPError)
            cause = error.read(300).decode(errors="replace") if refused else one_line(error)  # type: ignore[union-attr]
            raise DraftlineError(f"{base} gave no answer ({cause}); check the server") from error

    return ask


def requests_for(prompts: Sequence[Prompt], clients: int) -> list[Prompt]:
    """Every prompt, and the first ones again until each client has as many."""
    return list(islice(cycle(prompts), -(-len(prompts) // clients) * clients))


def throughput(
    ask: Client,
    prompts: Sequence[Prompt],
    options: GenerateOptions,
    clients: int,
    rounds: int,
    on_answer: Callable[[], None],
) -> dict[str, Any]:
    """Each client sends its next prompt as soon as it is answered. No cached prefix is reused, and
    the time for prompts counts. The two sides take turns, in an order that swaps each round."""
    seconds, tokens, texts = {False: 0.0, True: 0.0}, {False: 0, True: 0}, dict[bool, list[str]]()

    def one(prompt: Prompt, speculate: bool) -> tuple[str, int]:
        answer = ask(prompt, options | {"speculate": speculate, "cache_salt": secrets.token_hex(8)})
        on_answer()
        return answer

    asked = requests_for(prompts, clients)
    for speculate in _turns(rounds):
        pool, start = ThreadPoolExecutor(clients), time.perf_counter()
        try:
            answers = list(pool.map(one, asked, [speculate] * len(asked)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        seconds[speculate] += time.perf_counter() - start
        tokens[speculate] += sum(count for _, count in answers)
        texts.setdefault(speculate, []).extend(text for text, _ in answers)

    rates = {side: tokens[side] / seconds[side] for side in tokens}
    repeatable = not options.get("temperature") or options.get("seed") is not None
    same = sum(a == b for a, b in zip(texts[False], texts[True], strict=True))
    sides = {
        name: {
            "tokens_per_second": rates[side],
            "machine_seconds_per_million_tokens": 1e6 / rates[side],
        }
        for name, side in (("plain", False), ("speculative", True))
    }
    counts = {
        "clients": clients,
        "requests": len(texts[True]),
        "identical": same if repeatable else None,
    }
    return counts | sides | {"speedup": rates[True] / rates[False]}


def _turns(rounds: int) -> Iterator[bool]:
    return islice(cycle([False, True, True, False]), 2 * rounds)
