"""Putting a response of any type through the check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.base.response.schema import RESPONSE_TYPE, PydanticResponse, Response
from llama_index.core.schema import NodeWithScore

from llama_index_crag.answering.reading import Stream, at_end, values_of
from llama_index_crag.answering.refusal import is_refusal
from llama_index_crag.answering.watch import EMPTY, STALE_NOTE
from llama_index_crag.calls import Calls
from llama_index_crag.checking.check import Checker
from llama_index_crag.correction.carrier import attach, corrections_of
from llama_index_crag.correction.record import Correction
from llama_index_crag.request import RequestKind
from llama_index_crag.thinking import without_thinking

_LEARNT = ("refused", "warnings", "unsupported", "usage", "action", "message", "stages", "seconds")


@dataclass(frozen=True)
class Checked:
    checker: Checker
    correction: Correction
    evidence: Sequence[NodeWithScore]
    refusal: str

    async def over(self, calls: Calls, response: RESPONSE_TYPE) -> Correction:
        """The correction after the check. A stream is checked when it ends, so its correction is still as it was."""
        if isinstance(response, Stream):
            at_end(response, self._flag)
        elif isinstance(response, PydanticResponse) and response.response is not None:
            return await self._check(calls, list(values_of(response.response.model_dump(mode="json"))))
        elif isinstance(response, Response) and response.response:
            return await self._check(calls, [response.response])
        return self.correction

    async def _check(self, calls: Calls, texts: Sequence[str]) -> Correction:
        correction = settled(self.correction, self.evidence)
        texts = [without_thinking(text).partition(STALE_NOTE)[0] for text in texts]
        texts = [text for text in texts if text != EMPTY and not is_refusal(text, self.refusal)]
        if texts and correction.request is not RequestKind.SMALL_TALK:
            correction = await self.checker.check(calls, correction, texts, self.evidence)
            attach(correction)
        return correction

    async def _flag(self, calls: Calls, streamed: str) -> str:
        await self._check(calls, [streamed])
        return ""


def settled(correction: Correction, response: object) -> Correction:
    """The correction with what was learnt from the answer, which only the notes of the response hold."""
    for last in corrections_of(response):
        if last.id == correction.id:
            learnt = {name: getattr(last, name) for name in _LEARNT}
            correction = replace(correction, **learnt)
    return correction
