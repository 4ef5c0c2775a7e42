"""Chooses blocks that a target can draft without, after SWIFT (Xia et al. 2025).

The target continues some openings. Each block is left out alone, and ranked by the harm that does
for each byte that it saves. Of the sets that this order gives, the one that promises the most wins.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from draftline.backends.model import Model, SequenceInput
from draftline.errors import DraftlineError
from draftline.logger import log, report_loading
from draftline.sampling.logits import to_host
from draftline.storage import cache_path, write_text
from draftline.text.tokenizer import Tokenizer

FORMAT_VERSION = 1

_OPENINGS = (
    "The harbour town woke early, and",
    "def merge_sorted(left, right):\n",
    "Question: A crate holds 24 pears. How many are in 7 crates?\nAnswer:",
    "Photosynthesis is the process by which",
    "Dear Ms Alvarez,\n\nThank you for",
    "To make a good loaf of bread, first",
    "The council voted on Tuesday to",
    "Three reasons to learn a second language:\n1.",
    "SELECT name, total FROM orders",
    "In 1848, revolutions broke out",
    "A hash table works by",
    "The main difference between weather and climate is",
)
_LEAD_IN, _SCORED = 12, 5  # tokens of each continuation


def blocks_to_skip(name: str, target: Model, tokenizer: Tokenizer) -> list[int]:
    """The result is remembered under the target's behaviour, so a copy of it shares that and a
    fine-tune does not."""
    openings = [tokenizer.encode(opening, add_special_tokens=True) for opening in _OPENINGS]
    path = cache_path("skip", f"{_fingerprint(target, openings[0])}.json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_text())
        possible = set(stored["blocks"]) <= set(range(2 * target.info.layers))
        if possible and stored["format_version"] == FORMAT_VERSION:
            return [int(block) for block in stored["blocks"]]
    log.info("searching for blocks of %s to skip, once", name)
    blocks = _search(f"the search on {name}", _Sample(target, openings))
    try:
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, "blocks": blocks}))
    except DraftlineError as error:
        log.warning("the search will be made again next time: %s", error)
    return blocks


class _Sample:
    """The target's own continuations, whose last tokens parts of it then draft."""

    def __init__(self, target: Model, openings: Sequence[list[int]]) -> None:
        self.target, caches = target, [target.new_cache() for _ in openings]
        room = max(target.info.context_length - _LEAD_IN - _SCORED, 1)
        texts, logits = [opening[:room] for opening in openings], []
        for step in range(_LEAD_IN + _SCORED):
            if step == _LEAD_IN:
                before = [cache.fork(cache.length) for cache in caches]
            uncomputed = [text[cache.length :] for text, cache in zip(texts, caches, strict=True)]
            batch = [
                SequenceInput.chain(cache, tokens, [len(tokens) - 1])
                for cache, tokens in zip(caches, uncomputed, strict=True)
            ]
            logits.append([to_host(output.logits[0]) for output in target.forward(batch)])
            for seq, text, row in zip(batch, texts, logits[-1], strict=True):
                seq.cache.keep(range(len(seq.tokens)))
                text.append(int(row.argmax()))
        self._expected = _log_softmax(np.array(logits[-_SCORED:]).swapaxes(0, 1))
        self._batch = [
            SequenceInput.chain(cache, text[cache.length : -1], range(_SCORED))
            for cache, text in zip(before, texts, strict=True)
        ]

    def without(self, blocks: Sequence[int]) -> tuple[float, float, float]:
        """The divergence from the target, how often it agrees, and its share of the cost."""
        part = self.target.without(blocks, briefly=True)
        found = _log_softmax(
            np.array([to_host(output.logits) for output in part.forward(self._batch)])
        )
        for seq in self._batch:
            seq.cache.keep([])
        return (
            float((np.exp(self._expected) * (self._expected - found)).sum(-1).mean()),
            float((found.argmax(-1) == self._expected.argmax(-1)).mean()),
            part.info.pass_bytes / self.target.info.pass_bytes,
        )


def _search(label: str, sample: _Sample) -> list[int]:
    count, harm = 2 * sample.target.info.layers, {}
    for block in range(count):
        divergence, _, cost = sample.without([block])
        harm[block] = divergence / max(1 - cost, 1e-9)
        report_loading(label, (block + 1) / (count + 1))
    order = sorted(harm, key=harm.__getitem__)

    def expected_speedup(size: int) -> float:
        _, agreement, cost = sample.without(order[:size])
        return max(
            sum(agreement**depth for depth in range(length + 1)) / (1 + length * cost)
            for length in range(1, 6)
        )

    size = max({max(round(count * tenths / 10), 1) for tenths in range(1, 8)}, key=expected_speedup)
    report_loading(label, 1)
    return sorted(order[:size])


def _fingerprint(target: Model, tokens: list[int]) -> str:
    tokens = tokens[: target.info.context_length]
    (output,) = target.forward(
        [SequenceInput.chain(target.new_cache(), tokens, range(len(tokens)))]
    )
    leaders = np.argsort(to_host(output.logits))[:, -8:].tolist()
    return hashlib.sha256(repr((target.info.pass_bytes, leaders)).encode()).hexdigest()[:24]


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
