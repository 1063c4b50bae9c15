"""The funnel of models: the embedder reads every window, the cross-encoder a few, and the judge two."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from llama_index_crag.encoder.checkpoint import Floats
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.pairs import Text, both_ends, relevance
from llama_index_crag.encoder.vectors import vectors
from llama_index_crag.graders.local.judge import ask_judge
from llama_index_crag.graders.local.windows import Window
from llama_index_crag.words import content_words

_MOST_SIMILAR = 6
_MOST_WORDS_SHARED = 2
"""The embedder overlooks codes and rare names, so the cross-encoder also reads the best windows by shared words."""
_JUDGED = 2
_SIMILARITY_IN_LOGITS = 15.0
_RIVAL_HANDICAP = 3.0
_ON_TOPIC_RELEVANCE = 0.0
_OFF_TOPIC_SIMILARITY, _OFF_TOPIC_RELEVANCE = 0.2, -10.0
_LONGEST_QUESTION = 2000


@dataclass(frozen=True)
class Reading:
    """What the models made of one window. A model that did not read it leaves None."""

    window: Window
    similarity: float | None
    """The cosine between the window and the question."""
    relevance: float
    """The cross-encoder's logit. A window that it did not read gets the lowest of those that it did."""
    promise: float
    """Relevance and similarity together, in logits. It ranks the windows for the judge and for trimming."""
    judge: float | None
    """The judge's logit that the window answers."""

    @property
    def is_on_topic(self) -> bool:
        return self.relevance > _ON_TOPIC_RELEVANCE

    @property
    def is_off_topic(self) -> bool:
        """Plainly so: both the embedder and the cross-encoder put it as low as an unrelated text."""
        is_dissimilar = self.similarity is not None and self.similarity < _OFF_TOPIC_SIMILARITY
        return is_dissimilar and self.relevance < _OFF_TOPIC_RELEVANCE


class Funnel:
    """Reads the windows of one set of nodes, for a question or for each of its parts."""

    def __init__(
        self, windows: Sequence[Window], cross_encoder: Model, embedder: Model | None, judge: Model | None
    ) -> None:
        self._windows, self._cross_encoder, self._embedder, self._judge = windows, cross_encoder, embedder, judge
        self._vectors = np.array(vectors(embedder, [window.text for window in windows])) if embedder else None
        self._words = [frozenset(content_words(window.text)) for window in windows]
        self._matches: dict[str, tuple[Floats | None, Floats]] = {}

    def read(
        self, question: str, rivals: Container[int], *, whole: str = "", is_subject: bool = False
    ) -> list[Reading]:
        """A reading of each window, the most promising first. `rivals` are nodes about another year or edition.

        A part such as "and is it paid?" names no topic, so a window matches it at least as well as the `whole`.
        """
        similarities, relevances = self._match(question)
        promise = relevances - _RIVAL_HANDICAP * np.array([window.node in rivals for window in self._windows])
        if similarities is not None:
            promise = promise + _SIMILARITY_IN_LOGITS * similarities
        ranked = np.argsort(-promise, kind="stable").tolist()
        if whole:
            similarities_of_whole, relevances_of_whole = self._match(whole)
            relevances = np.maximum(relevances, relevances_of_whole)
            if similarities is not None and similarities_of_whole is not None:
                similarities = np.maximum(similarities, similarities_of_whole)
        margins: dict[int, float] = {}
        if self._judge:
            texts = [self._windows[i].text for i in ranked[:_JUDGED]]
            margins = dict(zip(ranked, ask_judge(self._judge, question, texts, is_subject=is_subject), strict=False))
        return [
            Reading(
                self._windows[i],
                None if similarities is None else float(similarities[i]),
                float(relevances[i]),
                float(promise[i]),
                margins.get(i),
            )
            for i in ranked
        ]

    def _match(self, question: str) -> tuple[Floats | None, Floats]:
        """Each window's similarity and relevance."""
        if question not in self._matches:
            similarities = self._similarities(question)
            self._matches[question] = similarities, self._relevances(question, similarities)
        return self._matches[question]

    def _similarities(self, question: str) -> Floats | None:
        if self._embedder is None or self._vectors is None:
            return None
        similarities: Floats = self._vectors @ vectors(self._embedder, [both_ends(question, _LONGEST_QUESTION)])[0]
        return similarities

    def _relevances(self, question: str, similarities: Floats | None) -> Floats:
        read = list(range(len(self._windows)))
        if similarities is not None:
            nearest = np.argsort(-similarities, kind="stable")[:_MOST_SIMILAR].tolist()
            read = sorted({*nearest, *self._sharing_most_words(question)})
        logits = relevance(self._cross_encoder, question, [Text(self._windows[i].text) for i in read])()
        relevances = np.full(len(self._windows), min(logits), np.float32)
        relevances[read] = logits
        return relevances

    def _sharing_most_words(self, question: str) -> list[int]:
        """A word counts for less, the more windows hold it."""
        asked = frozenset(content_words(question))
        shared = [sorted(asked & words) for words in self._words]
        counts = Counter(word for words in shared for word in words)
        weights = {i: sum(1 / counts[word] for word in words) for i, words in enumerate(shared) if words}
        return sorted(weights, key=lambda i: -weights[i])[:_MOST_WORDS_SHARED]
