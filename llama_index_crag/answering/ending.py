"""Telling the observer of a query once, when its answer is over."""

import weakref
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, Response, StreamingResponse

from llama_index_crag.answering.checked import settled
from llama_index_crag.correction.observer import Observer
from llama_index_crag.correction.record import Correction

ABANDONED = "abandoned"


class Ending:
    def __init__(self, observer: Observer, correction: Correction, response: RESPONSE_TYPE) -> None:
        self._observer, self._correction = observer, correction
        # Not the response itself, which would keep an abandoned stream alive.
        self._notes = Response(None, response.source_nodes, response.metadata)
        self._context = copy_context()
        self._tokens: list[str] = []
        self._told = False

    def follow(self, response: RESPONSE_TYPE) -> None:
        if not isinstance(response, StreamingResponse | AsyncStreamingResponse):
            self._tokens.append(str(response))
            return self._end("")
        if isinstance(response, StreamingResponse):
            response.response_gen = self._stream(response.response_gen)
        else:
            response.response_gen = self._astream(response.response_gen)
        # A generator that was never started runs none of its code when it is dropped.
        weakref.finalize(response.response_gen, self._end, ABANDONED)

    def _stream(self, tokens: Generator[str, None, None]) -> Generator[str, None, None]:
        with self._reading():
            for token in tokens:
                self._tokens.append(token)
                yield token

    async def _astream(self, tokens: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        with self._reading():
            async for token in tokens:
                self._tokens.append(token)
                yield token

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(failure_of(error))
            raise
        self._end("")

    def _end(self, failure: str) -> None:
        if self._told:
            return
        self._told = True
        correction = settled(self._correction, self._notes)
        self._context.run(self._observer.observe, correction, "".join(map(str, self._tokens)), failure)


def failure_of(error: BaseException) -> str:
    return ABANDONED if isinstance(error, GeneratorExit) else type(error).__name__
