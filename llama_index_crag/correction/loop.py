"""Corrective RAG (Yan et al. 2024): grade, reach a verdict, search a fallback, refine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from llama_index.core.schema import NodeWithScore

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded, Judgement, judge
from llama_index_crag.correction.grading import Examiner, Given
from llama_index_crag.correction.policy import Policy
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.refining import assemble, choose
from llama_index_crag.correction.searching import Searcher
from llama_index_crag.correction.trace import Trace
from llama_index_crag.deadline import deadline
from llama_index_crag.errors import GradingError
from llama_index_crag.sources.base import Source
from llama_index_crag.strips import Refiner
from llama_index_crag.verdict import Verdict


@dataclass(frozen=True)
class Loop:
    examiner: Examiner
    searcher: Searcher
    sources: tuple[Source, ...]
    checks: tuple[Source, ...]
    """Searched instead of `sources` when the answer is stale."""
    refiner: Refiner
    policy: Policy

    def __post_init__(self) -> None:
        if not self.policy.external:
            for name in ("sources", "checks"):
                object.__setattr__(self, name, tuple(source for source in getattr(self, name) if not source.external))

    async def correct(
        self, calls: Calls, question: str, nodes: Sequence[NodeWithScore], given: Given | None = None
    ) -> Correction:
        with ledger.opened() as spent, deadline(self.examiner.limits.deadline):
            trace = Trace.open(question, self.examiner.limits, spent)
            local = self.examiner.admit(trace, nodes)
            if judgement := self.without_grading(trace, local):
                if trace.passed_through and self.policy.vague != "pass":
                    return trace.close(local, judgement, {}, judgement.verdict)
                return await self._pass_on(calls, trace, local, judgement)

            local = await self.examiner.grade(calls, trace, local, "grade", given)
            judgement = judge(local, self.policy.combine)
            if judgement.ungraded:
                return await self._ungraded(calls, trace, local, judgement)
            return await self._act(calls, trace, local, judgement)

    async def _act(self, calls: Calls, trace: Trace, local: list[Graded], judgement: Judgement) -> Correction:
        strips_of = partial(choose, calls, trace, self.refiner, self.examiner.grader)
        kept = [] if judgement.verdict is Verdict.INCORRECT else [g for g in local if g.usable]
        searches = judgement.verdict is not Verdict.CORRECT and self.policy.searches(judgement)
        sources = () if not searches else self.checks if judgement.stale else self.sources
        search = partial(self.searcher.search, calls, trace, sources, local)
        if kept and sources:
            found, chosen = await calls.alongside(search, partial(strips_of, kept))
        else:
            found, chosen = await search(), await strips_of(kept)

        if judgement.verdict is Verdict.CORRECT or judge(found).verdict is Verdict.CORRECT:
            final = Verdict.CORRECT
        else:
            found += [g for g in local if g.stale and g.helps and self._answers_stale]
            final = Verdict.AMBIGUOUS if found or any(g.helps for g in kept) else Verdict.INCORRECT
            unchecked = judgement.stale and not self._answers_stale
            if final is Verdict.INCORRECT or unchecked or not self.policy.accepts_ambiguous(judgement):
                return trace.close(local, judgement, {}, final)
        evidence = await assemble(calls, trace, self.refiner, {**chosen, **await strips_of(found)})
        return trace.close(local, judgement, evidence, final)

    def without_grading(self, trace: Trace, local: Sequence[Graded]) -> Judgement | None:
        """The judgement of a request that seeks no fact, or of a retrieval that the user trusts."""
        if trace.passed_through:
            return replace(judge(local), ungraded=False)
        if (limit := self.policy.trust_above) is not None and self.policy.trusts(g.node for g in local if g.usable):
            return Judgement(Verdict.CORRECT, 1.0, trusted_above=float(limit))
        return None

    async def _ungraded(self, calls: Calls, trace: Trace, local: list[Graded], judgement: Judgement) -> Correction:
        if self.policy.ungraded == "raise":
            reason = next(g.grade.reason for g in local if g.verdict is None)
            raise GradingError(f"Could not grade: {reason}. Policy(ungraded='pass') would pass the nodes on instead.")
        if self.policy.ungraded != "pass":
            return trace.close(local, judgement, {}, judgement.verdict)
        return await self._pass_on(calls, trace, local, judgement)

    async def _pass_on(self, calls: Calls, trace: Trace, local: list[Graded], judgement: Judgement) -> Correction:
        """Whole nodes, as far as a token budget allows."""
        kept = [g for g in local if g.usable or (self._answers_stale and not g.misnamed) or trace.passed_through]
        chosen = await choose(calls, trace, replace(self.refiner, trim=False), self.examiner.grader, kept)
        return trace.close(local, judgement, await assemble(calls, trace, self.refiner, chosen), judgement.verdict)

    @property
    def _answers_stale(self) -> bool:
        return self.examiner.freshness is not None and self.examiner.freshness.on_failure == "answer"
