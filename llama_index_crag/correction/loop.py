"""Corrective RAG (Yan et al. 2024, Algorithm 1): grade, reach a verdict, look deeper, search a fallback, refine."""

from collections.abc import Sequence
from functools import partial

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.deeper import look_deeper
from llama_index_crag.correction.grade import (
    admit_retrieval,
    forbids_remainder,
    grade_retrieval,
    has_grader_failed,
    judge,
)
from llama_index_crag.correction.refine import Strips, recompose_evidence, refine
from llama_index_crag.correction.run import Graded, Run, traced
from llama_index_crag.correction.search import search, sources_to_search
from llama_index_crag.correction.spans import describe_correction
from llama_index_crag.errors import GradingError
from llama_index_crag.text.question import Request, RequestKind
from llama_index_crag.verdict import Verdict


@traced("correct", describe_correction)
async def correct(run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
    """Leave in `run.nodes` the evidence for the question. With none, the run is refused."""
    with run.correcting(run.parts.limits.deadline):
        admit_retrieval(run, question, nodes)
        await grade_retrieval(run)
        if any(forbids_remainder(run, graded) for graded in run.local) and not run.is_small_talk:
            run.final_verdict, run.refused_by = Verdict.AMBIGUOUS, "policy"
        elif _has_no_grades(run):
            await _pass_on_untrimmed(run)
        else:
            await _act_on_verdict(run)
        if run.refused and await run.need() == "nothing":
            run.request, run.refused_by = Request(RequestKind.SMALL_TALK), None


async def _act_on_verdict(run: Run) -> None:
    deeper = {} if run.judgement.verdict is Verdict.CORRECT else await look_deeper(run)
    is_answered = Verdict.CORRECT in (run.judgement.verdict, judge(list(deeper)).verdict)
    sources = () if is_answered else await sources_to_search(run)

    if run.judgement.verdict is Verdict.INCORRECT:
        refining = partial(refine, run, list(filter(run.only_suspects, run.local)), trim=False)
    else:
        refining = partial(refine, run, _worth_refining(run))
    if sources:
        results, internal = await run.calls.alongside(partial(search, run, sources, [*run.local, *deeper]), refining)
    else:
        results, internal = [], await refining()

    if any(result.external for result in results):
        internal = {**internal, **await refine(run, _doubted_beside_web(run, internal), trim=False)}
    internal = {**internal, **deeper}
    run.final_verdict, results = _reach_final_verdict(run, internal, results, is_answered=is_answered)
    strips = {**internal, **await refine(run, results)} if _may_answer(run) else _ungraded_of(internal)
    await recompose_evidence(run, strips)


def _doubted_beside_web(run: Run, internal: Strips) -> list[Graded]:
    """Where no generator follows, doubted nodes are discarded. But a stranger's page must not take their place."""
    if run.judgement.verdict is not Verdict.INCORRECT or not run.parts.policy.accepts_ambiguous(run.judgement):
        return []
    doubted = (graded for graded in run.local if graded.usable and not run.parts.grader.decides(graded.grade))
    return [graded for graded in doubted if graded not in internal]


def _has_no_grades(run: Run) -> bool:
    """Raises GradingError where the policy asks for that."""
    if run.judgement.ungraded and run.parts.policy.ungraded == "raise":
        reason = next(graded.grade.reason for graded in run.local if graded.verdict is None)
        raise GradingError(f"Could not grade: {reason}. Policy(ungraded='pass') would pass the nodes on instead.")
    is_exempt = run.passed_through or run.judgement.trusted_above is not None
    return is_exempt or (run.judgement.ungraded and has_grader_failed(run.local))


def _worth_refining(run: Run) -> list[Graded]:
    """A node that could not be graded speaks only for itself: it saves no surely Incorrect one."""
    usable = [graded for graded in run.local if graded.usable]
    if run.judgement.ungraded and not any(graded.helps for graded in usable):
        usable = [graded for graded in usable if graded.verdict is None or run.only_suspects(graded)]
    is_barred = run.judgement.ungraded and run.parts.policy.ungraded != "pass"
    return [graded for graded in usable if graded.verdict is not None or not is_barred]


def _ungraded_of(strips: Strips) -> Strips:
    """`Policy.ungraded` has let these pass, whatever the policy says of Ambiguous nodes."""
    return {graded: kept for graded, kept in strips.items() if graded.missed}


def _reach_final_verdict(
    run: Run, internal: Strips, results: list[Graded], *, is_answered: bool
) -> tuple[Verdict, list[Graded]]:
    """The verdict on all that was found, and the results to use. Short of Correct, stale nodes may join those."""
    if is_answered or judge(results).verdict is Verdict.CORRECT:
        return Verdict.CORRECT, results
    if run.parts.answers_from_stale:
        results = results + [graded for graded in run.local if graded.stale and graded.helps]
    anything_helps = bool(results) or any(graded.helps or graded.verdict is None for graded in internal)
    return Verdict.AMBIGUOUS if anything_helps else Verdict.INCORRECT, results


def _may_answer(run: Run) -> bool:
    if run.final_verdict is Verdict.CORRECT:
        return True
    if run.final_verdict is Verdict.INCORRECT:
        return any(map(run.only_suspects, run.graded))
    if run.judgement.stale and not run.parts.answers_from_stale:
        return False
    return run.parts.policy.accepts_ambiguous(run.judgement)


async def _pass_on_untrimmed(run: Run) -> None:
    """For nodes without grades: give them on whole, as far as a token cap allows, unless the policy forbids it."""
    policy, run.final_verdict = run.parts.policy, run.judgement.verdict
    choice = policy.vague if run.passed_through else policy.ungraded if run.judgement.ungraded else "pass"
    takes_stale = run.parts.answers_from_stale or run.passed_through
    kept = [graded for graded in run.local if graded.usable or (takes_stale and not graded.misnamed)]
    strips = dict(await refine(run, kept, trim=False)) if choice == "pass" else {}
    if strips and run.judgement.ungraded:
        strips |= await look_deeper(run)
    await recompose_evidence(run, strips)
