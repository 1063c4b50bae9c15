"""LlamaIndex's types of response: giving a fixed text as one, and reading a structured one."""

from collections.abc import AsyncGenerator, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.response_synthesizers import BaseSynthesizer

from llama_index_crag.answer.prompts import is_structured
from llama_index_crag.answer.refusal import DEFAULT_REFUSAL


@dataclass
class StructuredRefusal(PydanticResponse):
    """No instance of the user's `output_cls` can be made up, so `response` is None and `str()` gives the refusal."""

    refusal: str = DEFAULT_REFUSAL

    def __str__(self) -> str:
        return self.refusal

    def get_response(self) -> Response:
        return Response(self.refusal, self.source_nodes, self.metadata)


def texts_in(output: object) -> Iterator[str]:
    """Each string and number of a dumped model, as text."""
    if isinstance(output, dict | list):
        for item in output.values() if isinstance(output, dict) else output:
            yield from texts_in(item)
    elif isinstance(output, str | int | float) and not isinstance(output, bool):
        yield str(output)


# LlamaIndex has no public way to read or set a synthesizer's type of response, so these two use its privates.


def with_streaming(synthesizer: BaseSynthesizer, streaming: bool) -> BaseSynthesizer:
    """A shallow copy that streams or does not. The original may be serving other requests."""
    twin = copy(synthesizer)
    twin._streaming = streaming
    return twin


def fixed_response(
    text: str, synthesizer: BaseSynthesizer, metadata: dict[str, Any], *, is_async: bool
) -> RESPONSE_TYPE:
    """A fixed text, in the type of response that `synthesizer` would give."""

    async def stream() -> AsyncGenerator[str, None]:
        yield text

    if getattr(synthesizer, "_streaming", False):
        if is_async:
            return AsyncStreamingResponse(stream(), metadata=metadata)
        return StreamingResponse((part for part in [text]), metadata=metadata)
    if is_structured(synthesizer):
        return StructuredRefusal(None, metadata=metadata, refusal=text)
    return Response(text, metadata=metadata)
