"""Asking the fallback which side of a contradiction is right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index_crag.calls import Calls
from llama_index_crag.chat.claims import claim_of
from llama_index_crag.chat.contradictions import Clash
from llama_index_crag.chat.facts import LONGEST, Fact
from llama_index_crag.correction.graded import Graded, judge
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.trace import Refined, Trace
from llama_index_crag.deadline import deadline
from llama_index_crag.graders import LexicalGrader
from llama_index_crag.nodes import Span, title_of
from llama_index_crag.strips.recomposing import merged
from llama_index_crag.strips.screening import screen
from llama_index_crag.strips.splitting import split


@dataclass(frozen=True)
class Witness:
    """A strip of a search result that says what `winner` says."""

    winner: Fact
    source: str
    result: Graded
    span: Span


async def break_ties(
    calls: Calls, loop: Loop, correction: Correction, clashes: Sequence[Clash]
) -> tuple[dict[Clash, Witness], Correction]:
    """The witness of each clash that has one, and the correction with these searches and the witnesses' strips.

    Each source is searched at most once. No LLM is called: the rule words the query, and the local test reads results.
    """
    examiner = replace(loop.examiner, grader=LexicalGrader())
    searcher = replace(loop.searcher, examiner=examiner, rewriter=None, max_hops=1)
    trace = Trace.open(correction.question, examiner.limits, {})
    witnesses: dict[Clash, Witness] = {}
    with deadline(examiner.limits.deadline):
        for source in loop.sources:
            if len(witnesses) < len(clashes) and not source.retry:
                await searcher.search(calls, trace, [source], [])
                results = [g for _, found in trace.searches for g in found if g.gradable and g.usable]
                witnesses = await calls.compute(_heard, clashes, results) | witnesses
    spans: dict[Graded, list[Span]] = {}
    for witness in witnesses.values():
        spans.setdefault(witness.result, []).append(witness.span)
    evidence = {result: Refined(merged(result.text, found)) for result, found in spans.items()}
    searched = trace.close([], judge([]), evidence, correction.final_verdict)
    return witnesses, replace(
        correction,
        nodes=correction.nodes + searched.nodes,
        hops=correction.hops + searched.hops,
        originals=correction.originals + searched.originals,
        warnings=correction.warnings + searched.warnings,
        stages=correction.stages + searched.stages,
    )


def _heard(clashes: Sequence[Clash], results: Sequence[Graded]) -> dict[Clash, Witness]:
    """A tie is broken if results back one side only. A side's own source is no witness."""
    strips = [
        (result, _source(result), span)
        for result in results
        for span in split(result.text)
        if span[1] - span[0] <= LONGEST and not screen(result.text[slice(*span)], [(0, span[1] - span[0])]).dropped
    ]
    witnesses = {}
    for clash in clashes:
        backed = {
            side: Witness(side, source, result, span)
            for result, source, span in reversed(strips)
            for side in (clash.old, clash.new)
            if source not in (clash.old.source, clash.new.source)
            and claim_of(side.text).agrees(claim_of(result.text[slice(*span)]))
        }
        if len(backed) == 1:
            (witnesses[clash],) = backed.values()
    return witnesses


def _source(result: Graded) -> str:
    node = result.node.node
    return str(node.metadata.get("url") or node.metadata.get("file_name") or title_of(result.node) or node.node_id)
