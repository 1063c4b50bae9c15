"""Corrective RAG (Yan et al. 2024): grade, reach a verdict, search a fallback, refine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded, Judgement, judge
from llama_index_crag.correction.grading import Given, admit, grade
from llama_index_crag.correction.policy import Policy
from llama_index_crag.correction.record import Correction, Hop, Outcome
from llama_index_crag.correction.refining import refine
from llama_index_crag.correction.trace import Trace
from llama_index_crag.errors import GradingError
from llama_index_crag.graders.base import Grader
from llama_index_crag.keys import describe
from llama_index_crag.llm import LLMCaller
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.rewrite import rewrite
from llama_index_crag.strips import Refiner
from llama_index_crag.verdict import Verdict


@dataclass(frozen=True)
class Loop:
    grader: Grader
    sources: tuple[Source, ...]
    rewriter: LLMCaller | None
    refiner: Refiner
    policy: Policy

    async def correct(
        self, calls: Calls, question: str, nodes: Sequence[NodeWithScore], given: Given | None = None
    ) -> Correction:
        trace = Trace.open(question)
        local = admit(nodes, self.grader)
        if trace.passed_through:
            return await self._pass_on(calls, trace, local, replace(judge(local), ungraded=False))
        if (limit := self.policy.trust_above) is not None and self.policy.trusts(g.node for g in local):
            return await self._pass_on(calls, trace, local, Judgement(Verdict.CORRECT, 1.0, trusted_above=float(limit)))

        local = await grade(calls, trace, self.grader, local, "grade", given)
        judgement = judge(local, self.policy.combine)
        if judgement.ungraded:
            return await self._ungraded(calls, trace, local, judgement)

        kept = [] if judgement.verdict is Verdict.INCORRECT else local
        found = [] if judgement.verdict is Verdict.CORRECT else await self._fall_back(calls, trace)

        final = max(judgement.verdict, judge(found).verdict, key=lambda verdict: verdict.rank)
        if final is Verdict.AMBIGUOUS and self.policy.ambiguous == "refuse":
            return trace.close(local, judgement, {}, final)
        evidence = await refine(calls, trace, self.refiner, self.grader, [kept, found])
        return trace.close(local, judgement, evidence, final if evidence else Verdict.INCORRECT)

    async def _ungraded(self, calls: Calls, trace: Trace, local: list[Graded], judgement: Judgement) -> Correction:
        if self.policy.ungraded == "raise":
            reason = next(g.grade.reason for g in local if g.verdict is None)
            raise GradingError(f"Could not grade: {reason}. Policy(ungraded='pass') would pass the nodes on instead.")
        if self.policy.ungraded == "refuse":
            return trace.close(local, judgement, {}, judgement.verdict)
        return await self._pass_on(calls, trace, local, judgement)

    async def _pass_on(self, calls: Calls, trace: Trace, local: list[Graded], judgement: Judgement) -> Correction:
        """Whole nodes, as far as a token budget allows."""
        evidence = await refine(calls, trace, replace(self.refiner, trim=False), self.grader, [local])
        return trace.close(local, judgement, evidence, judgement.verdict)

    async def _fall_back(self, calls: Calls, trace: Trace) -> list[Graded]:
        """Try the sources in order until one answers. Results are graded against the original question."""
        found: list[Graded] = []
        if not self.sources:
            return found
        with trace.stage("rewrite"):
            query = await rewrite(calls, trace.question, self.rewriter)
        for source in self.sources:
            found += await self._search(calls, trace, source, query)
            if judge(found).verdict is Verdict.CORRECT:
                break
        return found

    async def _search(self, calls: Calls, trace: Trace, source: Source, query: str) -> list[Graded]:
        try:
            with trace.stage("search"):
                results = admit(await calls.either(source.search, source.asearch, query) or [], self.grader)
        except Exception as error:
            trace.warnings.append(f"The search of {source.name} failed: {describe(error)}")
            trace.searches.append((Hop(source.name, query, Outcome.FAILED, describe(error)), []))
            return []
        results = [replace(g, origin=source.name, external=source.external) for g in results]
        results = await grade(calls, trace, self.grader, results, "grade results")
        helpful = [g for g in results if g.helps]
        if helpful or not results:
            outcome = Outcome.FOUND if helpful else Outcome.NOTHING
        else:
            outcome = Outcome.UNGRADED if judge(results).ungraded else Outcome.IRRELEVANT
        trace.searches.append((Hop(source.name, query, outcome), results))
        return helpful
