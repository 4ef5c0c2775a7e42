"""Holds an answer to a grammar, through llguidance."""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from draftline.errors import UsageError
from draftline.sampling.schema import Rewrite
from draftline.text.token_bytes import TokenBytes

# One layout leaves a model no whitespace to get lost in, and makes more tokens forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Each mask reads all the text that is forced. llguidance limits that, except at the start.
_MAX_FORCED_BYTES = 1 << 15
# A mask usually takes under a millisecond, but llguidance allows one about 100.
_USUAL_MASK_SECONDS, _MAX_OVERTIME_SECONDS = 0.002, 0.1


def json_rule(schema: Mapping[str, Any], unenforced: set[str]) -> str:
    """Returns the right-hand side of a Lark rule for values of a JSON schema. It adds to
    `unenforced` what the rule leaves out."""
    try:
        copy = json.loads(json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the schema is not JSON ({error}); give plain values") from None
    try:
        rewrite = Rewrite(copy)
        rule = f"%json {json.dumps(copy)}"
    except RecursionError:
        raise UsageError("the schema nests too deeply, or without end; simplify it") from None
    # llguidance takes a oneOf only if it can prove that the branches exclude each other.
    if rewrite.has_one_of and "oneOf" in llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        copy["x-guidance"]["coerce_one_of"] = True
        rule = f"%json {json.dumps(copy)}"
        rewrite.unenforced.add("that only one branch of a oneOf matches")
    unenforced |= rewrite.unenforced
    return rule


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, token_bytes: TokenBytes, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(token_bytes, vocab_size))
        self._tokenizer = llguidance.LLTokenizer(vocabulary)

    def compile(self, lark: str, eos_ids: Collection[int]) -> "Grammar":
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0)
        if len(matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            raise UsageError(
                f"the schema or regex forces over {_MAX_FORCED_BYTES} bytes in a row; shorten it"
            )
        grammar = Grammar(matcher, self._vocab_size, eos_ids)
        grammar.allowed(())
        grammar.check()
        return grammar


class _Vocabulary:
    """As llguidance takes one. Its EOS is a token past the end, which stands for all of ours."""

    bos_token_id = None

    def __init__(self, token_bytes: TokenBytes, size: int) -> None:
        self._token_bytes, self.eos_token_id = token_bytes, size
        spelled = [*(token_bytes.of([token]) for token in range(size)), b""]
        self.special_token_ids = [token for token, data in enumerate(spelled) if not data]
        self.tokens = [data or b"<[%d]>" % token for token, data in enumerate(spelled)]

    def __call__(self, data: bytes) -> list[int]:
        return self._token_bytes.split(data)


@dataclass
class Overtime:
    """The time that slow masks have taken in this part of a step, for all of a request's choices.
    Once it is spent they wait for the next step, so that other requests need not wait for them."""

    seconds: float = 0

    @property
    def is_spent(self) -> bool:
        return self.seconds > _MAX_OVERTIME_SECONDS


class Grammar:
    """One answer's place in a grammar. Drafted paths are tried on a second matcher, so nothing
    that they do can reach the first."""

    def __init__(
        self, matcher: llguidance.LLMatcher, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._matcher, self._trial = matcher, matcher.deep_copy()
        self._vocab_size = vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        self._masks: dict[tuple[int, ...], NDArray[np.bool]] = {}
        self._is_left, self.overtime = False, Overtime()

    def copy(self) -> "Grammar":
        other = Grammar(self._matcher.deep_copy(), self._vocab_size, self._eos_ids)
        other.overtime = self.overtime
        return other

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def commit(self, token: int) -> None:
        self._masks = {}
        if token not in self._eos_ids:
            self._matcher.consume_token(token)
            self.check()
            if not self._trial.consume_token(token):
                self._trial = self._matcher.deep_copy()

    def follow(self, token: int) -> None:
        """For a grammar that only guides drafts. Once the answer has left it, nothing is forced."""
        self._is_left = self._is_left or not self._matcher.validate_tokens([token])
        if not self._is_left:
            self.commit(token)

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool]:
        """The tokens that may follow the committed ones and `path`. Behind a path that breaks the
        grammar, which verification never reaches, all may. So may they behind any path once the
        overtime is spent, since those masks only guide drafts."""
        key = tuple(path)
        if key not in self._masks:
            if path and self.overtime.is_spent:
                return np.ones(self._vocab_size, bool)
            start = time.perf_counter()
            self._masks[key] = self._after(list(path)) if path else self._mask(self._matcher)
            self.overtime.seconds += max(time.perf_counter() - start - _USUAL_MASK_SECONDS, 0)
        return self._masks[key]

    def accepts(self, tokens: Sequence[int]) -> bool:
        return self._matcher.validate_tokens([*tokens]) == len(tokens)

    def forced(self, path: Sequence[int]) -> int | None:
        if self._is_left or self.overtime.is_spent:
            return None
        allowed = self.allowed(path)
        return int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None

    def _after(self, path: list[int]) -> NDArray[np.bool]:
        mask = np.ones(self._vocab_size, bool)
        if not set(path) & set(self._eos_ids) and self._trial.validate_tokens(path) == len(path):
            if self._trial.consume_tokens(path) and not self._trial.is_stopped():
                mask = self._mask(self._trial)
            self._trial.rollback(len(path))
        if self._trial.is_error():
            self._trial = self._matcher.deep_copy()
        return mask

    def _mask(self, matcher: llguidance.LLMatcher) -> NDArray[np.bool]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size + 1, bitorder="little").view(bool)
        mask[self._eos_ids] = mask[-1]
        return mask[:-1]

    def check(self) -> None:
        if self._matcher.is_error():
            lines = [
                line.strip() for line in self._matcher.get_error().splitlines() if line.strip()
            ]
            cause = lines[0].rpartition("failed to compile JSON schema: ")[2]
            raise UsageError(f"the schema cannot be enforced ({cause:.200}); mend or simplify it")
