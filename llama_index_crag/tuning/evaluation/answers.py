"""Plain RAG, always-search and corrective, side by side."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from llama_index.core.llms import LLM
from llama_index.core.schema import MetadataMode, NodeWithScore
from llama_index.core.utils import get_tokenizer

from llama_index_crag.answering.prompts import answer_templates
from llama_index_crag.answering.refusal import DEFAULT_REFUSAL, is_refusal
from llama_index_crag.calls import BLOCKING, finish
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Outcome
from llama_index_crag.errors import LLMError
from llama_index_crag.llm import LLMCaller
from llama_index_crag.sources.rewrite import clip
from llama_index_crag.thinking import without_thinking
from llama_index_crag.tuning.evaluation.figures import has_answer, percent
from llama_index_crag.tuning.evaluation.runs import Run, progress, sources_for
from llama_index_crag.verdict import Verdict

_TIMEOUT = 120.0


@dataclass(frozen=True)
class Answers:
    """One way of answering, on the cases with one verdict or on "all". Outcomes are in percent; costs are per case."""

    verdict: str
    system: str
    cases: int
    right: float
    wrong: float
    refused: float
    calls: float
    tokens: float
    searches: float
    seconds: float
    failed_searches: int


@dataclass(frozen=True)
class _Try:
    outcome: str
    cost: Counter[str]
    seconds: float


def side_by_side(loop: Loop, runs: Sequence[Run], generator: LLM, *, show_progress: bool) -> tuple[Answers, ...]:
    """Over the cases with accepted answers. Always-search is left out unless each of them has somewhere to search."""
    caller, runs = LLMCaller(generator, _TIMEOUT), [run for run in runs if run.case.answers]
    searchable = all(sources_for(loop, run.case) for run in runs)
    tries = []
    for run in progress(runs, "Answering", show_progress):
        systems = {"plain": _answer(caller, run, run.case.nodes(), Counter(), 0)}
        if searchable:
            systems["always search"] = _always_search(caller, loop, run)
        usage, hops = run.correction.usage, run.correction.hops
        cost = Counter(calls=usage.llm_calls, tokens=usage.prompt_tokens + usage.completion_tokens)
        cost.update(searches=sum(hop.outcome is not Outcome.VETOED for hop in hops))
        cost.update(failed=sum(hop.outcome is Outcome.FAILED for hop in hops))
        systems["corrective"] = _answer(caller, run, run.correction.nodes, cost, run.seconds)
        tries.append((run.correction.verdict, systems))
    return tuple(
        _row(str(wanted), system, [systems[system] for systems in group])
        for wanted in ("all", *Verdict)
        if (group := [systems for verdict, systems in tries if wanted in ("all", verdict)])
        for system in group[0]
    )


def _always_search(caller: LLMCaller, loop: Loop, run: Run) -> _Try:
    started, source = time.perf_counter(), sources_for(loop, run.case)[0]
    nodes, cost = run.case.nodes(), Counter[str]()
    query = loop.searcher.privacy.outgoing(run.case.question, source.name) if source.external else run.case.question
    if query is not None:
        cost["searches"] += 1
        try:
            nodes += source.search(clip(query)) or []
        except Exception:
            cost["failed"] += 1
    return _answer(caller, run, nodes, cost, time.perf_counter() - started)


def _answer(caller: LLMCaller, run: Run, nodes: Sequence[NodeWithScore], cost: Counter[str], seconds: float) -> _Try:
    """Every system gets the engine's prompt, which allows a refusal, so that only the context differs."""
    if not nodes:
        return _Try("refused", cost, seconds)
    context = "\n\n".join(node.node.get_content(MetadataMode.LLM) for node in nodes)
    template = answer_templates(DEFAULT_REFUSAL)["text_qa_template"]
    prompt = template.format(context_str=context, query_str=run.case.question)
    started = time.perf_counter()
    try:
        reply = finish(caller.ask(BLOCKING, prompt))
    except LLMError as error:
        raise LLMError(f"The generator failed on case {run.case.id}: {error}") from None
    seconds += time.perf_counter() - started
    tokens = (reply.prompt_tokens or _count(prompt)) + (reply.completion_tokens or _count(reply.text))
    answer = without_thinking(reply.text)
    if not answer.strip() or is_refusal(answer, DEFAULT_REFUSAL):
        outcome = "refused"
    else:
        outcome = "right" if has_answer(answer, run.case.answers) else "wrong"
    return _Try(outcome, cost + Counter(calls=1, tokens=tokens), seconds)


def _count(text: str) -> int:
    return len(get_tokenizer()(text))


def _row(verdict: str, system: str, tries: Sequence[_Try]) -> Answers:
    outcomes = {name: percent(fmean(t.outcome == name for t in tries)) for name in ("right", "wrong", "refused")}
    costs = {name: round(fmean(t.cost[name] for t in tries), 2) for name in ("calls", "tokens", "searches")}
    seconds, failed = round(fmean(t.seconds for t in tries), 3), sum(t.cost["failed"] for t in tries)
    return Answers(verdict, system, len(tries), **outcomes, **costs, seconds=seconds, failed_searches=failed)
