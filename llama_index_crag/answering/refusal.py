"""Giving a refusal, and recognising one."""

import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.response_synthesizers import BaseSynthesizer

from llama_index_crag.thinking import without_thinking

DEFAULT_REFUSAL = "I could not find the answer in the available sources."

_ACCUMULATED = re.compile(r"(?:^|\n-{5,}\n)Response \d+: ")
_DISTINCTIVE_WORDS = 5
_APOLOGY = "answer sorry i m am but unfortunately apologies apologize apologise afraid"
_ATTRIBUTION = "based on according to from the given provided context information"
_LEAD_IN = frozenset(f"{_APOLOGY} {_ATTRIBUTION}".split())
_NOT = re.compile(r"n['\u2019]t\b")
_CANNOT = re.compile(r"\bcan(?:not|['\u2019]t)\b")


@dataclass
class StructuredRefusal(PydanticResponse):
    """No instance of the user's `output_cls` can be made up, so `response` is None and `str()` gives the refusal."""

    refusal: str = DEFAULT_REFUSAL

    def __str__(self) -> str:
        return self.refusal

    def get_response(self) -> Response:
        return Response(self.refusal, self.source_nodes, self.metadata)


def fixed_response(
    text: str, synthesizer: BaseSynthesizer, metadata: dict[str, Any], *, awaited: bool
) -> RESPONSE_TYPE:
    """A fixed text, in the response type that `synthesizer` would give."""

    async def stream() -> AsyncGenerator[str, None]:
        yield text

    if getattr(synthesizer, "_streaming", False):
        if awaited:
            return AsyncStreamingResponse(stream(), metadata=metadata)
        return StreamingResponse((part for part in [text]), metadata=metadata)
    if getattr(synthesizer, "_output_cls", None) or isinstance(getattr(synthesizer, "_llm", None), StructuredLLM):
        return StructuredRefusal(None, metadata=metadata, refusal=text)
    return Response(text, metadata=metadata)


def is_refusal(answer: str, refusal: str) -> bool:
    """Whether the answer is the refusal, whatever its case, contractions or lead-in. A partial answer is not."""
    parts = [part for part in map(without_thinking, _ACCUMULATED.split(answer)) if part.strip()]
    return bool(parts) and all(_says(_words(part), _words(refusal)) for part in parts)


def _says(answer: list[str], refusal: list[str]) -> bool:
    for start in range(len(answer)):
        if answer[start : start + len(refusal)] == refusal:
            rest = answer[start + len(refusal) :]
            # An explanation may follow a sentence, but "No" must not match "No, it has none".
            return not rest or (len(refusal) >= _DISTINCTIVE_WORDS and not {"but", "however"} & set(rest))
        if answer[start] not in _LEAD_IN:
            break
    return False


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", _NOT.sub(" not", _CANNOT.sub("can not", text.casefold()))) or text.split()
