"""Reading an answer that is not one string: a stream, or a structured output."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse

from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish

Stream = StreamingResponse | AsyncStreamingResponse
Ended = Callable[[Calls, str], Coroutine[Any, Any, str]]


def at_end(response: Stream, ended: Ended) -> None:
    """Once the stream has been read, `ended` gets its text. Any text that it returns is streamed last."""
    if isinstance(response, StreamingResponse):
        response.response_gen = _stream(response.response_gen, ended)
    else:
        response.response_gen = _astream(response.response_gen, ended)


def values_of(output: object) -> Iterator[str]:
    """Each string and number of a dumped model, as text."""
    if isinstance(output, dict | list):
        for item in output.values() if isinstance(output, dict) else output:
            yield from values_of(item)
    elif isinstance(output, str | int | float) and not isinstance(output, bool):
        yield str(output)


def _stream(tokens: Generator[str, None, None], ended: Ended) -> Generator[str, None, None]:
    seen = []
    for token in tokens:
        seen.append(str(token))
        yield token
    if rest := finish(ended(BLOCKING, "".join(seen))):
        yield rest


async def _astream(tokens: AsyncGenerator[str, None], ended: Ended) -> AsyncGenerator[str, None]:
    seen = []
    async for token in tokens:
        seen.append(str(token))
        yield token
    if rest := await ended(AWAITING, "".join(seen)):
        yield rest
