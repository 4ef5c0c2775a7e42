"""Prefills a chat's next turn on another thread, while the user reads the answer and types."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from draftline.backends.cache.prefix_cache import Requester
from draftline.engine.idle_prefill import Guess, IdlePrefill
from draftline.text.chat import Message
from draftline.text.conversation import Conversation


@contextmanager
def prefill_as_typed(
    idle_prefill: IdlePrefill, history: Sequence[Message]
) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the line so far. Leaving waits for one short pass at most."""
    conversation, requester = Conversation(messages=history), Requester()
    changed, is_over, words = threading.Event(), False, ""

    def on_change(line: str) -> None:
        nonlocal words
        # The last word may be unfinished, and its tokens would then change.
        if (whole_words := line.lstrip().rpartition(" ")[0]) != words and line[:1] != "/":
            words = whole_words
            changed.set()

    def prefill() -> None:
        while not is_over:
            typed: list[Message] = [{"role": "user", "content": words}]
            idle_prefill.guesses = [Guess(conversation, typed, "", requester)]
            idle_prefill.run(until=lambda: is_over)
            changed.wait()
            changed.clear()

    thread = threading.Thread(target=prefill, name="draftline-idle-prefill")
    thread.start()
    try:
        yield on_change
    finally:
        is_over = True
        changed.set()
        thread.join()
