"""An answer as a list of blocks, which is how the Responses and Messages APIs both give one."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from draftline.engine.results import PartKind, ToolCall
from draftline.server.api.adapter import Json
from draftline.server.events import AnswerEvent, Delta, Finished, Opened, Prefilling


@dataclass
class Block:
    kind: PartKind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True
    """A call is not until it closes, and neither is a text that the token limit cut."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


def _is_withdrawn(block: Block, by: PartKind) -> bool:
    return block.kind == "reasoning_content" if by == "unclosed" else not block.is_whole


class BlockAdapter(ABC):
    """A subclass gives the events at each point of a stream, and the whole reply."""

    answers, end_of_stream = 1, ""

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self._blocks: list[Block] = []

    def write(self, event: AnswerEvent) -> list[Json]:
        match event:
            case Prefilling():
                return []
            case Opened():
                events = self._opened(event)
            case Delta():
                events = [item for part in event.parts for item in self._added(*part)]
            case Finished():
                if event.reason == "length" and self._blocks and not self._blocks[-1].call:
                    self._blocks[-1].is_whole = False
                if not self.stream:
                    return [self._whole(event)]
                events = [*self._last_closed(), *self._finished(event)]
        return events if self.stream else []

    def _added(self, kind: PartKind, text: str, call: ToolCall | None) -> list[Json]:
        blocks, events = self._blocks, list[Json]()
        if kind in ("unclosed", "abandoned"):
            if not self.stream:  # a stream cannot take back what it has sent
                blocks[:] = [block for block in blocks if not _is_withdrawn(block, kind)]
            return events
        if kind == "call":
            blocks[-1].call, blocks[-1].is_whole = call, True
            return events
        if call or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
            events += self._last_closed()
            blocks.append(Block("call" if call else kind, len(blocks), call, is_whole=not call))
            events += self._block_opened(blocks[-1])
        if text:
            blocks[-1].pieces.append(text)
            events += self._block_delta(blocks[-1], text)
        return events

    def _last_closed(self) -> list[Json]:
        return self._block_closed(self._blocks[-1]) if self._blocks else []

    @abstractmethod
    def _opened(self, event: Opened) -> list[Json]: ...

    @abstractmethod
    def _block_opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _finished(self, event: Finished) -> list[Json]: ...

    @abstractmethod
    def _whole(self, event: Finished) -> Json: ...
