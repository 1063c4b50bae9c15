"""Correcting many retrievals, with their grading shared."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from llama_index.core.schema import NodeWithScore
from tqdm.auto import tqdm

from llama_index_crag.correction.grade import admit, nodes_to_grade, rule_without_grading
from llama_index_crag.correction.record import Correction, Stage
from llama_index_crag.correction.run import Run, traced
from llama_index_crag.errors import GradingError
from llama_index_crag.graders.base import Pair, ask_many
from llama_index_crag.runtime.scope import counting
from llama_index_crag.runtime.tracing import Description

CorrectOne = Callable[[Run, str, Sequence[NodeWithScore]], Awaitable[Correction]]

_ROUND = 64
"""Cases graded together, which bounds the copies held in memory."""


class BatchGradingError(GradingError):
    """Under `Policy(ungraded="raise")`, raised once a whole batch is done. `corrections` holds every result."""

    corrections: Sequence[Correction] = ()


async def correct_batch(
    start_run: Callable[[], Run], correct_one: CorrectOne, pairs: Iterable[Pair], workers: int, show_progress: bool
) -> list[Correction]:
    """One correction for each pair, in order. A pair that fails gives a refused, ungraded one that says why."""
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"workers must be a whole number, at least 1; got {workers!r}.")
    listed = [_check_pair(place, pair) for place, pair in enumerate(pairs)]
    corrections: list[Correction] = []
    ungraded: list[GradingError] = []

    async def correct_pair(run: Run, pair: Pair) -> Correction:
        try:
            return await correct_one(run, *pair)
        except Exception as error:
            if isinstance(error, GradingError):
                ungraded.append(error)
            run.fail(pair[0], error)
            return run.record()
        finally:
            bar.update()

    with tqdm(total=len(listed), desc="Correcting", unit="question", disable=not show_progress) as bar:
        for start in range(0, len(listed), _ROUND):
            runs = {start_run(): pair for pair in listed[start : start + _ROUND]}
            first = next(iter(runs))
            await _grade_together(first, runs)
            corrections += await first.calls.gather([partial(correct_pair, *each) for each in runs.items()], workers)
    if ungraded:
        failure = BatchGradingError(
            f"{len(ungraded)} of {len(listed)} failed; see this error's corrections. {ungraded[0]}"
        )
        failure.corrections = corrections
        raise failure
    return corrections


@traced("grade_batch", lambda _, first, runs: Description({"questions": len(runs)}))
async def _grade_together(first: Run, runs: Mapping[Run, Pair]) -> None:
    """Give each run that needs them its grades, and its share of the time that they took."""
    wanted: dict[Run, Pair] = {}
    for run, (question, retrieved) in runs.items():
        run.is_in_batch = True
        with suppress(TypeError, ValueError):  # Raised again, and recorded, when the pair is corrected.
            run.read_question(question)
            admitted = admit(run, retrieved)
            nodes = nodes_to_grade(admitted)
            if nodes and not rule_without_grading(run, admitted):
                wanted[run] = run.question, nodes
    started = time.perf_counter()
    with counting(callbacks=first.callbacks):
        rows = await ask_many(first.calls, first.parts.grader, list(wanted.values()))
    seconds = time.perf_counter() - started
    for run, grades in zip(wanted, rows, strict=True):
        run.batch_grades = grades
        run.seconds = seconds / len(rows)
        run.stages.append(Stage("grade", round(run.seconds, 6)))


def _check_pair(place: int, pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"correct_many takes (question, nodes) pairs; item {place} is not one. Nothing was corrected.")
    question, nodes = pair
    return question, list(nodes) if isinstance(nodes, Iterable) else nodes
