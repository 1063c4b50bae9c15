"""Grading by a cheap grader first, and by a better one where that is unsure."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.graders.base import (
    ABSTAINED,
    DOUBTED,
    SEEN,
    Grade,
    Grader,
    Pair,
    WrappingGrader,
    ask_grader,
    ask_many,
)
from llama_index_crag.graders.cached import uncached
from llama_index_crag.graders.lexical import LexicalGrader
from llama_index_crag.graders.llm import TOGETHER, LLMGrader
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import has_image, text_of, title_of
from llama_index_crag.runtime.options import check_type
from llama_index_crag.runtime.scope import Spending, spend
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Thresholds, Verdict, nearest_with_verdict

SECOND_FAILED = "The second grader failed, so the first stands"
_NO_TEXT = Grade(None, "it has no text")
_UNRELATED = "it shares no word with the question, and the first grader rejects it"


class CascadeGrader(WrappingGrader):
    """Asks a cheap grader first, and a better one only where the first is unsure.

    `CorrectivePostprocessor(llm=llm)` builds `CascadeGrader(LocalGrader(), LLMGrader(llm))`. The second grader is asked
    once, about the whole set of nodes. Either grader may itself be a cascade.

    Args:
        first: The grader that sees every set. It also scores the strips that `second` did not pick.
        second: The grader that settles the unsure sets. Its scores are read by its own thresholds. Where it fails, the
            first grade stands and `Correction.warnings` says why.
        unsure: A band `(low, high)`. The set goes to `second` if the first grader's best score is at least `low` and
            below `high`. None uses `first.unsure`, or else that grader's Ambiguous band.

    - A node that `first` could not grade also sends the set on, unless another node scores `high` or more.
    - With `LocalGrader()` first, nothing on the question's topic is discarded before `second` has seen it. Every set
      whose best score is below 0.55 is sent on, unless the question has at least two content words and all nodes are
      plainly off topic. If you give `unsure`, scores below that band are not sent on.
    - Images that only `second` can see always go to it. They go alone if `first` is sure of the texts.
    - A passage may try to talk an LLM into a good grade. So an `LLMGrader`'s Correct is lowered to Ambiguous, with a
      warning, if `first` rejects the passage and it shares no word with the question. The second passage of a two-step
      answer is exempt: it shares a word with a passage on the question, or answers together with one. This rule is off
      after a `LexicalGrader`, which rejects every paraphrase.
    """

    def __init__(self, first: Grader, second: Grader, *, unsure: tuple[float, float] | None = None) -> None:
        check_type("first", first, Grader, "a Grader, such as LocalGrader()")
        check_type("second", second, Grader, "a Grader, such as LLMGrader(llm)")
        if unsure is not None and not (len(unsure) == 2 and 0 <= unsure[0] <= unsure[1] <= 1):
            raise ValueError(f"unsure must be (low, high) with 0 <= low <= high <= 1; got {unsure}.")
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
        return self._thresholds is not None or (self.second if grade.thresholds else self.first).decides(grade)

    def _version_parts(self) -> object:
        return self.first.version, self.second.version, self.unsure, self.first.unsure

    def __repr__(self) -> str:
        return f"CascadeGrader({self.first!r}, {self.second!r}, unsure={self.unsure})"

    async def grade_with(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Internal: ask the first grader, and then the second one if the first is unsure."""
        if not nodes:
            return []
        readable = self._readable(nodes)
        given = await ask_grader(calls, self.first, question, readable) if readable else []
        firsts, is_unsure = self._spread(nodes, given), self._is_unsure(given)
        if not (asked := self._for_second(nodes, is_unsure)):
            return firsts
        seconds = await ask_grader(calls, self.second, question, asked)
        if is_unsure and any(grade.score is not None for grade in seconds):
            spend(Spending(settled=1))
        return await calls.compute(self._settle, question, nodes, firsts, asked, seconds, is_unsure)

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: ask the first grader about every pair, and then the second about the unsure ones in one batch."""
        given = await ask_many(calls, self.first, [(question, self._readable(nodes)) for question, nodes in pairs])
        rows = [self._spread(nodes, grades) for (_, nodes), grades in zip(pairs, given, strict=True)]
        unsure = list(map(self._is_unsure, given))
        asked = {at: some for at, (_, nodes) in enumerate(pairs) if (some := self._for_second(nodes, unsure[at]))}
        settled = await ask_many(calls, self.second, [(pairs[at][0], some) for at, some in asked.items()])
        for (at, some), seconds in zip(asked.items(), settled, strict=True):
            rows[at] = await calls.compute(self._settle, *pairs[at], rows[at], some, seconds, unsure[at])
        return rows

    def _is_blank_to_first(self, node: NodeWithScore) -> bool:
        return has_image(node) and not text_of(node).strip() and not isinstance(uncached(self.first), LLMGrader)

    def _readable(self, nodes: Sequence[NodeWithScore]) -> list[NodeWithScore]:
        return [node for node in nodes if not self._is_blank_to_first(node)]

    def _spread(self, nodes: Sequence[NodeWithScore], given: Sequence[Grade]) -> list[Grade]:
        """The first grader's grades, with one for each node that it was not shown."""
        grades = iter(given)
        return [_NO_TEXT if self._is_blank_to_first(node) else next(grades) for node in nodes]

    def _for_second(self, nodes: Sequence[NodeWithScore], is_unsure: bool) -> list[NodeWithScore]:
        sees = self.second.sees_images
        if is_unsure:
            return list(nodes) if sees else self._readable(nodes)
        return list(filter(has_image, nodes)) if sees and not self.first.sees_images else []

    def _settle(
        self,
        question: str,
        nodes: Sequence[NodeWithScore],
        firsts: list[Grade],
        asked: Sequence[NodeWithScore],
        seconds: list[Grade],
        is_unsure: bool,
    ) -> list[Grade]:
        """The grades of all `nodes`, given the second grader's of those that it was `asked` about."""
        by_node = dict(zip(map(id, asked), seconds, strict=True))
        grades, disputed = list(firsts), {}
        for place, node in enumerate(nodes):
            if (second := by_node.get(id(node))) is None:
                continue
            if SEEN in second.signals or firsts[place] is _NO_TEXT:
                grades[place] = replace(second, thresholds=second.thresholds or self.second.thresholds)
            elif is_unsure:
                disputed[place] = second
            else:
                grades[place] = replace(firsts[place], warning=_join_warnings(firsts[place].warning, second.warning))
        both = [firsts[place] for place in disputed], list(disputed.values())
        combined = self._combine_sets(question, [nodes[place] for place in disputed], *both)
        for place, grade in zip(disputed, combined, strict=True):
            grades[place] = grade
        return grades

    def _combine_sets(
        self, question: str, nodes: Sequence[NodeWithScore], firsts: list[Grade], seconds: list[Grade]
    ) -> list[Grade]:
        # A lexical grader rejects every paraphrase, so it is no second witness against one.
        if isinstance(uncached(self.second), LLMGrader) and not isinstance(uncached(self.first), LexicalGrader):
            rejected = [g.score is not None and g.score < (g.thresholds or self.thresholds).incorrect for g in firsts]
            seconds = _mark_down_unrelated(question, nodes, seconds, rejected, self.second.thresholds)
        return [self._combine(first, second) for first, second in zip(firsts, seconds, strict=True)]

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
        scale = grade.thresholds or self.thresholds
        # A grade with its own scale came from a nested cascade's second grader, to which the first's band is foreign.
        inherited = self.first.unsure if grade.thresholds is None else None
        inherited = inherited and (inherited[0], max(inherited[1], scale.correct))
        return self.unsure or inherited or (scale.incorrect, scale.correct)

    def _combine(self, first: Grade, second: Grade) -> Grade:
        if second.score is None:
            why = second.reason or "no reason given"
            if first.score is None:
                return Grade(None, f"first grader: {first.reason or 'no reason given'}; second grader: {why}")
            return replace(first, warning=_join_warnings(first.warning, f"{SECOND_FAILED}: {why}"))
        scale = second.thresholds or self.second.thresholds
        if first.is_makeshift:
            return replace(second, thresholds=scale)
        failed = f"The first grader could not grade: {first.reason}" if first.score is None else ""
        failed = "" if ABSTAINED in first.signals else failed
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


def _mark_down_unrelated(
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
        score=nearest_with_verdict((scale.incorrect + scale.correct) / 2, verdict, scale),
        reason=f"marked down from {grade.score:.2f}: {_UNRELATED}",
        picks=None,
        warning=f"The LLM's grade of a passage was marked down: {_UNRELATED}",
    )
