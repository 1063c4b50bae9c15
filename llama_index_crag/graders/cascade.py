"""Grading by a cheap grader first, and by a better one where that is unsure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from llama_index.core.schema import NodeWithScore
from pydantic import Strict

from llama_index_crag.graders.base import ABSTAINED, DOUBTED, SEEN, Grade, Grader, Pair, WrappingGrader, ask_many
from llama_index_crag.graders.cached import uncached
from llama_index_crag.graders.lexical import LexicalGrader
from llama_index_crag.graders.llm import TOGETHER, LLMGrader
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import has_image, text_of, title_of
from llama_index_crag.runtime.options import Share, checked
from llama_index_crag.runtime.scope import Spending, spend
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Thresholds, Verdict, nearest_with_verdict

Band = Annotated[tuple[Share, Share], Strict(False)]  # Not strict, so that a list of two will do.

SECOND_FAILED = "The second grader failed, so the first stands"
_NO_TEXT = Grade(None, "it has no text")
_UNRELATED = "it shares no word with the question, and the first grader rejects it"


class CascadeGrader(WrappingGrader):
    """Asks a cheap grader first, and a better one only where the first is unsure.

    `CorrectivePostprocessor(llm=llm)` builds `CascadeGrader(LocalGrader(), LLMGrader(llm))`. The second grader is asked
    once, about the whole set of nodes. Either grader may itself be a cascade.

    A passage may try to talk an LLM into a good grade. So an `LLMGrader`'s Correct can be marked down, with a warning,
    where `first` rejects the passage and nothing ties it to the question.

    Args:
        first: The grader that sees every set. It also scores the strips that `second` did not pick.
        second: The grader that settles the unsure sets. Its scores are read by its own thresholds. Where it fails, the
            first grade stands and `Correction.warnings` says why.
        unsure: A band `(low, high)`. The set goes to `second` if the first grader's best score is at least `low` and
            below `high`. None uses `first.unsure`, or else that grader's Ambiguous band.
    """

    @checked
    def __init__(self, first: Grader, second: Grader, *, unsure: Band | None = None) -> None:
        if unsure is not None and unsure[0] > unsure[1]:
            raise ValueError(f"unsure must be (low, high) with low <= high; got {unsure}.")
        self.first = first
        self.second = second
        self.unsure = unsure

    def _wrapped(self) -> Sequence[Grader]:
        return self.first, self.second

    @property
    def sees_images(self) -> bool:
        """Whether the second grader looks at images."""
        return self.second.sees_images

    def decides(self, grade: Grade) -> bool:
        """Internal: as for the grader that gave the grade. Only those of the second have thresholds of their own."""
        giver = self.second if grade.thresholds else self.first
        return self._thresholds is not None or giver.decides(grade)

    def _version_parts(self) -> object:
        return self.first.version, self.second.version, self.unsure, self.first.unsure

    def __repr__(self) -> str:
        return f"CascadeGrader({self.first!r}, {self.second!r}, unsure={self.unsure})"

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: ask the first grader about every pair, and then the second about those that need it."""
        for_first = [(question, self._readable(nodes)) for question, nodes in pairs]
        firsts = await ask_many(calls, self.first, for_first)
        for_second = [
            (question, self._for_second(nodes, grades)) for (question, nodes), grades in zip(pairs, firsts, strict=True)
        ]
        seconds = await ask_many(calls, self.second, for_second)
        rows = []
        for (question, nodes), by_first, (_, asked), by_second in zip(pairs, firsts, for_second, seconds, strict=True):
            second_by_node = dict(zip(map(id, asked), by_second, strict=True))
            if second_by_node:
                rows.append(await calls.compute(self._settle, question, nodes, by_first, second_by_node))
            else:
                rows.append(self._spread(nodes, by_first))
        return rows

    def _is_blank_to_first(self, node: NodeWithScore) -> bool:
        return has_image(node) and not text_of(node).strip() and not isinstance(uncached(self.first), LLMGrader)

    def _readable(self, nodes: Sequence[NodeWithScore]) -> list[NodeWithScore]:
        return [node for node in nodes if not self._is_blank_to_first(node)]

    def _spread(self, nodes: Sequence[NodeWithScore], by_first: Sequence[Grade]) -> list[Grade]:
        """The first grader's grades, with one for each node that it was not shown."""
        grades = iter(by_first)
        return [_NO_TEXT if self._is_blank_to_first(node) else next(grades) for node in nodes]

    def _for_second(self, nodes: Sequence[NodeWithScore], by_first: Sequence[Grade]) -> list[NodeWithScore]:
        """The whole set if the first grader is unsure, and otherwise the images that only the second can see."""
        if self._is_unsure(by_first):
            return list(nodes) if self.second.sees_images else self._readable(nodes)
        if self.second.sees_images and not self.first.sees_images:
            return list(filter(has_image, nodes))
        return []

    def _settle(
        self, question: str, nodes: Sequence[NodeWithScore], by_first: list[Grade], second_by_node: dict[int, Grade]
    ) -> list[Grade]:
        """The final grades of a set on which the second grader was asked. Its grades are keyed by `id(node)`."""
        is_unsure = self._is_unsure(by_first)
        if is_unsure and any(grade.score is not None for grade in second_by_node.values()):
            spend(Spending(settled=1))
        grades = self._spread(nodes, by_first)
        disputed: dict[int, Grade] = {}
        for place, node in enumerate(nodes):
            first = grades[place]
            second = second_by_node.get(id(node))
            if second is None:
                continue
            if SEEN in second.signals or first is _NO_TEXT:
                grades[place] = replace(second, thresholds=second.thresholds or self.second.thresholds)
            elif is_unsure:
                disputed[place] = second
            else:
                grades[place] = replace(first, warning=_join_warnings(first.warning, second.warning))
        for place in self._unrelated_places(question, nodes, grades, disputed):
            disputed[place] = _marked_down(disputed[place], self.second.thresholds)
        for place, second in disputed.items():
            grades[place] = self._combine(grades[place], second)
        return grades

    def _unrelated_places(
        self, question: str, nodes: Sequence[NodeWithScore], firsts: Sequence[Grade], seconds: dict[int, Grade]
    ) -> list[int]:
        """The nodes that an LLM finds Correct, though the first grader rejects them and no word ties them in."""
        # A lexical grader rejects every paraphrase, so it is no second witness against one.
        if not isinstance(uncached(self.second), LLMGrader) or isinstance(uncached(self.first), LexicalGrader):
            return []
        verdicts = {place: _verdict_of(grade, self.second.thresholds) for place, grade in seconds.items()}
        rejected = [place for place in seconds if _verdict_of(firsts[place], self.thresholds) is Verdict.INCORRECT]
        suspects = [place for place in rejected if verdicts[place] is Verdict.CORRECT]
        asked = set(content_words(question))
        if not suspects or not asked:
            return []
        words = {place: set(content_words(f"{title_of(nodes[place])} {text_of(nodes[place])}")) for place in seconds}
        # The second passage of a two-step answer is tied to the first, not to the question.
        rejected_by_both = {place for place in rejected if verdicts[place] is Verdict.INCORRECT}
        first_steps = [held for place, held in words.items() if held & asked and place not in rejected_by_both]
        if first_steps:
            suspects = [place for place in suspects if TOGETHER not in seconds[place].signals]
        ties = asked.union(*first_steps)
        return [place for place in suspects if ties.isdisjoint(words[place])]

    def _is_unsure(self, grades: Sequence[Grade]) -> bool:
        """The best grade decides. An ungraded node might be the best, unless another is surely Correct."""
        unsure = False
        for grade in grades:
            if grade.score is None or grade.is_makeshift:
                unsure = True
                continue
            low, high = self._unsure_band(grade)
            if grade.score >= high:
                return False
            doubted = DOUBTED in grade.signals and self.unsure is None and grade.thresholds is None
            unsure = unsure or doubted or grade.score >= low
        return unsure

    def _unsure_band(self, grade: Grade) -> tuple[float, float]:
        if self.unsure:
            return self.unsure
        scale = grade.thresholds or self.thresholds
        # A grade with its own scale came from a nested cascade's second grader, to which the first's band is foreign.
        if self.first.unsure and grade.thresholds is None:
            low, high = self.first.unsure
            return low, max(high, scale.correct)
        return scale.incorrect, scale.correct

    def _combine(self, first: Grade, second: Grade) -> Grade:
        if second.score is None:
            why = second.reason or "no reason given"
            if first.score is None:
                return Grade(None, f"first grader: {first.reason or 'no reason given'}; second grader: {why}")
            return replace(first, warning=_join_warnings(first.warning, f"{SECOND_FAILED}: {why}"))
        scale = second.thresholds or self.second.thresholds
        if first.is_makeshift:
            return replace(second, thresholds=scale)
        has_failed = first.score is None and ABSTAINED not in first.signals
        failed = f"The first grader could not grade: {first.reason}" if has_failed else ""
        overruled = second.picks is not None or scale.verdict(second.score) is Verdict.INCORRECT
        return replace(
            second,
            thresholds=scale,
            answer=second.answer or (None if overruled else first.answer),
            strip_scores=second.strip_scores or first.strip_scores,
            signals={**second.signals, **first.signals},
            warning=_join_warnings(first.warning, failed, second.warning),
        )


def _join_warnings(*warnings: str) -> str:
    return "; ".join(filter(None, warnings))


def _verdict_of(grade: Grade, scale: Thresholds) -> Verdict | None:
    return None if grade.score is None else (grade.thresholds or scale).verdict(grade.score)


def _marked_down(grade: Grade, scale: Thresholds) -> Grade:
    verdict = Verdict.AMBIGUOUS if scale.incorrect < scale.correct else Verdict.INCORRECT
    return replace(
        grade,
        score=nearest_with_verdict((scale.incorrect + scale.correct) / 2, verdict, scale),
        reason=f"marked down from {grade.score:.2f}: {_UNRELATED}",
        picks=None,
        warning=f"The LLM's grade of a passage was marked down: {_UNRELATED}",
    )
