"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text that may yet turn out to start a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str) -> str:
        """The text that is now safe to give out. It ends just before the first stop string."""
        if not self._stops:
            return piece
        text = self.held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(starts)]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
