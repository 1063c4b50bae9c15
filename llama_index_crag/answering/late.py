"""Handing over a refusal that came after the verdict, from the generator or the answer check."""

from llama_index.core.base.response.schema import RESPONSE_TYPE

from llama_index_crag.answering.checked import settled
from llama_index_crag.answering.reading import Stream, at_end
from llama_index_crag.answering.responder import Responder
from llama_index_crag.calls import Calls
from llama_index_crag.correction.carrier import attach
from llama_index_crag.correction.declining import act
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction
from llama_index_crag.request import RequestKind


async def hand_over_late(
    calls: Calls, loop: Loop, responder: Responder, correction: Correction, response: RESPONSE_TYPE
) -> RESPONSE_TYPE:
    """`correction` is as it was before the answer. A stream keeps its refusal, and ends with the holding message."""
    exempt = correction.refused or correction.shadow or correction.request is RequestKind.SMALL_TALK
    if exempt or not loop.policy.hands_over_late:
        return response
    if (answered := settled(correction, response)).refused:
        return responder.refuse(calls, await act(calls, loop, answered, "hand_over"))

    async def ended(calls: Calls, streamed: str) -> str:
        if not (answered := settled(correction, correction.nodes)).refused:
            return ""
        handed = await act(calls, loop, answered, "hand_over")
        attach(handed)
        return handed.message and f"\n\n{handed.message}"

    if isinstance(response, Stream):
        at_end(response, ended)
    return response
