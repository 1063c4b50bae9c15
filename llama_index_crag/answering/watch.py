"""Reading the generator's answer as it leaves, to keep the correction true to it."""

from dataclasses import dataclass, replace

from llama_index.core.base.response.schema import RESPONSE_TYPE, PydanticResponse, Response

from llama_index_crag.answering.reading import Stream, at_end, values_of
from llama_index_crag.answering.refusal import is_refusal
from llama_index_crag.calls import Calls
from llama_index_crag.correction.carrier import attach
from llama_index_crag.correction.record import KEY, Correction

EMPTY = "Empty Response"
"""What a stock synthesizer answers when the generator gave nothing, or raised a ValueError."""
STALE_NOTE = "\n\n(This rests on a source that may be out of date: "
NO_ANSWER = "The generator gave no answer."


@dataclass(frozen=True)
class Watch:
    correction: Correction
    refusal: str

    def over(self, response: RESPONSE_TYPE) -> RESPONSE_TYPE:
        """A stream is judged when it ends."""
        if isinstance(response, Stream):
            at_end(response, self._rest)
        elif isinstance(response, PydanticResponse) and response.response is not None:
            if any(is_refusal(text, self.refusal) for text in values_of(response.response.model_dump())):
                attach(replace(self.correction, refused=True))
        elif isinstance(response, Response) and response.response:
            response.response = self._ended(response.response)
        return response

    def _ended(self, answer: str) -> str:
        correction = self.correction
        if not answer.strip():
            answer = self.refusal
            correction = replace(correction, warnings=(*correction.warnings, NO_ANSWER))
        elif answer.startswith("Response 1: "):
            answer = answer.replace(f": {EMPTY}", f": {self.refusal}")
        if is_refusal(answer, self.refusal):
            attach(replace(correction, refused=True))
        elif reasons := dict.fromkeys(filter(None, (n.node.metadata[KEY].get("stale") for n in correction.nodes))):
            answer += f"{STALE_NOTE}{'; '.join(reasons)}.)"
        return answer

    async def _rest(self, calls: Calls, streamed: str) -> str:
        return self._ended(streamed).removeprefix(streamed)
