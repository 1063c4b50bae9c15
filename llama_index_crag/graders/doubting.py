"""Doubting an LLM that calls an unrelated passage relevant, as it may when the passage tells it to."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.graders.base import Grade
from llama_index_crag.graders.llm import TOGETHER
from llama_index_crag.graders.scales import within
from llama_index_crag.nodes import text_of, title_of
from llama_index_crag.verdict import Thresholds, Verdict
from llama_index_crag.words import content_words

_WHY = "it shares no word with the question, and the first grader rejects it"


def doubt(
    question: str, nodes: Sequence[NodeWithScore], grades: Sequence[Grade], rejected: Sequence[bool], scale: Thresholds
) -> list[Grade]:
    """The LLM's grades, with Correct marked down to Ambiguous on `rejected` nodes that nothing ties to the question."""
    verdicts = [None if grade.score is None else scale.verdict(grade.score) for grade in grades]
    suspects = [i for i, verdict in enumerate(verdicts) if verdict is Verdict.CORRECT and rejected[i]]
    asked = set(content_words(question))
    if not suspects or not asked:
        return list(grades)
    words = [set(content_words(f"{title_of(node)} {text_of(node)}")) for node in nodes]
    # The second passage of a two-step answer is tied to the first, not to the question.
    first_steps = [
        held
        for held, verdict, refused in zip(words, verdicts, rejected, strict=True)
        if held & asked and not (refused and verdict is Verdict.INCORRECT)
    ]
    ties = asked.union(*first_steps)
    doubted = {i for i in suspects if ties.isdisjoint(words[i]) and not (first_steps and TOGETHER in grades[i].signals)}
    return [_marked_down(grade, scale) if i in doubted else grade for i, grade in enumerate(grades)]


def _marked_down(grade: Grade, scale: Thresholds) -> Grade:
    verdict = Verdict.AMBIGUOUS if scale.incorrect < scale.correct else Verdict.INCORRECT
    return replace(
        grade,
        score=within((scale.incorrect + scale.correct) / 2, verdict, scale),
        reason=f"marked down from {grade.score:.2f}: {_WHY}",
        picks=None,
        warning=f"The LLM's grade of a passage was marked down: {_WHY}",
    )
