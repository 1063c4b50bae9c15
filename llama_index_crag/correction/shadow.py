"""Shadow mode: reach a verdict, and change nothing."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.batch import failed
from llama_index_crag.correction.carrier import attach, note_of
from llama_index_crag.correction.grading import Given
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import KEY, LOCAL, Correction
from llama_index_crag.nodes import copy_of, text_of


async def shadow_correct(
    calls: Calls, loop: Loop, question: str, nodes: Sequence[NodeWithScore], given: Given | None
) -> Correction:
    """What the loop would decide without a fallback. Its `nodes` are all the given ones, with only a hidden note."""
    policy = replace(loop.policy, ungraded="refuse") if loop.policy.ungraded == "raise" else loop.policy
    try:
        correction = await replace(loop, sources=(), checks=(), policy=policy).correct(calls, question, nodes, given)
    except Exception as error:
        correction = failed(question, error)
    scores = {grade.source_id: grade.score for grade in correction.grades}
    noted = tuple(_noted(node, scores.get(node.node.node_id)) for node in nodes)
    correction = replace(correction, nodes=noted, shadow=True)
    attach(correction)
    return correction


def _noted(original: NodeWithScore, score: float | None) -> NodeWithScore:
    copy = copy_of(original)
    copy.node.metadata[KEY] = note_of(LOCAL, copy.node.node_id, [(0, len(text_of(copy)))], score)
    copy.node.excluded_llm_metadata_keys.append(KEY)
    copy.node.excluded_embed_metadata_keys.append(KEY)
    return copy
