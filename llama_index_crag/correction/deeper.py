"""Looking deeper in the user's own index: grading further candidates, and adding their best parts within a budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from llama_index.core.schema import MetadataMode, NodeWithScore

from llama_index_crag.correction.grade import admit, grade, has_grader_failed
from llama_index_crag.correction.notes import tell_generator
from llama_index_crag.correction.record import Hop, SearchOutcome
from llama_index_crag.correction.run import Graded, Run, Strips, traced
from llama_index_crag.correction.search import is_past_deadline, may_help, outcome_of, without_duplicates
from llama_index_crag.correction.spans import describe_look
from llama_index_crag.runtime.nodes import is_media, text_of
from llama_index_crag.runtime.scope import within_deadline
from llama_index_crag.runtime.secrets import describe_error
from llama_index_crag.sources.keywords import Keywords
from llama_index_crag.sources.own_index import Candidate, OwnIndex, fuse
from llama_index_crag.strips import Kept, Refiner, recompose, score_by_overlap
from llama_index_crag.strips.context import Piece, pieces_of
from llama_index_crag.strips.passage import merge_spans, spans_of
from llama_index_crag.strips.refiner import count_tokens
from llama_index_crag.verdict import Verdict

INDEX = "index"
"""The `source` of a deeper look's record."""
_GRADED = 6
"""Candidates that are graded, apart from neighbours. Ten find no more, and take longer."""
_NEIGHBOURLY = 2
"""How many of the best nodes of the evidence have their neighbours fetched."""
_LEAST_TOKENS, _MOST_TOKENS = 400, 2000
"""A look may add as many tokens as the retrieval has, within these bounds. After a gap line it may add twice that."""
_LEAST_ROOM = 50


def may_look_deeper(run: Run) -> bool:
    return run.index is not None and run.parts.policy.may_search_late(run.ruling)


async def look_deeper(run: Run) -> Strips:
    """What to add to a retrieval that is not Correct. Models that had no time for that get no further work."""
    is_hurried = run.ledger.total.out_of_time or run.ledger.total.timeouts
    if run.index is None or run.index.needs_other_words or is_hurried or not may_look_deeper(run):
        return {}
    retrieved = {graded: Kept(((0, len(graded.text)),)) for graded in run.local if graded.usable}
    _, found = await _look(run, run.index, "", retrieved, after_gap=False)
    return found


async def look_deeper_after_gap(run: Run, query: str, staying: Strips, *, is_partial: bool) -> Strips:
    """What to add to the `staying` evidence. It is nothing, unless it is worth another call of the generator."""
    if run.index is None or (not query and (run.index.needs_other_words or run.passed_through)):
        return {}
    candidates, found = await _look(run, run.index, query, staying, after_gap=True)
    added = {graded.node.node_id for graded in found}
    is_promising = any(
        _is_promising(graded) or (is_partial and candidate.side)
        for graded, candidate in candidates.items()
        if graded.node.node_id in added
    )
    return found if is_promising else {}


def _is_promising(graded: Graded) -> bool:
    """Most text on the question's topic is Ambiguous, so only the upper half of that band is worth a call."""
    middle = (graded.thresholds.incorrect + graded.thresholds.correct) / 2
    return graded.grade.score is None or graded.grade.score >= middle


@traced("look_deeper", describe_look)
async def _look(
    run: Run, index: OwnIndex, query: str, staying: Strips, *, after_gap: bool
) -> tuple[dict[Graded, Candidate], Strips]:
    allowance = 2 * _allowance(run) if after_gap else _allowance(run)
    budget = min(allowance, _room(run, index, staying))
    if budget < _LEAST_ROOM or is_past_deadline():
        return {}, {}
    hop = Hop(INDEX, query, SearchOutcome.NOTHING, after_refusal=after_gap)
    try:
        with run.stage("look deeper"):
            beside = _nodes_to_look_beside(run, staying)
            found = await within_deadline(run.calls, partial(index.candidates, run.calls, query, beside))
    except Exception as failure:
        error = describe_error(failure)
        run.warnings.append(f"Could not look deeper: {error}")
        run.looks.append((replace(hop, outcome=SearchOutcome.FAILED, error=error), []))
        return {}, {}
    shortlist = _shortlist(run, found)
    graded = list(shortlist)
    # A grader that could not read the question may still read the generator's query.
    if graded and (query or not has_grader_failed(run.local)):
        graded = await grade(run, graded, stage="grade candidates", question=query)
    if index.needs_other_words:  # Its results may be computed, as a bare sum is, and mean nothing without their query.
        for each in graded:
            tell_generator(each.node, "found_for", query)
    run.looks.append((replace(hop, outcome=outcome_of(graded)), graded))
    candidates = {g: c for g, c in zip(graded, shortlist.values(), strict=True) if _may_be_added(run, g, c)}
    best = await run.calls.compute(_best_pieces, run, query or run.question, candidates, staying, budget)
    return candidates, dict(islice(best.items(), index.room.nodes))


def has_room(run: Run, staying: Strips) -> bool:
    """Whether the generator's window has room for as much again as a first look may add."""
    return run.index is None or _room(run, run.index, staying) >= _allowance(run)


def _allowance(run: Run) -> int:
    retrieved = sum(count_tokens(graded.text[: 10 * _MOST_TOKENS]) for graded in run.local)
    return min(max(retrieved, _LEAST_TOKENS), _MOST_TOKENS)


def _room(run: Run, index: OwnIndex, staying: Strips) -> int:
    """The tokens that can be added before the generator needs a further call for the same answer."""
    return (
        index.room.tokens - count_tokens(run.asked) - sum(_tokens_of(graded, kept) for graded, kept in staying.items())
    )


def _tokens_of(graded: Graded, kept: Kept) -> int:
    metadata = graded.node.node.get_metadata_str(MetadataMode.LLM)
    return count_tokens(f"{metadata}\n\n{recompose(graded.text, kept.spans)}") if kept.spans else 0


def _nodes_to_look_beside(run: Run, evidence: Strips) -> list[NodeWithScore]:
    own = [graded for graded in evidence if graded.source is None and may_help(run, graded)]
    return [graded.node for graded in sorted(own, key=lambda graded: -(graded.grade.score or 0))[:_NEIGHBOURLY]]


def _shortlist(run: Run, found: Sequence[Candidate]) -> dict[Graded, Candidate]:
    """The candidates to grade: the best, and the neighbours, of those with text that the generator has not had."""
    found = [each for each in found if text_of(each.node).strip() and not is_media(each.node)]
    # Together with the retrieved nodes, since one node may make another stale or misnamed.
    admitted = admit(run, [*(each.node for each in found), *(graded.node for graded in run.local)])
    candidates = dict(zip(admitted, found, strict=False))
    in_part = [g for g, kept in run.evidence.chosen.items() if kept.spans != ((0, len(g.text)),) and g.source is None]
    done = [graded for graded in run.known if graded not in in_part]
    done_ids = {graded.node.node_id for graded in done}
    new = [g for g in without_duplicates(list(candidates), done) if g.usable and g.gradable]
    new = [graded for graded in new if graded.node.node_id not in done_ids]
    return {graded: candidates[graded] for rank, graded in enumerate(new) if rank < _GRADED or candidates[graded].side}


def _may_be_added(run: Run, graded: Graded, candidate: Candidate) -> bool:
    if not run.parts.policy.accepts_ambiguous(run.ruling):
        return graded.verdict is Verdict.CORRECT
    # The chunk that goes on from a helpful one need not look related to the question.
    return may_help(run, graded) or (run.only_suspects(graded) and (bool(candidate.side) or not graded.is_off_topic))


def _best_pieces(run: Run, query: str, candidates: dict[Graded, Candidate], staying: Strips, budget: int) -> Strips:
    """The best pieces that fit. Those of a node that is in the evidence already are joined to what it has there."""
    in_evidence = {(graded.node.node_id, graded.text): graded for graded in run.evidence.chosen}
    chosen: dict[Graded, Kept] = {}
    for graded, piece in _rank_pieces(query, candidates):
        twin = in_evidence.get((graded.node.node_id, graded.text), graded)
        start, end = graded.passage.extent(piece.strips)
        if any(a <= start and end <= b for a, b in run.evidence.chosen.get(twin, Kept()).spans):
            continue
        holder = twin if twin in staying else graded
        before = chosen.get(holder) or staying.get(holder, Kept())
        spans = spans_of(graded.passage, piece.with_context) if run.parts.refiner.trim else ((0, len(graded.text)),)
        after = Kept(merge_spans(graded.text, (*before.spans, *spans)))
        cost = _tokens_of(graded, after) - _tokens_of(graded, before)
        if cost > budget and not chosen and not before.spans and run.parts.refiner.trim:
            after = _cut_to(budget, query, graded, after)
            cost = budget
        if 0 < cost <= budget and after.spans:
            chosen[holder] = after
            budget -= cost
    return chosen


def _cut_to(budget: int, query: str, graded: Graded, kept: Kept) -> Kept:
    """The best piece of all may be too large, as a long table is."""
    budget -= count_tokens(graded.node.node.get_metadata_str(MetadataMode.LLM)) + 1
    if budget < 1:
        return Kept()
    [scores] = score_by_overlap(query, [graded.passage])
    return Refiner(max_tokens=budget).fit([graded.passage], [replace(kept, scores=tuple(scores))])[0]


def _rank_pieces(query: str, candidates: dict[Graded, Candidate]) -> list[tuple[Graded, Piece]]:
    """By their node's rank, their keywords, their grades, and whether they go on from the evidence.

    The best piece that is graded Correct comes first, whatever the other rankings say.
    """
    pieces = [(graded, piece) for graded in candidates for piece in pieces_of(graded.passage)]
    places = range(len(pieces))
    texts = (f"{g.passage.title}\n{g.text[slice(*g.passage.extent(piece.strips))]}" for g, piece in pieces)
    by_keywords = Keywords(texts).best(query, len(pieces))
    by_grade = sorted((at for at in places if pieces[at][0].verdict), key=lambda at: _worth(*pieces[at]), reverse=True)
    by_side = [at for side in (1, -1) for at in places if _is_at_seam(*pieces[at], side, candidates[pieces[at][0]])]
    scores = fuse(by_keywords, by_grade, by_side, by_side)  # Going on from the evidence counts double.
    order = sorted(places, key=lambda at: -scores.get(at, 0) - candidates[pieces[at][0]].score)
    answer = [at for at in by_grade if pieces[at][0].verdict is Verdict.CORRECT][:1]
    return [pieces[at] for at in dict.fromkeys([*answer, *order])]


def _worth(graded: Graded, piece: Piece) -> tuple[bool, float, float]:
    passage = graded.passage
    start, end = passage.extent(piece.strips)
    is_picked = any(a < end and start < b for a, b in passage.picks or ())
    scores = passage.strip_scores if len(passage.strip_scores or ()) == len(passage.strips) else None
    return is_picked, max(scores[i] for i in piece.strips) if scores else 0.0, passage.score or 0.0


def _is_at_seam(graded: Graded, piece: Piece, side: int, candidate: Candidate) -> bool:
    return candidate.side == side and (0 if side == 1 else len(graded.passage.strips) - 1) in piece.strips
