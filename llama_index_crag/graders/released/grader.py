"""Grading with a cross-encoder, an extractive reader and rules."""

from collections.abc import Sequence

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import Model, load
from llama_index_crag.encoder.spec import (
    ModelSpec,
)
from llama_index_crag.graders.base import DOUBTED, Grade
from llama_index_crag.graders.local import scoring
from llama_index_crag.graders.local.grading import NOT_ENGLISH
from llama_index_crag.graders.released.clues import Asked
from llama_index_crag.graders.released.echoes import Echo
from llama_index_crag.graders.released.gist import Gist
from llama_index_crag.graders.released.reading import read
from llama_index_crag.graders.released.reasons import reason_for
from llama_index_crag.graders.released.rewording import reworded
from llama_index_crag.graders.released.scoring import Weights, shipped
from llama_index_crag.graders.released.signals import findings
from llama_index_crag.graders.released.subjects import grade_subjects
from llama_index_crag.graders.released.wording import wording_of
from llama_index_crag.graders.released.worth import adjusted, worth_of
from llama_index_crag.language import is_english_question, unreadable
from llama_index_crag.nodes import text_of, title_of
from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds

_ECHO_CEILING = 0.3


class ReaderGrading:
    """Grades with a cross-encoder, and has an extractive reader look for the answer in the best window."""

    # Not the Ambiguous band: a second opinion changes most where the score is near the Correct threshold.
    unsure = (0.3, 0.69)

    def __init__(self, cross_encoder: ModelSpec, reader: ModelSpec | None, embedder: ModelSpec | None) -> None:
        self.cross_encoder, self.reader, self.embedder = cross_encoder, reader, embedder
        self.models = [spec for spec in (cross_encoder, reader, embedder) if spec]
        fitted = shipped()["small" if reader is None else "default"]
        self.weights = Weights(fitted["weights"], Thresholds(fitted["correct"], fitted["incorrect"]))

    def grade(self, question: str, nodes: Sequence[NodeWithScore], given: scoring.Weights) -> list[Grade]:
        cross_encoder, reader, embedder = self._load()
        texts = [text_of(node) for node in nodes]
        foreign = unreadable(question, texts)
        if cross_encoder.multilingual:
            reader = None if any(foreign) and reader and not reader.multilingual else reader
            foreign = [False] * len(nodes)
        readable = [node for node, skip in zip(nodes, foreign, strict=True) if not skip]
        grades = iter(
            self._grade(question, readable, Weights(given.values, given.scale), cross_encoder, reader, embedder)
            if readable
            else ()
        )
        return [NOT_ENGLISH if skip else next(grades) for skip in foreign]

    def _load(self) -> tuple[Model, Model | None, Model | None]:
        """All at once, so that no later question starts a download."""
        loaded = iter(load(*self.models))
        return next(loaded), next(loaded) if self.reader else None, next(loaded) if self.embedder else None

    def _grade(
        self,
        question: str,
        nodes: Sequence[NodeWithScore],
        weights: Weights,
        model: Model,
        reader: Model | None,
        embedder: Model | None,
    ) -> list[Grade]:
        scale = weights.scale
        passages = [Passage(text_of(node), title_of(node)) for node in nodes]
        asked, request = Asked.of(question), read_request(question)
        echoes = [Echo.of(question, passage.text) for passage in passages]
        clues = [
            asked.clues(f"{passage.title}\n{echo.rest}", node.node.metadata)
            for passage, echo, node in zip(passages, echoes, nodes, strict=True)
        ]
        if request.kind is RequestKind.BROAD and request.subjects:
            limits = [
                0 if echo.hollow else 1 if row["conflict"] else 2 for echo, row in zip(echoes, clues, strict=True)
            ]
            return grade_subjects(model, request.subjects, passages, limits, scale)

        weights = weights if reader or not self.reader else Weights(shipped()["small"]["weights"])
        handicaps = [weights.handicap(row) + echo.handicap for row, echo in zip(clues, echoes, strict=True)]
        reading = read(question, passages, handicaps, model, None if asked.closed else reader)
        rivals = {i for i, row in enumerate(clues) if row["conflict"] and not asked.closed}
        embedder = embedder if is_english_question(question) else None
        gist = Gist.of(embedder, question, wording_of(question), list(reading.windows))
        found = findings(asked, reading, [row | gist.signals(i, row) for i, row in enumerate(clues)], weights)
        worth = adjusted(worth_of(asked, reading, passages, rivals), found, gist, weights)
        doubted = reworded(embedder, question, reading, found, weights) if embedder else set()
        grades = []
        for i, (passage, echo) in enumerate(zip(passages, echoes, strict=True)):
            if echo.hollow or i not in found:
                reason = "only repeats the question" if echo.hollow else "no words"
                grades.append(Grade(0.0, reason, strip_scores=(0.0,) * len(worth[i])))
                continue
            signals, span = found[i].signals, found[i].answer
            if i in doubted:
                signals = {**signals, DOUBTED: 1.0}
            if echo.found and not echo.is_answered(question, found[i], model):
                score = min(weights.score(signals), _ECHO_CEILING, scale.correct * 0.999)
                grades.append(Grade(score, "repeats the question, with no clear answer", strip_scores=worth[i]))
                continue
            reason = reason_for(signals, passage.text[slice(*span)] if span else "")
            grades.append(Grade(weights.score(signals), reason, answer=span, signals=signals, strip_scores=worth[i]))
        return grades
