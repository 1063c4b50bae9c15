"""The late search: looking for more evidence once an answer has shown the first to fall short.

The gap line's query may quote private text, so only the user's own index gets it. Sources get the question.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_index_crag.correction.deeper import has_room, look_deeper_after_gap, may_look_deeper
from llama_index_crag.correction.evidence import passes_token_cap, recompose_evidence
from llama_index_crag.correction.grade import admit, final_verdict, verdict_on
from llama_index_crag.correction.refine import refine
from llama_index_crag.correction.run import Evidence, Run, Strips
from llama_index_crag.correction.search import search
from llama_index_crag.sources.base import Source
from llama_index_crag.text.question import RequestKind
from llama_index_crag.text.words import LETTERS, word_set
from llama_index_crag.verdict import Verdict

_POINTING_BACK = word_set("that this those these it them again more")


@dataclass(frozen=True)
class Gap:
    """What the generator found missing. `query` is empty if it did not say what to search for."""

    is_total: bool
    query: str = ""
    is_garbled: bool = False
    """Whether the line is not as asked for, so that it may hold a part of the answer, as with small models."""
    is_wordless: bool = False
    """Whether the reply has nothing to show."""


def is_worse(gap: Gap | None, *, than: Gap | None) -> bool:
    """Whether an answer with the first gap tells the user less than one with the second."""
    if gap is None or than is None:
        return False
    return (gap.is_total and not than.is_total) or (gap.is_wordless and not than.is_wordless)


async def search_again(
    run: Run, sources: Sequence[Source], gap: Gap | None = None, *, start_afresh: bool = False
) -> Evidence | None:
    """The run's evidence with what a further search adds, or None if it adds nothing. Each step has a new deadline.

    After a gap the user's own index comes before the sources. Without one, as for an answer that failed its check, only
    Correct results count. With `start_afresh`, what is found replaces all the evidence.
    """
    deadline = run.parts.limits.deadline
    is_total = gap is not None and gap.is_total
    staying = {} if start_afresh else _strips_that_stay(run, is_total)

    found = _crowded_out(run) if is_total else {}
    if not found and gap and _may_look_again(run):
        with run.correcting(deadline):
            found = await look_deeper_after_gap(run, gap.query, staying, is_partial=not gap.is_total)
    if not found and sources:
        with run.correcting(deadline):
            found = await _search_sources(run, sources, after_gap=gap is not None)
    if not found:
        return None

    # Refused evidence may still be half of the answer, so it gives way only where it would crowd the new out.
    earlier = run.evidence.given
    if start_afresh or (is_total and passes_token_cap(run, staying | found)):
        staying, earlier = {}, ()
    with run.correcting(deadline):
        evidence = await recompose_evidence(run, staying | found, final_verdict(run, found), given=earlier)
    return evidence if any(evidence.spans_of(graded) for graded in found) else None


def may_fill_gap(run: Run) -> bool:
    """Whether a search after a gap could find anything. The index and the sources are each asked once."""
    return _may_look_again(run) or bool(sources_for_gap(run) or _crowded_out(run))


def sources_for_gap(run: Run) -> list[Source]:
    return sources_left(run) if run.parts.policy.search_on_refusal and not run.searched_after_gap else []


def sources_left(run: Run) -> list[Source]:
    """Those that the policy allows once the evidence has turned out to fall short, and that have not been searched."""
    parts = run.parts
    if not parts.policy.may_search_late(run.ruling) or not _has_a_subject(run):
        return []
    stale = [graded for graded in run.local if graded.stale and graded.helps]
    if run.ruling.stale:
        allowed = parts.stale_sources
    elif stale and parts.policy.searches_for_stale:
        allowed = (*parts.stale_sources, *parts.sources)
    elif any(graded.verdict is Verdict.CORRECT for graded in stale):
        allowed = ()
    else:
        allowed = parts.sources

    # Two sources may share a name, but a name is all that the hops of a resumed correction have.
    searched_names = {hop.source for hop in run.resumed.hops} if run.resumed else set()
    searched = {id(source) for source in run.searched}
    left = {id(source): source for source in allowed if id(source) not in searched}
    return [source for source in left.values() if source.name not in searched_names]


def _has_a_subject(run: Run) -> bool:
    """A chat's rewording has one if it does more than point at the last answer."""
    if run.request.kind is RequestKind.FOLLOW_UP and run.conversation and run.resumed:
        return _POINTING_BACK.isdisjoint(LETTERS.findall(run.question.casefold()))
    return not run.passed_through


def _may_look_again(run: Run) -> bool:
    has_looked = any(hop.after_refusal for hop, _ in run.looks)
    return run.parts.policy.search_on_refusal and may_look_deeper(run) and not has_looked and not run.is_small_talk


async def _search_sources(run: Run, sources: Sequence[Source], *, after_gap: bool) -> Strips:
    known = [*run.known, *admit(run, run.evidence.given)]
    results = await search(run, sources, known=known, after_gap=after_gap)
    accepts_ambiguous = run.parts.policy.accepts_ambiguous(run.ruling) and not run.passed_through
    if not after_gap:
        results = [result for result in results if result.verdict is Verdict.CORRECT]
    elif verdict_on(results) is not Verdict.CORRECT and not accepts_ambiguous:
        return {}
    strips = await refine(run, results)
    return {graded: kept for graded, kept in strips.items() if kept.spans}


def _strips_that_stay(run: Run, is_total: bool) -> Strips:
    """An Incorrect retrieval goes, once an LLM has agreed. What a look added in vain goes if its room is needed."""
    chosen = run.evidence.chosen
    if not is_total:
        return chosen
    discarded = run.local if run.ruling.verdict is Verdict.INCORRECT else []
    staying = {graded: kept for graded, kept in chosen.items() if graded not in discarded}
    if has_room(run, staying):
        return staying
    added = {graded for _, candidates in run.looks for graded in candidates}
    return {graded: kept for graded, kept in staying.items() if graded not in added}


def _crowded_out(run: Run) -> Strips:
    """A third party's results, if the user's own text left too little of the token cap for them."""
    if not (run.parts.refiner.max_tokens and run.parts.policy.search_on_refusal):
        return {}
    evidence = run.evidence
    results = {graded: kept for graded, kept in evidence.chosen.items() if graded.external}
    has_own = any(evidence.spans_of(graded) for graded in evidence.chosen if not graded.external)
    is_cut = any(evidence.spans_of(graded) != kept.spans for graded, kept in results.items())
    return results if has_own and is_cut and passes_token_cap(run, evidence.chosen) else {}
