"""Putting cases through the real loop."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from llama_index.core.schema import NodeWithScore

from llama_index_crag import ledger
from llama_index_crag.calls import BLOCKING, finish
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction
from llama_index_crag.graders import Grader
from llama_index_crag.graders.cascade import SETTLED
from llama_index_crag.sources import Source
from llama_index_crag.tuning.cases import Case
from llama_index_crag.tuning.grading import KEPT_SECONDS
from llama_index_crag.verdict import Verdict

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """One case and its correction. `seconds` includes the time that any reused grades first took."""

    case: Case
    correction: Correction
    seconds: float
    settled: bool = False
    """Whether a cascade's second grader gave grades."""

    @property
    def trusted(self) -> bool:
        return self.correction.verdict is Verdict.CORRECT

    @property
    def right(self) -> bool:
        return self.trusted == self.case.answerable


class RecordedWeb(Source):
    """A case's recorded results, whatever the query."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def search(self, query: str) -> list[NodeWithScore]:
        return self._case.web_nodes()


def with_grader(loop: Loop, grader: Grader) -> Loop:
    examiner = replace(loop.examiner, grader=grader)
    return replace(loop, examiner=examiner, searcher=replace(loop.searcher, examiner=examiner))


def sources_for(loop: Loop, case: Case) -> tuple[Source, ...]:
    return loop.sources if case.web is None else (RecordedWeb(case),)


def run_case(loop: Loop, case: Case) -> Run:
    loop, nodes = replace(loop, sources=sources_for(loop, case)), case.nodes()
    started = time.perf_counter()
    with ledger.opened() as spent:
        try:
            correction = finish(loop.correct(BLOCKING, case.question, nodes))
        except ValueError as error:
            raise ValueError(f"Case {case.id}: {error}") from error
    return Run(case, correction, time.perf_counter() - started + spent.get(KEPT_SECONDS, 0), SETTLED in spent)


def progress(items: Sequence[T], label: str, shown: bool) -> Iterable[T]:
    from tqdm.auto import tqdm

    bar: Iterable[T] = tqdm(items, desc=label, unit="case", disable=not shown, leave=False)
    return bar
