"""The fallback: searching sources, hop by hop, until the evidence suffices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.codec import from_plain
from llama_index_crag.correction.duplicates import novel
from llama_index_crag.correction.graded import Graded, judge
from llama_index_crag.correction.grading import Examiner
from llama_index_crag.correction.record import Hop, Outcome
from llama_index_crag.correction.trace import Trace
from llama_index_crag.deadline import in_time, time_left
from llama_index_crag.keys import describe
from llama_index_crag.llm import LLMCaller
from llama_index_crag.privacy import Privacy
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.reformulate import reformulations, wording
from llama_index_crag.sources.rewrite import clip, rewrite
from llama_index_crag.verdict import Verdict
from llama_index_crag.words import content_words


@dataclass(frozen=True)
class Searcher:
    examiner: Examiner
    rewriter: LLMCaller | None
    privacy: Privacy
    max_hops: int

    async def search(
        self, calls: Calls, trace: Trace, sources: Sequence[Source], local: Sequence[Graded]
    ) -> list[Graded]:
        """The helpful results. Each source gets up to `max_hops` searches, and a failed one gets no second."""
        found: list[Graded] = []
        rewritten: dict[str, str] = {}
        for source in sources:
            question = self._shareable(source, trace.question)
            if question != trace.question and not content_words(question):
                trace.searches.append((Hop(source.name, "", Outcome.VETOED), []))
                continue
            tried = [question] if source.retry else []
            for _ in range(self.max_hops):
                if (left := time_left()) is not None and left <= 0:
                    trace.warnings.append("Searching stopped at the deadline, set by Limits(deadline=...).")
                    return found
                with trace.stage("rewrite"):
                    leads = self._leads(source, found, local) if tried else []
                    if tried:
                        texts = [self._shareable(source, g.text) for g in leads]
                        candidates = await reformulations(calls, question, tried, texts, self.rewriter)
                    else:
                        rewritten[question] = rewritten.get(question) or await rewrite(calls, question, self.rewriter)
                        candidates = [rewritten[question]]
                query = self._outgoing(trace, source, candidates, tried)
                if query is None:
                    break
                hop, results = await self._hop(calls, trace, source, query, [*local, *found], leads)
                trace.searches.append((hop, results))
                found += [g for g in results if g.helps and not g.stale]
                if judge(found).verdict is Verdict.CORRECT:
                    return found
                grader_failed = hop.outcome is Outcome.UNGRADED and any(g.missed and g.gradable for g in results)
                if hop.outcome is Outcome.FAILED or grader_failed:
                    break
        return found

    def _shareable(self, source: Source, text: str) -> str:
        """Redacted before rewriting as well as after, since a part of a card number or name matches no pattern."""
        return self.privacy.redacted(text) if source.external else text

    def _leads(self, source: Source, found: Sequence[Graded], local: Sequence[Graded]) -> list[Graded]:
        """What the next query may build on. The user's own text reaches a third party only if they opted in."""
        for group in (found, local):
            leads = [g for g in group if g.helps and (g.external or not source.external or self.privacy.follow_up)]
            if leads:
                return leads
        return []

    def _outgoing(self, trace: Trace, source: Source, candidates: Sequence[str], tried: list[str]) -> str | None:
        """The first candidate that is new as it would be sent. None if there is none, or if it is vetoed."""
        for candidate in candidates:
            seen = set(map(wording, tried))
            if wording(candidate) in seen:
                continue
            query = self.privacy.outgoing(candidate, source.name) if source.external else candidate
            if query is None:
                trace.searches.append((Hop(source.name, "", Outcome.VETOED), []))
                return None
            query = clip(" ".join(query.split()))
            tried += dict.fromkeys([candidate, query])
            if wording(query) not in seen:
                return query
        return None

    async def _hop(
        self, calls: Calls, trace: Trace, source: Source, query: str, known: list[Graded], leads: list[Graded]
    ) -> tuple[Hop, list[Graded]]:
        async def ask() -> list[NodeWithScore]:
            return await calls.either(source.search, source.asearch, query) or []

        with ledger.opened() as spent, trace.stage("search"):
            try:
                admitted, error = self.examiner.admit(trace, await in_time(calls, ask), source), ""
            except Exception as failure:
                admitted, error = [], describe(failure)
                trace.warnings.append(f"The search of {source.name} failed: {error}")
        hop = from_plain(Hop, {**spent, "source": source.name, "query": query, "outcome": "failed", "error": error})
        if error:
            return hop, []
        results = novel(admitted, known)
        if results:
            # Against the original question; and beside the first step, without which a second step means nothing.
            results = (await self.examiner.grade(calls, trace, [*results, *leads], "grade results"))[: len(results)]
        return replace(hop, outcome=_outcome(results), duplicates=len(admitted) - len(results)), results


def _outcome(results: Sequence[Graded]) -> Outcome:
    if not results:
        return Outcome.NOTHING
    if helpful := [g for g in results if g.helps]:
        return Outcome.STALE if all(g.stale for g in helpful) else Outcome.FOUND
    return Outcome.UNGRADED if judge(results).ungraded else Outcome.IRRELEVANT
