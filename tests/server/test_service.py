"""A request that is unread, or slow to prepare, holds up no other."""

import asyncio
import threading

from support.serving import eventually

from draftline import LLM
from draftline.server.events import Delta, ServiceRequest, TextPrompts
from draftline.server.lanes import body_bytes, in_lane
from draftline.server.service import MAX_UNSENT_CHUNKS, LocalService


def test_unsent_output_is_bounded(endless):
    llm, options = LLM(endless, draft=None), {"max_tokens": 3 * MAX_UNSENT_CHUNKS, "temperature": 0}
    expected, scheduler = llm.generate("a", **options).text, llm._runtime.scheduler
    service = LocalService(llm._runtime)

    async def read_after_a_pause():
        prompts = TextPrompts(prompts=["a"])
        events = service.answer(ServiceRequest(input=prompts, options=options, every_pass=True))
        await anext(events)  # that it is accepted
        first = await anext(events)
        await asyncio.to_thread(eventually, lambda: scheduler.idle)
        (handle,) = scheduler._handles
        assert handle.request.generated == 1 + MAX_UNSENT_CHUNKS
        return [first, *[event async for event in events]]

    try:
        events = asyncio.run(asyncio.wait_for(read_after_a_pause(), 60))
    finally:
        service.close()
    deltas = [event for event in events if isinstance(event, Delta)]
    assert "".join(part.text for delta in deltas for part in delta.parts) == expected


def test_large_requests_leave_threads_for_those_of_other_sizes():
    released = threading.Event()

    async def work(size, function):
        body_bytes.set(size)
        return await in_lane(function)

    async def main():
        stuck = [asyncio.create_task(work(200_000, released.wait)) for _ in range(64)]
        try:
            others = asyncio.gather(*(work(size, lambda: "done") for size in (99, 60_000, 900_000)))
            return await asyncio.wait_for(others, 60)
        finally:
            released.set()
            await asyncio.gather(*stuck)

    assert asyncio.run(main()) == ["done"] * 3
