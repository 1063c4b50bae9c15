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
from llama_index_crag.verdict import Thresholds, Verdict

Band = Annotated[tuple[Share, Share], Strict(False)]  # Not strict, so that a list of two will do.
ByPlace = dict[int, Grade]

SECOND_FAILED = "The second grader failed, so the first stands"
_UNRELATED = "it shares no word with the question, and the first grader rejects it"


class CascadeGrader(WrappingGrader):
    """Asks a cheap grader first, and a better one only where the first is unsure.

    `CorrectivePostprocessor(llm=llm)` builds `CascadeGrader(LocalGrader(), LLMGrader(llm))`. A passage may try to talk
    an LLM into a good grade, so its Correct becomes Ambiguous where nothing ties the passage to the question.

    Args:
        first: The grader that sees every set of nodes. It also scores the strips that `second` did not pick.
        second: The grader that settles the unsure sets. Where it fails, the first grade stands with a warning.
        unsure: The set goes to `second` if its best score is in this band `(low, high)`. None uses `first.unsure`.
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
        readable = [_readable_by(self.first, nodes) for _, nodes in pairs]
        firsts = await _ask_about(calls, self.first, pairs, readable)
        wanted = [self._for_second(nodes, grades) for (_, nodes), grades in zip(pairs, firsts, strict=True)]
        seconds = await _ask_about(calls, self.second, pairs, wanted)
        return await calls.compute(lambda: list(map(self._settle, pairs, firsts, seconds)))

    def _for_second(self, nodes: Sequence[NodeWithScore], firsts: ByPlace) -> list[int]:
        """The whole set if the first grader is unsure, and otherwise the images that only the second can see."""
        if self._is_unsure(firsts):
            return _readable_by(self.second, nodes)
        if self.second.sees_images and not self.first.sees_images:
            return [place for place, node in enumerate(nodes) if has_image(node)]
        return []

    def _settle(self, pair: Pair, firsts: ByPlace, seconds: ByPlace) -> list[Grade]:
        question, nodes = pair
        grades = [firsts.get(place, Grade(None, "it has no text")) for place in range(len(nodes))]
        is_unsure = self._is_unsure(firsts)
        if is_unsure and any(grade.score is not None for grade in seconds.values()):
            spend(Spending(settled=1))
        disputed = {}
        for place, given in seconds.items():
            second = replace(given, thresholds=given.thresholds or self.second.thresholds)
            if SEEN in second.signals or place not in firsts:
                grades[place] = second
            elif is_unsure:
                disputed[place] = second
            else:
                grades[place] = replace(firsts[place], warning=_join_warnings(firsts[place].warning, second.warning))
        unrelated = self._unrelated_places(question, nodes, firsts, disputed)
        for place, second in disputed.items():
            grades[place] = _combine(firsts[place], _marked_down(second) if place in unrelated else second)
        return grades

    def _unrelated_places(
        self, question: str, nodes: Sequence[NodeWithScore], firsts: ByPlace, seconds: ByPlace
    ) -> list[int]:
        """The nodes that an LLM finds Correct, though the first grader rejects them and no word ties them in."""
        # A lexical grader rejects every paraphrase, so it is no second witness against one.
        if not isinstance(uncached(self.second), LLMGrader) or isinstance(uncached(self.first), LexicalGrader):
            return []
        rejected = [place for place in seconds if self._verdict_of(firsts[place]) is Verdict.INCORRECT]
        suspects = [place for place in rejected if self._verdict_of(seconds[place]) is Verdict.CORRECT]
        asked = set(content_words(question))
        if not suspects or not asked:
            return []
        words = {place: set(content_words(f"{title_of(nodes[place])} {text_of(nodes[place])}")) for place in seconds}
        # The second passage of a two-step answer is tied to the first, not to the question.
        rejected_by_both = {place for place in rejected if self._verdict_of(seconds[place]) is Verdict.INCORRECT}
        first_steps = [held for place, held in words.items() if held & asked and place not in rejected_by_both]
        if first_steps:
            suspects = [place for place in suspects if TOGETHER not in seconds[place].signals]
        ties = asked.union(*first_steps)
        return [place for place in suspects if ties.isdisjoint(words[place])]

    def _verdict_of(self, grade: Grade) -> Verdict | None:
        return None if grade.score is None else (grade.thresholds or self.thresholds).verdict(grade.score)

    def _is_unsure(self, grades: ByPlace) -> bool:
        """The best grade decides. An ungraded node might be the best, unless another is surely Correct."""
        unsure = False
        for grade in grades.values():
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


def _readable_by(grader: Grader, nodes: Sequence[NodeWithScore]) -> list[int]:
    return [i for i, node in enumerate(nodes) if text_of(node).strip() or not has_image(node) or grader.sees_images]


async def _ask_about(calls: Calls, grader: Grader, pairs: Sequence[Pair], places: Sequence[list[int]]) -> list[ByPlace]:
    """The grades of the nodes at these places in each pair."""
    asked = [(question, [nodes[i] for i in own]) for (question, nodes), own in zip(pairs, places, strict=True)]
    rows = await ask_many(calls, grader, asked)
    return [dict(zip(own, row, strict=True)) for own, row in zip(places, rows, strict=True)]


def _combine(first: Grade, second: Grade) -> Grade:
    if second.score is None:
        if first.score is None:
            return Grade(None, f"first grader: {first.reason}; second grader: {second.reason}")
        return replace(first, warning=_join_warnings(first.warning, f"{SECOND_FAILED}: {second.reason}"))
    if first.is_makeshift:
        return second
    has_failed = first.score is None and ABSTAINED not in first.signals
    failed = f"The first grader could not grade: {first.reason}" if has_failed else ""
    is_rejected = second.thresholds and second.score < second.thresholds.incorrect
    return replace(
        second,
        answer=second.answer or (None if is_rejected or second.picks is not None else first.answer),
        strip_scores=second.strip_scores or first.strip_scores,
        signals={**second.signals, **first.signals},
        warning=_join_warnings(first.warning, failed, second.warning),
    )


def _marked_down(grade: Grade) -> Grade:
    """On the default scale, because the grader's own may have no Ambiguous band."""
    reason = f"marked down from {grade.score:.2f}: {_UNRELATED}"
    warning = f"The LLM's grade of a passage was marked down: {_UNRELATED}"
    return Grade(0.5, reason, thresholds=Thresholds(), warning=warning, signals=grade.signals)


def _join_warnings(*warnings: str) -> str:
    return "; ".join(filter(None, warnings))
