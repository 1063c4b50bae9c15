"""Searching again because of what the generator wrote: a gap, or an answer that its evidence does not support.

The gap line's query may quote private text, so only the user's own index gets it. No other query is made from the
answer. Each such search has a deadline of its own.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from llama_index_crag.answer.gap import Gap
from llama_index_crag.correction.deeper import has_room, look_deeper_after_gap, may_look_deeper
from llama_index_crag.correction.grade import admit, judge
from llama_index_crag.correction.notes import tell_generator
from llama_index_crag.correction.refine import Strips, recompose_evidence, refine
from llama_index_crag.correction.run import Graded, Run
from llama_index_crag.correction.search import search, sources_left
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.sources.base import Source
from llama_index_crag.strips import Kept, recompose
from llama_index_crag.strips.refiner import count_tokens
from llama_index_crag.text.question import RequestKind
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Verdict

RETRIED = "The first answer was not supported by its evidence, so it was written again after another search."
CAUTION = "an earlier answer went beyond the context; give only numbers, dates and names that it states"
_POINTS_BACK = re.compile(r"\b(?:that|this|those|these|it|them|again|more)\b", re.IGNORECASE)


def may_search_after_gap(run: Run) -> bool:
    return _may_look_deeper(run) or bool(_sources_after_gap(run) or _crowded_out(run))


async def search_after_gap(run: Run, gap: Gap, *, start_afresh: bool) -> bool:
    """Add what the user's index has to the evidence, or else what the sources have. Returns whether there was any.

    Each of the two is asked once for a question. With `start_afresh`, what is found replaces all the evidence.
    """
    staying = {} if start_afresh else _evidence_that_stays(run, gap)
    found: Strips = _crowded_out(run) if gap.is_total else {}
    if not found and _may_look_deeper(run):
        with run.correcting(run.parts.limits.deadline):
            found = await look_deeper_after_gap(run, gap.query, staying, is_partial=not gap.is_total)
    if not found and (sources := _sources_after_gap(run)):
        with run.correcting(run.parts.limits.deadline):
            found = await _search_sources(run, sources)
    if not found:
        return False
    run.final_verdict = max(run.final_verdict, judge(list(found)).verdict, key=lambda each: each.rank)
    # Refused evidence may still be half of the answer, so it gives way only where it would crowd the new out.
    start_afresh = start_afresh or (gap.is_total and _passes_token_cap(run, {**staying, **found}))
    run.chosen = {} if start_afresh else staying
    if start_afresh:
        run.resumed = run.resumed and replace(run.resumed, nodes=())
    with run.correcting(run.parts.limits.deadline):
        await recompose_evidence(run, found)
    return any(run.evidence[graded].spans for graded in found)


def _evidence_that_stays(run: Run, gap: Gap) -> dict[Graded, Kept]:
    """An Incorrect retrieval goes, now that an LLM has agreed. What a look added in vain goes if its room is needed."""
    if not gap.is_total:
        return dict(run.chosen)
    discarded = run.local if run.judgement.verdict is Verdict.INCORRECT else []
    staying = {graded: kept for graded, kept in run.chosen.items() if graded not in discarded}
    if has_room(run, staying):
        return staying
    added = {graded for _, candidates in run.looks for graded in candidates}
    return {graded: kept for graded, kept in staying.items() if graded not in added}


def _passes_token_cap(run: Run, strips: Strips) -> bool:
    cap = run.parts.refiner.max_tokens
    texts = [recompose(graded.text, kept.spans) for graded, kept in strips.items()]
    texts += [text_of(node) for node in run.resumed.nodes] if run.resumed else []
    return cap is not None and sum(map(count_tokens, texts)) > cap


def _crowded_out(run: Run) -> Strips:
    """A third party's results, if the user's own text left too little of the token cap for them."""
    results = {graded: kept for graded, kept in run.chosen.items() if graded.external}
    has_own = any(kept.spans for graded, kept in run.evidence.items() if not graded.external)
    is_cut = any(run.evidence[graded].spans != kept.spans for graded, kept in results.items())
    return results if run.parts.refiner.max_tokens and run.parts.policy.search_on_refusal and has_own and is_cut else {}


def _may_look_deeper(run: Run) -> bool:
    has_looked = any(hop.after_refusal for hop, _ in run.looks)
    return run.parts.policy.search_on_refusal and may_look_deeper(run) and not has_looked and not run.is_small_talk


def _sources_after_gap(run: Run) -> list[Source]:
    """Those that the policy allows, and that have not been searched."""
    is_allowed = run.parts.policy.search_on_refusal and not run.shadow and not run.searched_after_gap
    return sources_left(run) if is_allowed and _has_a_subject(run) else []


async def _search_sources(run: Run, sources: Sequence[Source]) -> Strips:
    earlier = len(run.searches)
    results = await search(run, sources, [*run.known, *admit(run, run.resumed.nodes if run.resumed else ())])
    run.searches[earlier:] = [(replace(hop, after_refusal=True), found) for hop, found in run.searches[earlier:]]
    accepts_ambiguous = run.parts.policy.accepts_ambiguous(run.judgement) and not run.passed_through
    if judge(results).verdict is not Verdict.CORRECT and not accepts_ambiguous:
        return {}
    return {graded: kept for graded, kept in (await refine(run, results)).items() if kept.spans}


async def search_for_support(run: Run, retriever: Source) -> None:
    """Add any new evidence that is graded Correct, and a caution for the generator.

    The sources that have not been searched are tried, and then the engine's retriever.
    """
    run.warnings.append(RETRIED)
    sources = sources_left(run) if _has_a_subject(run) else []
    if not any(source.name == retriever.name for source in run.parts.sources):
        sources.append(retriever)
    with run.correcting(run.parts.limits.deadline):
        results = await search(run, sources, run.known)
        if correct := [result for result in results if result.verdict is Verdict.CORRECT]:
            run.final_verdict = Verdict.CORRECT
            await recompose_evidence(run, await refine(run, correct))
    run.unsupported = ()
    if run.nodes:
        tell_generator(run.nodes[0], "answer_caution", CAUTION)


def _has_a_subject(run: Run) -> bool:
    """A follow-up has one if it has words of its own, and points at nothing that was said before."""
    if run.request.kind is RequestKind.FOLLOW_UP:
        return len(content_words(run.question)) > 1 and not _POINTS_BACK.search(run.question)
    return not run.passed_through
