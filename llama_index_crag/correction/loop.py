"""Corrective RAG (Yan et al. 2024, Algorithm 1): grade, reach a verdict, look deeper, search a fallback, refine."""

from collections.abc import Sequence
from functools import partial

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.deeper import look_deeper
from llama_index_crag.correction.evidence import recompose_evidence
from llama_index_crag.correction.grade import (
    admit,
    final_verdict,
    forbids_remainder,
    grade_retrieval,
    has_grader_failed,
    verdict_on,
)
from llama_index_crag.correction.record import Refuser
from llama_index_crag.correction.refine import refine
from llama_index_crag.correction.run import Ending, Graded, Run, Strips, traced
from llama_index_crag.correction.search import search, sources_to_search
from llama_index_crag.correction.spans import describe_correction
from llama_index_crag.errors import GradingError
from llama_index_crag.text.question import Request, RequestKind
from llama_index_crag.verdict import Verdict


@traced("correct", describe_correction)
async def correct(run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
    """Leave in the run the evidence for the question, or else who refuses it."""
    with run.correcting(run.parts.limits.deadline):
        run.read_question(question)
        run.local, run.ruling = await grade_retrieval(run, admit(run, nodes))

        if _was_cut_by_screening(run):
            accepted: Strips = {}
            verdict = Verdict.AMBIGUOUS
        elif _has_no_grades(run):
            accepted = await _pass_on_untrimmed(run)
            verdict = run.ruling.verdict
        else:
            found = await _act_on_verdict(run)
            verdict = final_verdict(run, found)
            accepted = _accepted_by_policy(run, found, verdict)
        run.evidence = await recompose_evidence(run, accepted, verdict)

        if _who_refuses(run) and await run.need() == "nothing":
            run.request = Request(RequestKind.SMALL_TALK)
        run.ending = Ending(refused_by=_who_refuses(run))


async def _act_on_verdict(run: Run) -> Strips:
    """The strips of the retrieved nodes, and unless those are Correct, of what the index and the fallback add."""
    if run.ruling.verdict is Verdict.CORRECT:
        return await _refine_retrieved(run)

    deeper = await look_deeper(run)
    sources = () if verdict_on(deeper) is Verdict.CORRECT else await sources_to_search(run)
    if not sources:
        return await _refine_retrieved(run) | deeper | await refine(run, _stale_as_last_resort(run, deeper))

    searching = partial(search, run, sources, known=[*run.local, *deeper])
    results, retrieved = await run.calls.alongside(searching, partial(_refine_retrieved, run))
    if any(result.external for result in results):
        retrieved |= await refine(run, _doubted_beside_web(run, retrieved), trim=False)
    return retrieved | deeper | await refine(run, results + _stale_as_last_resort(run, results))


async def _refine_retrieved(run: Run) -> Strips:
    if run.ruling.verdict is Verdict.INCORRECT:
        return await refine(run, [graded for graded in run.local if run.only_suspects(graded)], trim=False)

    usable = [graded for graded in run.local if graded.usable]
    if run.ruling.ungraded and not any(graded.helps for graded in usable):
        # A node that could not be graded speaks only for itself: it saves no surely Incorrect one.
        usable = [graded for graded in usable if graded.verdict is None or run.only_suspects(graded)]
    if run.ruling.ungraded and run.parts.policy.ungraded != "pass":
        usable = [graded for graded in usable if graded.verdict is not None]
    return await refine(run, usable)


def _doubted_beside_web(run: Run, kept: Strips) -> list[Graded]:
    """Where no generator follows, doubted nodes are discarded. But a stranger's page must not take their place."""
    if run.ruling.verdict is not Verdict.INCORRECT:
        return []
    return [graded for graded in run.local if graded not in kept and run.merely_doubts(graded)]


def _stale_as_last_resort(run: Run, current: Strips | Sequence[Graded]) -> list[Graded]:
    if not run.parts.answers_from_stale or verdict_on(current) is Verdict.CORRECT:
        return []
    return [graded for graded in run.local if graded.stale and graded.helps]


def _accepted_by_policy(run: Run, found: Strips, verdict: Verdict) -> Strips:
    if verdict is Verdict.CORRECT:
        may_answer = True
    elif verdict is Verdict.INCORRECT:
        may_answer = any(map(run.only_suspects, run.graded))
    elif run.ruling.stale and not run.parts.answers_from_stale:
        may_answer = False
    else:
        may_answer = run.parts.policy.accepts_ambiguous(run.ruling)
    if may_answer:
        return found
    # `Policy.ungraded` has let these pass, whatever the policy says of Ambiguous nodes.
    return {graded: kept for graded, kept in found.items() if graded.missed and graded.source is None}


def _who_refuses(run: Run) -> Refuser | None:
    if run.nodes or run.is_small_talk:
        return None
    return "grader" if run.final_verdict is Verdict.INCORRECT else "policy"


def _was_cut_by_screening(run: Run) -> bool:
    return not run.is_small_talk and any(forbids_remainder(run, graded) for graded in run.local)


def _has_no_grades(run: Run) -> bool:
    """Raises GradingError where the policy asks for that."""
    if run.ruling.ungraded and run.parts.policy.ungraded == "raise":
        reason = next(graded.grade.reason for graded in run.local if graded.verdict is None)
        raise GradingError(f"Could not grade: {reason}. Policy(ungraded='pass') would pass the nodes on instead.")
    is_exempt = run.passed_through or run.ruling.trusted_above is not None
    return is_exempt or (run.ruling.ungraded and has_grader_failed(run.local))


async def _pass_on_untrimmed(run: Run) -> Strips:
    """Nodes without grades pass on whole, unless the policy forbids it."""
    policy = run.parts.policy
    if (run.passed_through and policy.vague != "pass") or (run.ruling.ungraded and policy.ungraded != "pass"):
        return {}
    takes_stale = run.parts.answers_from_stale or run.passed_through
    kept = [graded for graded in run.local if graded.usable or (takes_stale and not graded.misnamed)]
    strips = await refine(run, kept, trim=False)
    if strips and run.ruling.ungraded:
        strips |= await look_deeper(run)
    return strips
