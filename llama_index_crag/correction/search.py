"""The fallback: searching sources, hop by hop, until the evidence suffices."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import MetadataMode, NodeWithScore

from llama_index_crag.correction.grade import admit, grade_results, reach_verdict, verdict_on
from llama_index_crag.correction.privacy import without_private_words
from llama_index_crag.correction.record import Hop, SearchOutcome
from llama_index_crag.correction.run import Graded, Run, traced
from llama_index_crag.correction.spans import describe_search
from llama_index_crag.errors import DeadlineError, SearchError
from llama_index_crag.runtime.scope import counting, deadline, time_left, within_deadline
from llama_index_crag.runtime.secrets import describe_error
from llama_index_crag.sources.attempts import counting_hung_threads, refuse_if_hung
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.guard import Guarded
from llama_index_crag.sources.query import clip, query_key, reformulations, rewrite_query
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Verdict

THIRD_PARTY_SECONDS = 30.0
"""How long a third party's source is waited for, if it has no guard and the correction has no deadline."""


async def sources_to_search(run: Run) -> tuple[Source, ...]:
    """Those that the policy allows before any answer.

    A chat's message that may seek nothing is answered first. If it did seek something, a gap line leads to the search.
    """
    sources = run.parts.stale_sources if run.ruling.stale else run.parts.sources
    is_allowed = bool(sources) and run.parts.policy.searches(run.ruling)
    return sources if is_allowed and await run.need() == "documents" else ()


async def search(
    run: Run, sources: Sequence[Source], *, known: Sequence[Graded], after_gap: bool = False
) -> list[Graded]:
    """The results that may help, and that repeat no `known` node. It stops as soon as one is Correct.

    Each source gets up to `max_hops` searches, and a failed one gets no second.
    """
    found: list[Graded] = []
    first_queries: dict[str, str] = {}

    def log(hop: Hop, results: list[Graded]) -> None:
        run.searches.append((replace(hop, after_refusal=after_gap), results))

    for source in sources:
        run.searched.append(source)
        vetoed = Hop(source=source.name, query="", outcome=SearchOutcome.VETOED)
        question = _fit_to_leave(run, run.question, public=[]) if source.external else run.question
        if question is None:
            log(vetoed, [])
            continue
        tried = [question] if source.retry else []
        for _ in range(run.parts.max_hops):
            if is_past_deadline():
                run.warnings.append("Searching stopped at the deadline, set by Limits(deadline=...).")
                return found
            leads = _find_leads(run, source, found) if tried else []
            with run.stage("rewrite"):
                if tried:
                    candidates = await _reword(run, source, question, tried, leads)
                else:
                    if question not in first_queries:
                        first_queries[question] = await rewrite_query(run.calls, question, run.parts.llm)
                    candidates = [first_queries[question]]
            query = _choose_query(run, source, candidates, tried)
            if query is None:
                log(vetoed, [])
            if not query:
                break
            hop, results = await _search_once(run, source, query, known=[*known, *found], leads=leads)
            log(hop, results)
            found += [result for result in results if may_help(run, result) and not result.stale]
            if verdict_on(found) is Verdict.CORRECT:
                return found
            grader_failed = hop.outcome is SearchOutcome.UNGRADED and any(r.missed and r.gradable for r in results)
            if hop.outcome is SearchOutcome.FAILED or grader_failed:
                break
    return found


def is_past_deadline() -> bool:
    seconds = time_left()
    return seconds is not None and seconds <= 0


def may_help(run: Run, result: Graded) -> bool:
    """One that could not be graded may, where the policy lets such nodes pass."""
    return result.helps or (result.missed and run.parts.policy.ungraded == "pass")


def _fit_to_leave(run: Run, text: str, public: Sequence[str]) -> str | None:
    """The text, redacted, and without the private words that neither the user typed nor a `public` text holds.

    None if nothing to search for is left. A question goes through this before it is rewritten as well as after, since a
    part of a card number matches no pattern, and a rewriting LLM could put a private word into other words.
    """
    privacy = run.parts.privacy
    safe = privacy.redacted(text)
    if not privacy.follow_up:
        private = [graded.node.node.get_content(MetadataMode.ALL) for graded in run.graded if not graded.external]
        if chat := run.conversation:
            # An LLM wrote the question after reading earlier answers. It may also have parted a secret from its label.
            typed = [privacy.redacted(message) for message in chat.public]
            private += [run.question, *chat.private]
        else:
            typed = [run.question]
        safe = without_private_words(safe, [*public, *typed], private)
    return safe if safe == text or content_words(safe) else None


async def _reword(run: Run, source: Source, question: str, tried: list[str], leads: Sequence[Graded]) -> Sequence[str]:
    texts = [lead.screened_text for lead in leads]
    if source.external:
        texts = [run.parts.privacy.redacted(text) for text in texts]
    return await reformulations(run.calls, question, tried, texts, run.parts.llm)


def _find_leads(run: Run, source: Source, found: Sequence[Graded]) -> list[Graded]:
    """What the next query may build on. The user's own text reaches a third party only if they opted in."""
    may_share_own = not source.external or run.parts.privacy.follow_up
    for group in (found, run.local):
        if leads := [graded for graded in group if graded.helps and (graded.external or may_share_own)]:
            return leads
    return []


def _choose_query(run: Run, source: Source, candidates: Sequence[str], tried: list[str]) -> str | None:
    """The first candidate that is new as it would be sent, which joins `tried`. It is "" without one, None if vetoed.

    Every query that leaves for a third party is made here.
    """
    for candidate in candidates:
        seen = set(map(query_key, tried))
        if query_key(candidate) in seen:
            continue
        query = _outgoing(run, source, candidate) if source.external else candidate
        if query is None:
            return None
        query = clip(" ".join(query.split()))
        tried += dict.fromkeys([candidate, query])
        if query_key(query) not in seen:
            return query
    return ""


def _outgoing(run: Run, source: Source, candidate: str) -> str | None:
    query = _fit_to_leave(run, candidate, public=[graded.text for graded in run.graded if graded.external])
    return None if query is None else run.parts.privacy.outgoing(query, source.name)


async def _ask(run: Run, source: Source, query: str) -> list[NodeWithScore]:
    async def ask_source() -> list[NodeWithScore]:
        return await run.calls.either(source.search, source.asearch, query) or []

    if isinstance(source, Guarded):  # It has a timeout, and bounds its hung threads behind its cache.
        return await within_deadline(run.calls, ask_source)
    refuse_if_hung(source)
    with counting_hung_threads(source):
        if time_left() is not None or not source.external:
            return await within_deadline(run.calls, ask_source)
        try:
            with deadline(THIRD_PARTY_SECONDS):
                return await within_deadline(run.calls, ask_source)
        except DeadlineError:
            raise SearchError(
                f"{source.name} did not answer within {THIRD_PARTY_SECONDS:g} seconds. "
                "For another limit, wrap it in GuardedSource(source, timeout=...)."
            ) from None


@traced("search", describe_search)
async def _search_once(
    run: Run, source: Source, query: str, *, known: Sequence[Graded], leads: Sequence[Graded]
) -> tuple[Hop, list[Graded]]:
    admitted: list[Graded] = []
    error = ""
    with counting() as ledger, run.stage("search"):
        try:
            admitted = admit(run, await _ask(run, source, query), source)
        except Exception as failure:
            error = describe_error(failure)
            run.warnings.append(f"The search of {source.name} failed: {error}")
    results = without_duplicates(admitted, known)
    if results:
        results = await grade_results(run, results, leads)
    spent = ledger.total
    hop = Hop(
        source=source.name,
        query=query,
        outcome=SearchOutcome.FAILED if error else outcome_of(results),
        error=error,
        duplicates=len(admitted) - len(results),
        attempts=spent.attempts,
        cached=bool(spent.cached),
        credits=spent.credits,
        breaker=spent.breaker or "",
        budget_left=spent.budget_left,
        blocked=spent.blocked or "",
    )
    return hop, results


def without_duplicates(results: Sequence[Graded], known: Sequence[Graded]) -> list[Graded]:
    """The results whose words are not those of a known node or an earlier result, whatever the case and spacing.

    A fresh copy of a stale node confirms it, so it is new.
    """
    seen = {query_key(graded.text) for graded in known if not graded.stale}
    kept = []
    for result in results:
        words = query_key(result.text)
        if not words or words not in seen:
            kept.append(result)
        if not result.stale:
            seen.add(words)
    return kept


def outcome_of(results: Sequence[Graded]) -> SearchOutcome:
    if not results:
        return SearchOutcome.NOTHING
    if helpful := [result for result in results if result.helps]:
        return SearchOutcome.STALE if all(result.stale for result in helpful) else SearchOutcome.FOUND
    return SearchOutcome.UNGRADED if reach_verdict(results).ungraded else SearchOutcome.IRRELEVANT
