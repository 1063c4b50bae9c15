"""Grading by the vote of several graders."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from llama_index_crag.graders.base import Grade, Grader, Pair, WrappingGrader, ask_many
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.options import checked
from llama_index_crag.verdict import Verdict, nearest_with_verdict, rescale


class EnsembleGrader(WrappingGrader):
    """Has several graders vote on each node.

    The members run at the same time, and each votes by its own thresholds. A node is Correct or Incorrect if a quorum
    votes so, and otherwise Ambiguous. With fewer votes than the quorum, it is "could not grade".

    Args:
        graders: Two or more graders. The first one scores the strips.
        quorum: How many votes carry a verdict, from 1 to the number of graders. None is a majority.
    """

    thresholds = Grader.thresholds
    """The scale on which the result of a vote is placed. It is not that of any member."""

    @checked
    def __init__(self, graders: Sequence[Grader], quorum: int | None = None) -> None:
        if len(graders) < 2:
            raise ValueError(f"An ensemble needs at least two graders; got {len(graders)}.")
        self.graders = tuple(graders)
        self.quorum = len(graders) // 2 + 1 if quorum is None else quorum
        if not 1 <= self.quorum <= len(graders):
            raise ValueError(f"quorum must be from 1 to {len(graders)}, the number of graders; got {quorum}.")

    def _wrapped(self) -> Sequence[Grader]:
        return self.graders

    def _version_parts(self) -> object:
        return [grader.version for grader in self.graders], self.quorum

    def __repr__(self) -> str:
        return f"EnsembleGrader({list(self.graders)!r}, quorum={self.quorum})"

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: give each member the whole batch, and count the votes on each node of each pair."""
        asks = [partial(ask_many, calls, grader, pairs) for grader in self.graders]
        by_member = await calls.gather(asks, len(asks))
        by_pair = zip(*by_member, strict=True)
        return [[self._vote(grades) for grades in zip(*rows, strict=True)] for rows in by_pair]

    def _vote(self, grades: Sequence[Grade]) -> Grade:
        """The grade of one node, given each member's."""
        votes: Counter[Verdict] = Counter()
        scores = []
        helpful = []
        said = []
        abstained = []
        for grader, grade in zip(self.graders, grades, strict=True):
            name = type(grader).__name__
            if grade.score is None or grade.is_makeshift:
                abstained.append(f"{name} abstained: {grade.reason}")
                continue
            scale = grade.thresholds or grader.thresholds
            vote = scale.verdict(grade.score)
            votes[vote] += 1
            scores.append(rescale(grade.score, scale, self.thresholds))
            said.append(f"{name} {vote}")
            if vote is not Verdict.INCORRECT:
                helpful.append(grade)
        if len(scores) < self.quorum:
            return Grade(None, f"too few votes for the quorum of {self.quorum}; {'; '.join(abstained)}")
        makeshift = sum(grade.is_makeshift for grade in grades)
        if makeshift and votes[Verdict.CORRECT] + makeshift >= self.quorum > votes[Verdict.CORRECT]:
            del votes[Verdict.INCORRECT]  # With time to read, the others might have saved the node.
        carried = [verdict for verdict in (Verdict.CORRECT, Verdict.INCORRECT) if votes[verdict] >= self.quorum]
        verdict = carried[0] if len(carried) == 1 else Verdict.AMBIGUOUS
        if verdict is Verdict.INCORRECT:
            helpful = []
        # The earlier a member, the more its signals count.
        signals = ChainMap(*(dict(grade.signals) for grade in grades if not grade.is_makeshift))
        return Grade(
            nearest_with_verdict(fmean(scores), verdict, self.thresholds),
            f"{'quorum' if len(carried) == 1 else 'split'}: {', '.join(said)}",
            picks=next((grade.picks for grade in helpful if grade.picks), None),
            strip_scores=next((grade.strip_scores for grade in grades if grade.strip_scores), None),
            answer=next((grade.answer for grade in helpful if grade.answer), None),
            warning="; ".join(abstained + [grade.warning for grade in grades if grade.warning]),
            signals=dict(signals),
        )
