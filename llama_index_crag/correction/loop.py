"""Corrective RAG (Yan et al. 2024, Algorithm 1): grade, reach a verdict, look deeper, search a fallback, refine."""

from collections.abc import Sequence
from functools import partial

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.deeper import look_deeper
from llama_index_crag.correction.grade import admit_retrieval, grade_retrieval, has_grader_failed, judge
from llama_index_crag.correction.refine import Strips, recompose_evidence, refine
from llama_index_crag.correction.run import Graded, Run, traced
from llama_index_crag.correction.search import search, sources_left, sources_to_search
from llama_index_crag.correction.spans import describe_correction
from llama_index_crag.errors import GradingError
from llama_index_crag.verdict import Verdict


@traced("correct", describe_correction)
async def correct(run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
    """Leave in `run.nodes` the evidence for the question. With none, the run is refused."""
    with run.correcting(run.parts.limits.deadline):
        admit_retrieval(run, question, nodes)
        await grade_retrieval(run)
        if _has_no_grades(run):
            return await _pass_on_untrimmed(run)

        deeper = {} if run.judgement.verdict is Verdict.CORRECT else await look_deeper(run)
        is_answered = Verdict.CORRECT in (run.judgement.verdict, judge(list(deeper)).verdict)
        sources = () if is_answered else sources_to_search(run)
        searching = partial(search, run, sources, [*run.local, *deeper])
        if run.judgement.verdict is Verdict.INCORRECT:
            results = await searching()
            internal = await refine(run, _suspects(run, is_replaced=bool(results)), trim=False)
        elif sources:
            results, internal = await run.calls.alongside(searching, partial(refine, run, _worth_refining(run)))
        else:
            results, internal = [], await refine(run, _worth_refining(run))

        internal = {**internal, **deeper}
        run.final_verdict, results = _reach_final_verdict(run, internal, results, is_answered=is_answered)
        strips = {**internal, **await refine(run, results)} if _may_answer(run) else _ungraded_of(internal)
        await recompose_evidence(run, strips)
        await _replace_screened_out_evidence(run)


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


def _suspects(run: Run, *, is_replaced: bool) -> list[Graded]:
    """The nodes of an Incorrect retrieval that stay until an LLM agrees. Results replace only those far off topic."""
    return [g for g in run.local if run.only_suspects(g) and not (is_replaced and g.is_off_topic)]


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


async def _replace_screened_out_evidence(run: Run) -> None:
    """Screening may leave nothing of nodes that seemed to help. The sources that were spared then get their turn."""
    while not run.nodes and any(evidence.dropped for evidence in run.evidence.values()):
        if not (results := await search(run, sources_left(run), run.known)):
            return
        run.final_verdict = judge(results).verdict
        if not _may_answer(run):
            run.refused_by = "policy"
            return
        run.refused_by = None
        await recompose_evidence(run, await refine(run, results))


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
    if run.judgement.trusted_above is not None:
        await _replace_screened_out_evidence(run)
