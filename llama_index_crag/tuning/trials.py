"""Trials: grading or correcting labelled cases as the loop would, and keeping the grades for the next time."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TypeVar

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore
from tqdm.auto import tqdm

from llama_index_crag.correction.grade import admit, grade_retrieval
from llama_index_crag.correction.loop import correct
from llama_index_crag.correction.notes import write_record
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.run import Parts, Run
from llama_index_crag.graders import CachedGrader, Grade, Grader
from llama_index_crag.graders.base import AT_ONCE
from llama_index_crag.graders.calibrated import CalibratedGrader
from llama_index_crag.runtime.calls import BLOCKING, Calls, run_blocking
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.runtime.options import cache_dir
from llama_index_crag.runtime.scope import Spending, counting, spend
from llama_index_crag.sources import Source
from llama_index_crag.stores import SQLiteStore, StoreError
from llama_index_crag.tuning.cases import Case
from llama_index_crag.verdict import Verdict

T = TypeVar("T")
_COSTS = ("llm_calls", "prompt_tokens", "completion_tokens", "settled", "kept_seconds")
_TTL = 90 * 86_400.0
_MAX_SETS = 200_000


@dataclass(frozen=True)
class Trial:
    """One case of an evaluation, with its correction.

    Attributes:
        seconds: How long the correction took, including the time that any reused grades first took.
        settled: Whether a cascade's second grader gave grades.
    """

    case: Case
    correction: Correction
    seconds: float
    settled: bool = False

    @property
    def verdict(self) -> Verdict:
        """The verdict on the case's passages."""
        return self.correction.verdict

    @property
    def right(self) -> bool:
        """Whether the verdict is Correct for an answerable case, or not Correct for an unanswerable one."""
        return (self.verdict is Verdict.CORRECT) == self.case.answerable


class KeptGrader(CachedGrader):
    """Keeps what grades cost beside them, so that a resumed evaluation reports the cost of an unbroken one."""

    def cache_key(self, question: str, nodes: Sequence[NodeWithScore]) -> str | None:
        key = super().cache_key(question, nodes)
        return key and f"kept-{key}"

    async def grade_with(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        started = time.perf_counter()
        with counting() as ledger:
            grades = await super().grade_with(calls, question, nodes)
        spent = replace(ledger.total, kept_seconds=time.perf_counter() - started)
        key = self.cache_key(question, nodes) or ""
        with suppress(StoreError, ValueError, TypeError):  # Grades that were not kept have no entry.
            entry = json.loads(self.store.get(key) or "")
            if spent.grade_cache_hits:
                spend(Spending(**entry.get("cost", {})))
            else:
                entry["cost"] = {name: getattr(spent, name) for name in _COSTS}
                self.store.set(key, json.dumps(entry), self.ttl, evictable=True)
        return grades


@contextmanager
def keeping(grader: Grader, keep: Path | None) -> Iterator[Grader]:
    """The grader, with its grades kept in the SQLite file `keep`. A model that will not load raises here."""
    grader.warmup()
    if keep is None:
        yield grader
        return
    with closing(SQLiteStore(keep, _MAX_SETS, timeout=30)) as store:
        try:
            store.set("kept", "1", _TTL)
        except StoreError as error:
            if keep != default_keep(grader):  # That is only a cache, and so is bypassed.
                raise StoreError(f"{error} Name another file for the grades, or keep none with --no-keep.") from None
        if type(grader) is CalibratedGrader:
            # A calibration only rescales grades, so every calibration of a grader shares that grader's.
            calibrated = copy(grader)
            calibrated.base = KeptGrader(grader.base, store, _TTL)
            yield calibrated
        else:
            yield KeptGrader(grader, store, _TTL)


def default_keep(grader: Grader) -> Path | None:
    """A file in the user's cache, unless the grader holds a user's own code, which its version cannot see."""
    return cache_dir() / "grades.sqlite" if _is_stock(grader) else None


def grade_cases(
    grader: Grader, cases: Sequence[Case], *, keep: Path | None = None, show_progress: bool = False
) -> list[list[Grade]]:
    """For each case, one grade for each passage that is not blank, as the loop would give it."""

    async def grade(case: Case) -> list[Grade]:
        run = Run(Parts(kept), BLOCKING)
        run.read_question(case.question)
        graded, _ = await grade_retrieval(run, admit(run, case.nodes()))
        bar.update()
        return [each.grade for each in graded]

    bar = tqdm(total=len(cases), desc="Grading", unit="case", disable=not show_progress)
    with bar, keeping(grader, keep) as kept:
        return run_blocking(BLOCKING.gather([partial(grade, case) for case in cases], AT_ONCE))


class RecordedWeb(Source):
    """A case's recorded results, whatever the query."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def search(self, query: str) -> list[NodeWithScore]:
        return self._case.web_nodes()


def sources_for(parts: Parts, case: Case) -> tuple[Source, ...]:
    return parts.sources if case.web is None else (RecordedWeb(case),)


def try_case(parts: Parts, case: Case) -> Trial:
    run = Run(replace(parts, sources=sources_for(parts, case)), BLOCKING)
    run_blocking(correct(run, case.question, case.nodes()))
    correction = run.record()
    spent = run.ledger.total
    write_record(correction)
    return Trial(case, correction, seconds=run.seconds + spent.kept_seconds, settled=spent.settled > 0)


def progress(items: Sequence[T], label: str, shown: bool) -> Iterable[T]:
    return tqdm(items, desc=label, unit="case", disable=not shown, leave=False)


def _is_stock(part: object) -> bool:
    """Whether all the code in this part of a grader is ours or LlamaIndex's."""
    if isinstance(part, tuple | list):
        return all(map(_is_stock, part))
    if isinstance(part, LLMCaller):
        return _is_stock(part.llm)
    if not isinstance(part, Grader | BaseLLM | BaseNodePostprocessor | FunctionType):
        return True
    module = part.__module__ if isinstance(part, FunctionType) else type(part).__module__
    inside = () if isinstance(part, BaseLLM | FunctionType) else vars(part).values()
    return module.partition(".")[0] in ("llama_index", "llama_index_crag") and all(map(_is_stock, inside))
