"""A request as the scheduler holds it, and how the groups of them share the engine fairly."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from draftline.engine.progress import OnProgress, PrefillProgress, ProgressLog
from draftline.engine.request import Request
from draftline.engine.results import Chunk
from draftline.engine.sequence import Sequence

MAX_RUNNING = 64


@dataclass(eq=False)
class RequestHandle:
    request: Request
    deliver: Callable[[Chunk | Exception], None]
    """Called in the thread that runs the step. An error or a finish reason comes last."""
    is_active: Callable[[], bool] = lambda: True
    """Whether to advance it now."""
    group: object = None
    """The same for all the answers to one client's request."""
    on_progress: OnProgress = field(default_factory=ProgressLog)
    """Called as `deliver` is: when prefill starts, and after each of its passes."""
    sequence: Sequence | None = None
    delivered: int = 0
    done: bool = False
    may_displace: bool = True
    """It is cleared once displacing other answers has failed to make room for this one."""

    @property
    def uncomputed(self) -> int:
        return self.sequence.uncomputed if self.sequence else len(self.request.tokens)

    def report_progress(self) -> None:
        if self.sequence and not self.delivered and not self.done:
            total, stats = len(self.request.prompt), self.request.stats
            processed, seconds = min(self.sequence.cache.length, total), stats.first_token_seconds
            self.on_progress(PrefillProgress(total, stats.cached_tokens, processed, seconds))


def largest_group(handles: list[RequestHandle]) -> list[RequestHandle]:
    """Those of them that are running and are in the largest group; of equal ones, the newest."""
    groups = defaultdict[object, list[RequestHandle]](list)
    for handle in handles:
        if handle.sequence:
            groups[handle if handle.group is None else handle.group].append(handle)
    return max(reversed(groups.values()), key=len, default=[])


def is_crowded_out(handles: list[RequestHandle], handle: RequestHandle) -> bool:
    """Whether another group could give up an answer's memory, and still run as many as this one."""
    running = [other for other in handles if other.sequence and other is not handle]
    own = 0 if handle.group is None else sum(other.group == handle.group for other in running)
    return handle.may_displace and len(largest_group(running)) >= own + 2


def places_taken(running: list[RequestHandle], handle: RequestHandle) -> int:
    """As `handle` sees them. The largest other group counts for at most half of the places, so
    that one request with many answers cannot keep everyone else waiting."""
    sizes = Counter(other.group for other in running if other.group not in (None, handle.group))
    return len(running) - max(max(sizes.values(), default=0) - MAX_RUNNING // 2, 0)
