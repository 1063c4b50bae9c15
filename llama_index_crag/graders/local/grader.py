"""`LocalGrader`."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Self

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import Model, load
from llama_index_crag.encoder.providers import Provider
from llama_index_crag.encoder.spec import (
    CROSS_ENCODER,
    EMBEDDER,
    MULTILINGUAL_CROSS_ENCODER,
    READER,
    ModelSpec,
    Precision,
)
from llama_index_crag.graders.base import ABSTAINED, DOUBTED, Grade, Grader
from llama_index_crag.graders.local.clues import Asked
from llama_index_crag.graders.local.echoes import Echo
from llama_index_crag.graders.local.gist import Gist
from llama_index_crag.graders.local.reading import read
from llama_index_crag.graders.local.reasons import reason_for
from llama_index_crag.graders.local.rewording import reworded
from llama_index_crag.graders.local.scoring import Weights, shipped
from llama_index_crag.graders.local.signals import findings
from llama_index_crag.graders.local.subjects import grade_subjects
from llama_index_crag.graders.local.wording import wording_of
from llama_index_crag.graders.local.worth import adjusted, worth_of
from llama_index_crag.language import is_english_question, unreadable
from llama_index_crag.nodes import text_of, title_of
from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds

ModelName = str | os.PathLike[str]

_NOT_ENGLISH = "the local models read only English; use LocalGrader.multilingual(), or let an LLM grade"
_ECHO_CEILING = 0.3


class LocalGrader(Grader):
    """Grades with a cross-encoder, and has an extractive reader look for the answer in the best window.

    Args:
        cross_encoder, reader: each a Hugging Face name, a folder or an ONNX file, loaded at first use and shared by
            the whole process. `reader=None` grades with the cross-encoder alone.
        embedder: likewise; a second opinion on messages, keywords and paraphrases. "auto" is the default embedder
            beside the default cross-encoder and reader, whose blind spots it covers, and else none.
        precision: "int8" or "float32".
        providers: ONNX Runtime execution providers, each a name or `(name, options)`.
        thresholds: by default those fitted with the shipped weights.
    """

    # Not the Ambiguous band: a second opinion changes most where the score is near the Correct threshold.
    unsure: tuple[float, float] = (0.3, 0.69)

    def __init__(
        self,
        cross_encoder: ModelName = CROSS_ENCODER,
        reader: ModelName | None = READER,
        *,
        embedder: ModelName | Literal["auto"] | None = "auto",
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
        thresholds: Thresholds | None = None,
    ) -> None:
        if embedder == "auto":
            embedder = EMBEDDER if (cross_encoder, reader) == (CROSS_ENCODER, READER) else None
        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision, providers)
        self.reader = None if reader is None else ModelSpec.of(reader, "answer", precision, providers)
        self.embedder = None if embedder is None else ModelSpec.of(embedder, "embedding", precision, providers)
        fitted = shipped()["small" if reader is None else "default"]
        self.weights = Weights(fitted["weights"])
        self.thresholds = thresholds or Thresholds(fitted["correct"], fitted["incorrect"])

    @classmethod
    def small(cls, **options: Any) -> Self:
        """The cross-encoder alone: a fifth of the download, and more easily fooled by a near miss."""
        return cls(reader=None, **options)

    @classmethod
    def multilingual(cls, **options: Any) -> Self:
        """A multilingual cross-encoder alone."""
        return cls(MULTILINGUAL_CROSS_ENCODER, reader=None, **options)

    @property
    def models(self) -> list[ModelSpec]:
        return [spec for spec in (self.cross_encoder, self.reader, self.embedder) if spec]

    def _version_parts(self) -> object:
        return [model.fingerprint for model in load(*self.models)], dict(self.weights.values)

    def __repr__(self) -> str:
        reader, embedder = (spec and spec.source for spec in (self.reader, self.embedder))
        return f"LocalGrader({self.cross_encoder.source!r}, reader={reader!r}, embedder={embedder!r})"

    def warmup(self) -> None:
        """Download, convert and load the models now. Raises ModelError."""
        load(*self.models, retry=True)

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        if not nodes:
            return []
        cross_encoder, reader, embedder = self._load()
        texts = [text_of(node) for node in nodes]
        foreign = unreadable(question, texts)
        if cross_encoder.multilingual:
            reader = None if any(foreign) and reader and not reader.multilingual else reader
            foreign = [False] * len(nodes)
        readable = [node for node, skip in zip(nodes, foreign, strict=True) if not skip]
        grades = iter(self._grade(question, readable, cross_encoder, reader, embedder) if readable else ())
        return [Grade(None, _NOT_ENGLISH, signals={ABSTAINED: 1.0}) if skip else next(grades) for skip in foreign]

    def _load(self) -> tuple[Model, Model | None, Model | None]:
        """All at once, so that no later question starts a download."""
        loaded = iter(load(*self.models))
        return next(loaded), next(loaded) if self.reader else None, next(loaded) if self.embedder else None

    def _grade(
        self, question: str, nodes: Sequence[NodeWithScore], model: Model, reader: Model | None, embedder: Model | None
    ) -> list[Grade]:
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
            return grade_subjects(model, request.subjects, passages, limits, self.thresholds)

        weights = self.weights if reader or not self.reader else Weights(shipped()["small"]["weights"])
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
                score = min(weights.score(signals), _ECHO_CEILING, self.thresholds.correct * 0.999)
                grades.append(Grade(score, "repeats the question, with no clear answer", strip_scores=worth[i]))
                continue
            reason = reason_for(signals, passage.text[slice(*span)] if span else "")
            grades.append(Grade(weights.score(signals), reason, answer=span, signals=signals, strip_scores=worth[i]))
        return grades
