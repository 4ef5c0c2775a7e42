"""A request whose events nobody takes is paused, and loses nothing by it."""

import asyncio

from support.serving import eventually

from draftline import LLM
from draftline.server.events import Delta, ServiceRequest, TextPrompts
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
