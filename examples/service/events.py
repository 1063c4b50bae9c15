"""An answer as server-sent events."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi.responses import StreamingResponse

from .agent import Parts
from .failures import ServiceError
from .schemas import Answer


async def event_stream(parts: Parts) -> StreamingResponse:
    """Waits for the first part, so that a failure before it still gets its HTTP status."""
    first = await anext(parts)

    async def events() -> AsyncIterator[str]:
        async with aclosing(parts):
            yield _part(first)
            try:
                async for part in parts:
                    yield _part(part)
            except ServiceError as error:
                yield _event("error", error.body)

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


def _part(part: str | Answer) -> str:
    return _event("token", {"text": part}) if isinstance(part, str) else _event("done", part.model_dump())


def _event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"
