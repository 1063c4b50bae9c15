"""The fallback: searching sources, hop by hop, until the evidence suffices."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import MetadataMode, NodeWithScore

from llama_index_crag.correction.grade import admit, grade_results, judge
from llama_index_crag.correction.privacy import without_private_words
from llama_index_crag.correction.record import Hop, Outcome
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
    """Those that the policy allows for a retrieval that is not Correct.

    A message that may seek nothing is answered first. If it did seek something, a gap line leads to the search.
    """
    sources = run.parts.stale_sources if run.judgement.stale else run.parts.sources
    is_allowed = bool(sources) and run.parts.policy.searches(run.judgement)
    return sources if is_allowed and await run.need() == "documents" else ()


def sources_left(run: Run) -> list[Source]:
    """Those that the policy allows once the evidence has turned out to fall short, and that have not been searched."""
    parts = run.parts
    if not parts.policy.may_search_late(run.judgement):
        return []
    if run.judgement.stale:
        return _not_yet_searched(run, parts.stale_sources)
    stale = [graded for graded in run.local if graded.stale and graded.helps]
    searches_for_stale = "search" in parts.policy.stale
    if not searches_for_stale and any(graded.verdict is Verdict.CORRECT for graded in stale):
        return []
    first = parts.stale_sources if stale and searches_for_stale else ()
    return _not_yet_searched(run, list({id(source): source for source in (*first, *parts.sources)}.values()))


def _not_yet_searched(run: Run, sources: Sequence[Source]) -> list[Source]:
    """Two sources may share a name, but a name is all that the hops of a resumed correction have."""
    names = {hop.source for hop in run.resumed.hops} if run.resumed else set()
    return [each for each in sources if each.name not in names and not any(each is other for other in run.searched)]


async def search(run: Run, sources: Sequence[Source], known: Sequence[Graded] | None = None) -> list[Graded]:
    """The results that may help. Each source gets up to `max_hops` searches, and a failed one gets no second.

    A result that repeats a `known` node, by default a retrieved one, is left out.
    """
    known = run.local if known is None else known
    found: list[Graded] = []
    first_queries: dict[str, str] = {}
    for source in sources:
        run.searched.append(source)
        question = _fit_to_leave(run, run.question, public=[]) if source.external else run.question
        if question != run.question and not content_words(question):
            run.searches.append((Hop(source.name, "", Outcome.VETOED), []))
            continue
        tried = [question] if source.retry else []
        for _ in range(run.parts.max_hops):
            if (left := time_left()) is not None and left <= 0:
                run.warnings.append("Searching stopped at the deadline, set by Limits(deadline=...).")
                return found
            with run.stage("rewrite"):
                leads = _find_leads(run, source, found) if tried else []
                if tried:
                    texts = [lead.screened_text for lead in leads]
                    texts = [run.parts.privacy.redacted(text) if source.external else text for text in texts]
                    candidates = await reformulations(run.calls, question, tried, texts, run.parts.llm)
                else:
                    if question not in first_queries:
                        first_queries[question] = await rewrite_query(run.calls, question, run.parts.llm)
                    candidates = [first_queries[question]]
            if (query := _choose_query(run, source, candidates, tried)) is None:
                break
            hop, results = await _search_once(run, source, query, [*known, *found], leads)
            run.searches.append((hop, results))
            found += [result for result in results if may_help(run, result) and not result.stale]
            if judge(found).verdict is Verdict.CORRECT:
                return found
            grader_failed = hop.outcome is Outcome.UNGRADED and any(r.missed and r.gradable for r in results)
            if hop.outcome is Outcome.FAILED or grader_failed:
                break
    return found


def may_help(run: Run, result: Graded) -> bool:
    """One that could not be graded may, where the policy lets such nodes pass."""
    return result.helps or (result.missed and run.parts.policy.ungraded == "pass")


def _fit_to_leave(run: Run, text: str, public: Sequence[str]) -> str:
    """The text, redacted, and without the private words that neither the user typed nor a `public` text holds.

    A question goes through this before it is rewritten as well as after, since a part of a card number matches no
    pattern, and a rewriting LLM could put a private word into other words.
    """
    privacy = run.parts.privacy
    text = privacy.redacted(text)
    if privacy.follow_up:
        return text
    private = [graded.node.node.get_content(MetadataMode.ALL) for graded in run.graded if not graded.external]
    if chat := run.conversation:
        # An LLM wrote the question after reading earlier answers. It may also have parted a secret from its label.
        typed = [privacy.redacted(message) for message in chat.public]
        private += [run.question, *chat.private]
    else:
        typed = [run.question]
    return without_private_words(text, [*public, *typed], private)


def _find_leads(run: Run, source: Source, found: Sequence[Graded]) -> list[Graded]:
    """What the next query may build on. The user's own text reaches a third party only if they opted in."""
    may_share_own = not source.external or run.parts.privacy.follow_up
    for group in (found, run.local):
        if leads := [graded for graded in group if graded.helps and (graded.external or may_share_own)]:
            return leads
    return []


def _choose_query(run: Run, source: Source, candidates: Sequence[str], tried: list[str]) -> str | None:
    """The first candidate that is new as it would be sent. None if there is none, or if it is vetoed.

    Every query that leaves for a third party is made here.
    """
    for candidate in candidates:
        seen = set(map(query_key, tried))
        if query_key(candidate) in seen:
            continue
        query = _outgoing(run, source, candidate) if source.external else candidate
        if query is None:
            run.searches.append((Hop(source.name, "", Outcome.VETOED), []))
            return None
        query = clip(" ".join(query.split()))
        tried += dict.fromkeys([candidate, query])
        if query_key(query) not in seen:
            return query
    return None


def _outgoing(run: Run, source: Source, candidate: str) -> str | None:
    query = _fit_to_leave(run, candidate, public=[graded.text for graded in run.graded if graded.external])
    is_emptied = query != candidate and not content_words(query)
    return None if is_emptied else run.parts.privacy.outgoing(query, source.name)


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
    run: Run, source: Source, query: str, known: Sequence[Graded], leads: Sequence[Graded]
) -> tuple[Hop, list[Graded]]:
    with counting() as ledger, run.stage("search"):
        try:
            admitted, error = admit(run, await _ask(run, source, query), source), ""
        except Exception as failure:
            admitted, error = [], describe_error(failure)
            run.warnings.append(f"The search of {source.name} failed: {error}")
    spent = ledger.total
    guarding = spent.attempts, bool(spent.cached), spent.credits, spent.breaker or "", spent.budget_left
    hop = Hop(source.name, query, Outcome.FAILED, error, (), 0, *guarding, spent.blocked or "")
    if error:
        return hop, []
    if results := without_duplicates(admitted, known):
        results = await grade_results(run, results, leads)
    return replace(hop, outcome=outcome_of(results), duplicates=len(admitted) - len(results)), results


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


def outcome_of(results: Sequence[Graded]) -> Outcome:
    if not results:
        return Outcome.NOTHING
    if helpful := [result for result in results if result.helps]:
        return Outcome.STALE if all(result.stale for result in helpful) else Outcome.FOUND
    return Outcome.UNGRADED if judge(results).ungraded else Outcome.IRRELEVANT
