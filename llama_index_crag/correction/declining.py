"""What takes the place of a refusal: a clarifying question, or a hand-over to a person.

This is outside the loop, so that shadow mode and evaluation, which run the loop, never trouble a person.
"""

import asyncio
import inspect
import time
from dataclasses import replace
from typing import Any

from llama_index_crag import ledger, threads
from llama_index_crag.calls import Calls
from llama_index_crag.correction import clarifying
from llama_index_crag.correction.again import spending
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.policy import HandOver
from llama_index_crag.correction.record import Correction, Stage
from llama_index_crag.deadline import deadline
from llama_index_crag.errors import DeadlineError, LLMError
from llama_index_crag.keys import describe


async def decline(calls: Calls, loop: Loop, correction: Correction) -> Correction:
    """The correction, with the `action` and `message` that the policy gives it if it was refused."""
    return await act(calls, loop, correction, loop.policy.action(correction) if correction.refused else "")


async def act(calls: Calls, loop: Loop, correction: Correction, action: str) -> Correction:
    """The correction after "clarify" or "hand_over"; unchanged by any other action."""
    policy, started = loop.policy, time.perf_counter()
    if action == "clarify":
        correction = await _clarify(calls, loop, correction)
    elif action == "hand_over" and policy.hand_over is not None:
        correction = await _hand_over(calls, policy.hand_over, correction, policy.holding_message)
    else:
        return correction
    stage = Stage(action.replace("_", " "), round(time.perf_counter() - started, 6))
    return replace(correction, stages=(*correction.stages, stage), seconds=round(correction.seconds + stage.seconds, 6))


async def _clarify(calls: Calls, loop: Loop, correction: Correction) -> Correction:
    llm, limit, question = loop.searcher.rewriter, loop.examiner.limits.deadline, ""
    with ledger.opened() as spent, deadline(None if limit is None else limit - correction.seconds):
        try:
            question = await clarifying.by_llm(calls, llm, correction) if llm else ""
        except (LLMError, DeadlineError) as error:
            correction = _warned(correction, f"The LLM could not write a clarifying question, so the rule did: {error}")
    return replace(spending(correction, spent), action="clarify", message=question or clarifying.by_rule(correction))


async def _hand_over(calls: Calls, function: HandOver, correction: Correction, holding: str) -> Correction:
    handed = replace(correction, action="hand_over", message=holding)
    try:
        said = await calls.either(_call, _acall, function, handed)
    except Exception as error:
        return _warned(correction, f"The hand-over failed, so the question was only refused: {describe(error)}")
    return replace(handed, message=said) if isinstance(said, str) and said.strip() else handed


def _call(function: HandOver, correction: Correction) -> object:
    said = function(correction.question, correction)
    # On a thread of its own, since this one may already run a loop.
    return threads.start(lambda: asyncio.run(_settled(said))).result() if inspect.isawaitable(said) else said


async def _acall(function: HandOver, correction: Correction) -> object:
    if inspect.iscoroutinefunction(function):
        return await function(correction.question, correction)
    return await _settled(await threads.run(lambda: function(correction.question, correction)))


async def _settled(said: Any) -> object:
    return await said if inspect.isawaitable(said) else said


def _warned(correction: Correction, warning: str) -> Correction:
    return replace(correction, warnings=(*correction.warnings, warning))
