"""Searching once more, after an answer said what its evidence does not."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.correction.carrier import attach
from llama_index_crag.correction.evidence import tell_generator
from llama_index_crag.correction.graded import Graded, judge
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction, Usage
from llama_index_crag.correction.refining import assemble, choose
from llama_index_crag.correction.trace import Trace
from llama_index_crag.deadline import deadline
from llama_index_crag.graders.base import Grade
from llama_index_crag.nodes import copy_of
from llama_index_crag.sources.base import Source
from llama_index_crag.verdict import Verdict

RETRIED = "The first answer was not supported by its evidence, so it was written again after another search."
CAUTION = "an earlier answer went beyond the context; give only numbers, dates and names that it states"


async def search_again(calls: Calls, loop: Loop, correction: Correction, own: Source) -> Correction:
    """The correction with any new evidence that is graded Correct, and a caution for the generator.

    The sources that have not been asked are tried, and then `own`, the engine's retriever. No query is made from the
    failed answer, which may quote private text.
    """
    asked = {hop.source for hop in correction.hops}
    sources = [source for source in (*loop.sources, own) if source.name not in asked]
    sources = list({source.name: source for source in sources}.values())
    examiner = loop.examiner
    with ledger.opened() as spent, deadline(examiner.limits.deadline):
        trace = Trace.open(correction.question, examiner.limits, spent)
        seen = [
            Graded(NodeWithScore(node=TextNode(text=o.text)), o.text, Grade(None, ""), examiner.grader.thresholds)
            for o in correction.originals
        ]
        found = [g for g in await loop.searcher.search(calls, trace, sources, seen) if g.verdict is Verdict.CORRECT]
        chosen = await choose(calls, trace, loop.refiner, examiner.grader, found)
        more = trace.close([], judge(found), await assemble(calls, trace, loop.refiner, chosen), Verdict.CORRECT)
    nodes = (*map(copy_of, correction.nodes), *more.nodes)
    if nodes:
        tell_generator(nodes[0], "answer_caution", CAUTION)
    correction = replace(
        spending(correction, spent),
        nodes=nodes,
        final_verdict=Verdict.CORRECT if more.nodes else correction.final_verdict,
        unsupported=(),
        hops=correction.hops + more.hops,
        stages=correction.stages + more.stages,
        originals=correction.originals + more.originals,
        warnings=tuple(dict.fromkeys((*correction.warnings, RETRIED, *more.warnings))),
        seconds=correction.seconds + more.seconds,
    )
    attach(correction)
    return correction


def spending(correction: Correction, spent: Mapping[str, Any]) -> Correction:
    """The correction with a ledger added to its usage."""
    totals = {name: value + spent.get(name, 0) for name, value in asdict(correction.usage).items()}
    return replace(correction, usage=Usage(**totals))
