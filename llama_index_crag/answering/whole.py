"""The second half of a query: the answer, its one retry, a late hand-over, and telling the monitor."""

from collections.abc import Awaitable, Callable

from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.schema import QueryBundle

from llama_index_crag.answering.checked import settled
from llama_index_crag.answering.ending import Ending, failure_of
from llama_index_crag.answering.late import hand_over_late
from llama_index_crag.answering.responder import Responder
from llama_index_crag.calls import Calls
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.observer import Observer
from llama_index_crag.correction.record import Correction


async def answer(
    calls: Calls,
    query: QueryBundle,
    correction: Correction,
    *,
    loop: Loop,
    responder: Responder,
    monitor: Observer,
    search_again: Callable[[Correction], Awaitable[Correction]],
) -> RESPONSE_TYPE:
    retries = responder.checker is not None and responder.checker.on_unsupported == "retry" and not correction.shadow
    try:
        response = await responder.respond(calls, query, correction)
        if retries and (checked := settled(correction, response)).unsupported:
            correction = await search_again(checked)
            response = await responder.respond(calls, query, correction)
        response = await hand_over_late(calls, loop, responder, correction, response)
    except BaseException as error:
        monitor.observe(correction, failure=failure_of(error))
        raise
    if monitor.listening:
        Ending(monitor, correction, response).follow(response)
    return response
