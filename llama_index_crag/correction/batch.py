"""Correcting many retrievals, with their grading shared."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from uuid import uuid4

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import UNKNOWN_CONFIDENCE
from llama_index_crag.correction.grading import Given, gradable
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.trace import Trace
from llama_index_crag.errors import GradingError
from llama_index_crag.graders.asking import ask_many
from llama_index_crag.graders.base import Pair
from llama_index_crag.keys import describe
from llama_index_crag.tenancy import current_tenant
from llama_index_crag.verdict import Verdict

Correct = Callable[[Calls, str, Sequence[NodeWithScore], Given | None], Awaitable[Correction]]

_ROUND = 64
"""Cases graded together, which bounds the copies held in memory."""


class BatchGradingError(GradingError):
    """Under `Policy(ungraded="raise")`, raised once a whole batch is done. `corrections` holds every result."""

    corrections: Sequence[Correction] = ()


async def correct_many(
    calls: Calls, loop: Loop, correct: Correct, pairs: Iterable[Pair], *, workers: int, show_progress: bool
) -> list[Correction]:
    """One correction for each pair, in order. A pair that fails gives a refused, ungraded one that says why."""
    from tqdm.auto import tqdm

    if type(workers) is not int or workers < 1:
        raise ValueError(f"workers is a whole number of at least 1; got {workers!r}.")
    listed = [_checked(place, pair) for place, pair in enumerate(pairs)]
    corrections: list[Correction] = []
    ungraded: list[GradingError] = []

    async def settle(pair: Pair, given: Given | None) -> Correction:
        try:
            return await correct(calls, *pair, given)
        except Exception as error:
            if isinstance(error, GradingError):
                ungraded.append(error)
            return failed(pair[0], error)
        finally:
            bar.update()

    with tqdm(total=len(listed), desc="Correcting", unit="question", disable=not show_progress) as bar:
        waiting = iter(listed)
        while some := list(islice(waiting, _ROUND)):
            given = await _grade(calls, loop, some)
            corrections += await calls.gather([partial(settle, c, given.get(i)) for i, c in enumerate(some)], workers)
    if ungraded:
        failure = BatchGradingError(
            f"{len(ungraded)} of {len(listed)} failed; see this error's corrections. {ungraded[0]}"
        )
        failure.corrections = corrections
        raise failure
    return corrections


async def _grade(calls: Calls, loop: Loop, pairs: Sequence[Pair]) -> dict[int, Given]:
    """By place, the grades of the pairs that the loop would grade."""
    wanted: dict[int, Pair] = {}
    for place, (question, nodes) in enumerate(pairs):
        with suppress(TypeError, ValueError):  # Raised again, and recorded, when the pair is corrected.
            trace = Trace.open(question, loop.examiner.limits, {})
            local = loop.examiner.admit(trace, nodes)
            if not loop.without_grading(trace, local) and (copies := gradable(local)):
                wanted[place] = trace.question, copies
    started = time.perf_counter()
    rows = await ask_many(calls, loop.examiner.grader, list(wanted.values()))
    seconds = time.perf_counter() - started
    return {place: Given(row, seconds / len(rows)) for place, row in zip(wanted, rows, strict=True)}


def _checked(place: int, pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"correct_many takes (question, nodes) pairs; item {place} is not one. Nothing was corrected.")
    question, nodes = pair
    return question, list(nodes) if isinstance(nodes, Iterable) else nodes


def failed(question: object, error: BaseException) -> Correction:
    """Stands for a correction that raised."""
    return Correction(
        question=question if isinstance(question, str) else "",
        verdict=Verdict.AMBIGUOUS,
        final_verdict=Verdict.AMBIGUOUS,
        confidence=UNKNOWN_CONFIDENCE,
        refused=True,
        ungraded=True,
        warnings=(f"Could not correct: {describe(error)}",),
        id=uuid4().hex,
        tenant=current_tenant(),
    )
