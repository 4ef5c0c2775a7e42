"""Shows an answer on a terminal as it arrives: its content as Markdown, and its reasoning dim."""

import time
from collections.abc import Generator
from contextlib import closing

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.text import Text

from draftline.engine.results import Chunk
from draftline.terminal import printable

_REDRAW_SECONDS = 0.1  # drawing takes a core from the model
# With HTML or references on, rich would drop tags, and lines such as "[1]: URL".
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable("reference")


def rendered(stream: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
    """Shows each chunk as it passes."""
    with closing(stream), closing(_Screen()) as screen:
        for chunk in stream:
            for part in chunk.parts:
                if part.kind in ("content", "reasoning_content"):
                    screen.add(printable(part.text), is_reasoning=part.kind != "content")
            yield chunk


class _Screen:
    """Only the last block is drawn again as it grows. Those before it have scrolled by."""

    def __init__(self) -> None:
        self._live = Live(
            console=Console(highlight=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._text, self._is_reasoning, self._drawn = "", False, 0.0

    def add(self, text: str, *, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self._commit(len(self._text))
        self._text, self._is_reasoning = self._text + text, is_reasoning
        if time.perf_counter() - self._drawn >= _REDRAW_SECONDS:
            self._live.start()
            self._commit(self._settled())
            self._live.update(self._renderable(self._text), refresh=True)
            self._drawn = time.perf_counter()

    def close(self) -> None:
        self._commit(len(self._text))
        self._live.stop()

    def _settled(self) -> int:
        """Returns the length of the text that later text cannot change."""
        lines = self._text.split("\n")[:-1]
        if not self._is_reasoning:
            blocks = _PARSER.parse("\n".join(lines))
            starts = [block.map[0] for block in blocks if block.map and not block.level]
            lines = lines[: max(starts, default=0)]
        return sum(len(line) + 1 for line in lines)

    def _commit(self, length: int) -> None:
        done, self._text = self._text[:length], self._text[length:]
        if done.strip():
            self._live.update("")
            self._live.console.print(self._renderable(done.removesuffix("\n")))
            if not self._is_reasoning:
                self._live.console.print()

    def _renderable(self, text: str) -> RenderableType:
        if self._is_reasoning:
            return Text(text, style="dim")
        markdown = Markdown("", hyperlinks=False)  # so that a link shows where it goes
        markdown.parsed = _PARSER.parse(text)
        for token in (child for block in markdown.parsed for child in block.children or ()):
            if token.type == "softbreak":  # as in verse
                token.type = "hardbreak"
        return markdown
