"""What ends an answer: EOS tokens, and stop strings in text that arrives in pieces."""

from collections.abc import Iterable, Sequence

from draftline.text.tokenizer import Tokenizer


class EosTokens:
    def __init__(self, eos_ids: frozenset[int], tokenizer: Tokenizer) -> None:
        self._eos_ids, self._special_ids = eos_ids, tokenizer.special_ids()
        self._end_of_turn = tokenizer.named_tokens.get("eos_token", "")

    def ids(self, stops: Iterable[str], *, chat: bool) -> frozenset[int]:
        """Every EOS id. A special token has no text to match, so one that is a stop string counts
        too. So does the tokenizer's EOS in a chat: fine-tunes often name it nowhere else."""
        names = [*stops, self._end_of_turn] if chat else stops
        return self._eos_ids | {
            self._special_ids[name] for name in names if name in self._special_ids
        }


class StopStrings:
    """Holds back text that may yet turn out to start a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self.held = ""
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now safe to give out. It ends just before the first stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        if starts := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, (start, self.found) = "", min(starts)
            return text[:start]
        safe = max(len(text) - self._longest + 1, 0)
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What is held, for when nothing can follow it."""
        text, self.held = self.held, ""
        return text
