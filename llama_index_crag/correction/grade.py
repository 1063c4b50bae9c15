"""Grading private copies of nodes, and the rules that turn their grades into a verdict."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.naming import misnamed
from llama_index_crag.correction.notes import guard_metadata
from llama_index_crag.correction.record import Judgement
from llama_index_crag.correction.run import NOTHING_RETRIEVED, UNGRADED, UNKNOWN_CONFIDENCE, Graded, Run, traced
from llama_index_crag.correction.spans import describe_grading, describe_retrieval
from llama_index_crag.graders.base import NODE_UNREADABLE, STEPPED_DOWN, Grade, ask_grader
from llama_index_crag.runtime.nodes import copy_of, has_image, is_blank, text_of
from llama_index_crag.sources.base import Source
from llama_index_crag.strips.screen import screen_strips, screen_text
from llama_index_crag.verdict import Verdict, rescale

_NO_TIME = Grade(None, "the local models could not meet Limits(deadline=...)")


def admit_retrieval(run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
    run.read_question(question)
    run.local = admit(run, nodes)


@traced("grade", describe_retrieval)
async def grade_retrieval(run: Run) -> None:
    """Grade the retrieved nodes, where that is needed, and reach the verdict on them."""
    judgement = judge_without_grading(run)
    if judgement is None:
        run.local = await grade(run, run.local, "grade", run.batch_grades)
    run.judgement = judgement or judge(run.local, run.parts.policy.combine)
    if run.judgement.verdict is Verdict.AMBIGUOUS and (
        run.judgement.stale or not run.parts.policy.accepts_ambiguous(run.judgement)
    ):
        _withdraw_guesses(run)


@traced("grade", lambda graded, run, *given: describe_grading(run, graded, judge(graded)))
async def grade_results(run: Run, results: Sequence[Graded], leads: Sequence[Graded]) -> list[Graded]:
    """Against the original question; and beside the first step, without which a second step means nothing."""
    return (await grade(run, [*results, *leads], "grade results"))[: len(results)]


def _withdraw_guesses(run: Run) -> None:
    """A stepped-down Ambiguous says only that no model read the nodes, which is no ground for refusing them."""
    if guesses := {graded for graded in run.local if graded.usable and STEPPED_DOWN in graded.grade.signals}:
        stepped_down = {graded.grade.warning for graded in guesses}
        run.warnings = [warning for warning in run.warnings if warning not in stepped_down]
        run.warnings.append(f"Could not grade: {_NO_TIME.reason}")
        run.local = [replace(graded, grade=_NO_TIME) if graded in guesses else graded for graded in run.local]
        run.judgement = judge(run.local, run.parts.policy.combine)


def judge_without_grading(run: Run) -> Judgement | None:
    """The judgement of a request that seeks no fact, or of a retrieval that the user trusts. None for any other."""
    if run.passed_through:
        return replace(judge(run.local), ungraded=False)
    limit, scores = run.parts.policy.trust_above, (graded.node.score for graded in run.local if graded.usable)
    if limit is not None and any(score is not None and score > limit for score in scores):
        return Judgement(Verdict.CORRECT, 1.0, trusted_above=float(limit))
    return None


def admit(run: Run, nodes: Sequence[NodeWithScore], source: Source | None = None) -> list[Graded]:
    """Private, still ungraded copies of the nodes, less the blank ones. Unusable and oversized ones are marked.

    Untrusted ones are screened here, so that text which no generator will see earns no grade.
    """
    parts, nodes = run.parts, list(nodes)
    for node in nodes:
        if not isinstance(node, NodeWithScore):
            raise TypeError(f"Expected NodeWithScore objects, got {type(node).__name__}; wrap each in one.")
    nodes = [node for node in nodes if not is_blank(node)]
    stale = [""] * len(nodes)
    if parts.freshness:
        stale = parts.freshness.assess(nodes, checked=source is not None and not source.retry)
        run.warnings += parts.freshness.unread(nodes)
    must_name = () if run.passed_through else parts.policy.must_name
    names = misnamed(run.question, nodes, must_name) if must_name else [""] * len(nodes)
    admitted = []
    for place, (node, why_stale, name) in enumerate(zip(nodes, stale, names, strict=True)):
        text = text_of(node)
        is_readable = text.strip() or (has_image(node) and parts.grader.sees_images)
        skipped = parts.limits.excess(place, text) if is_readable else "it has no text"
        given = Grade(0.0, f'it is about "{name}", which the question does not name') if name else Grade(None, skipped)
        gradable = not (skipped or name)
        graded = Graded(copy_of(node), text, given, parts.grader.thresholds, source, why_stale, gradable, name)
        admitted.append(_screened(run, graded) if graded.external or parts.policy.screen_local else graded)
    return admitted


def _screened(run: Run, graded: Graded) -> Graded:
    """A node that is not graded, as an oversized one is not, is screened only once its strips have been chosen."""
    guard_metadata(graded.node, screen_text)
    dropped = screen_strips(graded.text, [(0, len(graded.text))]).dropped if graded.gradable else ()
    graded = replace(graded, is_trusted=False, dropped=dropped)
    if not dropped:
        return graded
    run.warnings.append(dropped_warning(graded))
    if not graded.screened_text.strip() or forbids_remainder(run, graded):
        return replace(graded, grade=Grade(0.0, "it gives the model orders"), gradable=False)
    return graded


def dropped_warning(graded: Graded) -> str:
    return f"Dropped text addressed to the model, from {graded.origin}."


def forbids_remainder(run: Run, graded: Graded) -> bool:
    """What was dropped from the user's own text may have changed the meaning of the rest, which is then in doubt."""
    return bool(graded.dropped) and not graded.external and run.parts.policy.wants_certainty


def nodes_to_grade(admitted: Sequence[Graded]) -> list[NodeWithScore]:
    """What a grader is shown: further copies, so that it cannot change the evidence."""
    return [_node_to_grade(graded) for graded in admitted if graded.gradable]


def _node_to_grade(graded: Graded) -> NodeWithScore:
    node = copy_of(graded.node)
    if graded.dropped:
        node.node.set_content(graded.screened_text)
    return node


async def grade(
    run: Run, admitted: Sequence[Graded], stage: str, grades: Sequence[Grade] | None = None, *, question: str = ""
) -> list[Graded]:
    """Grade all gradable nodes in one call, unless their `grades` are given, and note what went wrong."""
    grader = run.parts.grader
    if grades is None:
        with run.stage(stage):
            nodes = nodes_to_grade(admitted)
            grades = await ask_grader(run.calls, grader, question or run.question, nodes) if nodes else []
    if run.parts.policy.ungraded != "pass":  # Whoever accepts no ungraded node does not want a guess either.
        grades = [_NO_TIME if STEPPED_DOWN in given.signals else given for given in grades]
    regraded = {
        before: replace(before, grade=given, thresholds=given.thresholds or grader.thresholds)
        for before, given in zip((graded for graded in admitted if graded.gradable), grades, strict=True)
    }
    group = [regraded.get(graded, graded) for graded in admitted]
    run.warnings += [given.warning for given in grades if given.warning]
    run.warnings += [f"Could not grade: {graded.grade.reason}" for graded in group if graded.missed]
    return group


def has_grader_failed(group: Sequence[Graded]) -> bool:
    """Whether nodes went ungraded through no fault of their own, so that search results would fare no better."""
    if not any(graded.missed for graded in group):  # Only images or metadata, which this grader does not see.
        return judge(group).ungraded
    asked = [graded.grade for graded in group if graded.gradable]
    return all(given.score is None for given in asked) and any(NODE_UNREADABLE not in given.signals for given in asked)


def judge(group: Sequence[Graded], combine: str = "best") -> Judgement:
    """The verdict of the fresh nodes. A stale node that helps makes it Ambiguous at least, and never Correct."""
    fresh = _judge_by_grades([graded for graded in group if not graded.stale], combine)
    stale = _judge_by_grades([graded for graded in group if graded.stale], "best")
    if fresh.verdict is Verdict.CORRECT or fresh.ungraded or stale.verdict is Verdict.INCORRECT:
        return stale if fresh.thresholds is None and stale.thresholds and not fresh.ungraded else fresh
    if stale.verdict is Verdict.CORRECT:
        return Judgement(Verdict.AMBIGUOUS, UNKNOWN_CONFIDENCE, stale.thresholds, stale=True)
    return fresh if fresh.verdict is Verdict.AMBIGUOUS else stale


def _judge_by_grades(group: Sequence[Graded], combine: str) -> Judgement:
    """The verdict follows the best grade, or the mean. "Could not grade" is never read as irrelevant."""
    if not group:
        return NOTHING_RETRIEVED
    known = [(g.verdict, g.grade.score, g.thresholds) for g in group if g.verdict and g.grade.score is not None]
    best = Judgement(*max(known, key=lambda each: (each[0].rank, each[1]))) if known else None
    missed = sum(graded.missed for graded in group)
    if not any(graded.text.strip() for graded in group):  # An irrelevant image says nothing of an unread one.
        missed = len(group) - len(known)
    if combine == "mean" and best and (scale := best.thresholds):
        # An ungraded node counts as 0, so that Correct stands only if it would whatever that node's grade.
        scores = [rescale(score, own, scale) for _, score, own in known] + [0.0] * missed
        # Rounding must not push equal scores over a threshold.
        mean = min(max(fmean(scores), min(scores)), max(scores))
        best = Judgement(scale.verdict(mean), mean, scale, combine=combine)
    return UNGRADED if best is None or (missed and best.verdict is not Verdict.CORRECT) else best
