"""The second half of a query: the answer, its one retry, a late hand-over, and telling the monitor."""

from collections.abc import Awaitable, Callable

from llama_index.core.base.response.schema import RESPONSE_TYPE, Response
from llama_index.core.schema import QueryBundle

from llama_index_crag.answering.checked import settled
from llama_index_crag.answering.ending import Ending, failure_of
from llama_index_crag.answering.late import hand_over_late
from llama_index_crag.answering.reading import Stream, at_end
from llama_index_crag.answering.responder import Responder
from llama_index_crag.calls import Calls
from llama_index_crag.correction.carrier import corrections_of
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.observer import Observer
from llama_index_crag.correction.record import Correction
from llama_index_crag.warnings_log import WarningsLog


async def answer(
    calls: Calls,
    query: QueryBundle,
    correction: Correction,
    *,
    loop: Loop,
    responder: Responder,
    monitor: Observer,
    log: WarningsLog,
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
        log.warn_all(correction.warnings)
        monitor.observe(correction, failure=failure_of(error))
        raise
    log_warnings(log, response)
    if monitor.listening:
        Ending(monitor, correction, response).follow(response)
    return response


def log_warnings(log: WarningsLog, response: RESPONSE_TYPE) -> None:
    """Log the warnings that came after the correction, and those that a stream adds when it ends."""
    # Not the response itself, which would keep an abandoned stream alive.
    notes = Response(None, response.source_nodes, response.metadata)

    def warn() -> None:
        log.warn_all(warning for correction in corrections_of(notes) for warning in correction.warnings)

    async def ended(calls: Calls, streamed: str) -> str:
        warn()
        return ""

    warn()
    if isinstance(response, Stream):
        at_end(response, ended)
