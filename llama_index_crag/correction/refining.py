"""Refining graded nodes: which of their text reaches the generator."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from llama_index_crag.calls import BLOCKING, Calls
from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.trace import Evidence, Refined, Trace
from llama_index_crag.deadline import in_time
from llama_index_crag.errors import CragError
from llama_index_crag.graders.base import Grader
from llama_index_crag.keys import describe
from llama_index_crag.nodes import is_media
from llama_index_crag.request import RequestKind
from llama_index_crag.sources.condense import condense
from llama_index_crag.strips import Kept, Passage, Refiner, recompose, score_by_overlap
from llama_index_crag.strips.screening import screen

Chosen = Mapping[Graded, Kept]
_IN_PLACE = 10_000


async def choose(calls: Calls, trace: Trace, refiner: Refiner, grader: Grader, group: Sequence[Graded]) -> Chosen:
    """The strips to keep. Local nodes and results are separate groups, so that the web cannot crowd out local text."""

    def score(passages: Sequence[Passage]) -> list[list[float]]:
        return grader.score_strips(trace.question, passages)

    if not group:
        return {}
    lightly, subjects = trace.request.kind is RequestKind.BROAD, trace.request.subjects
    work = partial(refiner.choose, [g.passage for g in group], lightly=lightly, subjects=subjects)
    with trace.stage("refine"):
        try:
            # Only a grader's own scoring can be slow. Ours must still run once the deadline has passed.
            if type(grader).score_strips is Grader.score_strips:
                kept = await _suited(calls, group).compute(work, score)
            else:
                kept = await in_time(calls, partial(calls.compute, work, score))
        except Exception as error:
            trace.warnings.append(f"Word overlap chose the strips, because the grader failed: {describe(error)}")
            kept = await calls.compute(work, partial(score_by_overlap, trace.question))
    return dict(zip(group, kept, strict=True))


async def assemble(calls: Calls, trace: Trace, refiner: Refiner, chosen: Chosen) -> Evidence:
    """Fit the chosen strips into the budget, screen them, and condense those of a source that asks for it."""

    def work() -> Evidence:
        fitted = refiner.fit([g.passage for g in chosen], list(chosen.values()))
        return {g: _screened(g, kept) for g, kept in zip(chosen, fitted, strict=True)}

    if not chosen:
        return {}
    with trace.stage("assemble"):
        evidence = dict(await (calls if refiner.max_tokens else _suited(calls, chosen)).compute(work))
    trace.warnings += [
        f"Dropped text addressed to the model, from {g.origin}." for g, r in evidence.items() if r.dropped
    ]
    wanted = [g for g, refined in evidence.items() if refined.spans and g.source and g.source.condenser]
    for llm, members in groupby(wanted, key=lambda g: g.source and g.source.condenser):
        group = list(members)
        texts = [recompose(g.text, evidence[g].spans) for g in group]
        try:
            with trace.stage("condense"):
                shorter = await in_time(calls, partial(condense, calls, llm, trace.question, texts)) if llm else []
        except CragError as error:
            trace.warnings.append(f"Could not condense, so the strips stay verbatim: {describe(error)}")
            continue
        for g, text in zip(group, shorter, strict=True):
            if text:
                evidence[g] = replace(evidence[g], condensed=recompose(text, screen(text, [(0, len(text))]).spans))
    return evidence


def _suited(calls: Calls, graded: Iterable[Graded]) -> Calls:
    """A millisecond or two of work is done in place: handing it to a thread would take as long."""
    return BLOCKING if sum(len(g.text) for g in graded) <= _IN_PLACE else calls


def _screened(graded: Graded, kept: Kept) -> Refined:
    if is_media(graded.node) and not graded.text.strip():
        return Refined(((0, len(graded.text)),))
    screened = screen(graded.text, [(0, len(graded.text))] if is_media(graded.node) else kept.spans)
    return Refined(tuple(screened.spans), tuple(screened.dropped))
