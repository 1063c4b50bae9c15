"""What every grader is."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llama_index.core.schema import NodeWithScore

from llama_index_crag import threads
from llama_index_crag.calls import AWAITING, BLOCKING, finish
from llama_index_crag.graders.versions import RULES
from llama_index_crag.nodes import Span
from llama_index_crag.stores.base import digest
from llama_index_crag.strips import Passage, score_by_overlap
from llama_index_crag.verdict import Thresholds

Pair = tuple[str, Sequence[NodeWithScore]]
"""A question and the nodes retrieved for it."""
ABSTAINED = "abstained"
"""A signal on "could not grade": nothing failed, the node is only beyond this grader. A cascade hands it on quietly."""
DOUBTED = "doubted"
"""A signal on a low score that the grader does not trust. A cascade without a band of its own asks its second."""


@dataclass(frozen=True)
class Grade:
    """How well one node answers the question: a score from 0 to 1, or None for "could not grade"."""

    score: float | None
    reason: str = ""
    picks: tuple[Span, ...] | None = field(default=None, kw_only=True)
    """The text to keep, where the grader chose it while grading. None leaves the choice to `score_strips`."""
    strip_scores: tuple[float, ...] | None = field(default=None, kw_only=True, repr=False)
    """What `score_strips` would give for this node, where the grader worked it out while grading."""
    answer: Span | None = field(default=None, kw_only=True)
    """Where the grader saw the answer. The strips that it touches are kept."""
    thresholds: Thresholds | None = field(default=None, kw_only=True)
    """The score's scale where that is not the returning grader's own, as when a cascade's second grader gave it."""
    warning: str = field(default="", kw_only=True)
    """Something that went wrong while this grade still stands. It is logged and listed in `Correction.warnings`."""
    signals: Mapping[str, float] = field(default_factory=dict, kw_only=True, hash=False, repr=False)
    """The raw numbers behind the score, by name."""

    def __post_init__(self) -> None:
        if self.score is not None:
            if not 0 <= self.score <= 1:
                raise ValueError(f"A grade's score is from 0 to 1, or None for 'could not grade'; got {self.score}.")
            object.__setattr__(self, "score", float(self.score))


class Grader(ABC):
    """Judges whether nodes answer a question. Subclass it and write `grade`, nothing more."""

    thresholds: Thresholds = Thresholds(correct=0.7, incorrect=0.3)
    unsure: tuple[float, float] | None = None
    """Best scores in `[low, high)` on which a cascade asks its second grader. None means the Ambiguous band."""

    @property
    def version(self) -> str:
        """Keys cached grades: it changes when grades may, and is the same on every machine. It may load models.

        For a grader of your own it covers the class and the thresholds. Set it if other settings change the grades.
        """
        if "version" in vars(self):
            return str(vars(self)["version"])
        kind = type(self)
        return f"{kind.__name__}-{digest(kind.__module__, RULES, self.thresholds, self._version_parts())}"

    @version.setter
    def version(self, version: str) -> None:
        vars(self)["version"] = version

    def _version_parts(self) -> object:
        return None

    @abstractmethod
    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Return one grade for each node, in order. Called once for a set of nodes, possibly from several threads."""

    async def agrade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """`grade` for async callers; by default it runs in a thread."""
        return await threads.run(lambda: self.grade(question, nodes))

    def grade_many(self, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Each pair's grades, for offline batches. By default a few are graded at a time, and identical ones once."""
        from llama_index_crag.graders.asking import ask_each

        return finish(ask_each(BLOCKING, self, pairs))

    async def agrade_many(self, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """`grade_many` for async callers; a subclass's own `grade_many` runs in a thread."""
        from llama_index_crag.graders.asking import ask_each

        if type(self).grade_many is not Grader.grade_many:
            return await asyncio.to_thread(self.grade_many, pairs)
        return await ask_each(AWAITING, self, pairs)

    def score_strips(self, question: str, passages: Sequence[Passage]) -> list[list[float]]:
        """Score each strip of each passage from 0 to 1. Those at 0.5 or more are kept; a budget cuts the lowest."""
        return score_by_overlap(question, passages)

    def warmup(self) -> None:  # noqa: B027
        """Download and load whatever the first `grade` would."""
