"""`LocalGrader`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from llama_index.core.schema import MetadataMode, NodeWithScore

from llama_index_crag.encoder.model import Model, load
from llama_index_crag.encoder.providers import Provider
from llama_index_crag.encoder.spec import CROSS_ENCODER, MULTILINGUAL_CROSS_ENCODER, READER, ModelSpec, Precision
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.echo import without_echo
from llama_index_crag.graders.local.clues import Asked
from llama_index_crag.graders.local.reading import read
from llama_index_crag.graders.local.reasons import reason_for
from llama_index_crag.graders.local.scoring import Weights, shipped
from llama_index_crag.graders.local.signals import Finding, findings
from llama_index_crag.graders.local.subjects import grade_subjects
from llama_index_crag.graders.local.worth import worth_of
from llama_index_crag.language import unreadable
from llama_index_crag.nodes import text_of, title_of
from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds

ModelName = str | os.PathLike[str]

_NOT_ENGLISH = "the local models read only English; use LocalGrader.multilingual(), or give an LLM with llm="
_ECHO = "only repeats the question"
_ECHO_CEILING = 0.3
_ECHO_HANDICAP = 10.0
_YES_OR_NO = re.compile(r"^\W*(?:a(?:nswer)?\W+)?(?:yes|no)\b", re.IGNORECASE)
_MAX_METADATA = 2000


class LocalGrader(Grader):
    """Grades with a cross-encoder, and has an extractive reader look for the answer in the best window.

    Args:
        cross_encoder, reader: each a Hugging Face name, a folder or an ONNX file, loaded at first use and shared by
            the whole process. `reader=None` grades with the cross-encoder alone.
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
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
        thresholds: Thresholds | None = None,
    ) -> None:
        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision, providers)
        self.reader = None if reader is None else ModelSpec.of(reader, "answer", precision, providers)
        fitted = shipped()["small" if reader is None else "default"]
        self.weights = Weights(fitted["weights"])
        self.thresholds = thresholds or Thresholds(fitted["correct"], fitted["incorrect"])
        if thresholds is not None:
            self.unsure = (thresholds.incorrect, max(thresholds.correct, self.unsure[1]))

    @classmethod
    def small(cls, **options: Any) -> Self:
        """The cross-encoder alone: a fifth of the download, and more easily fooled by a near miss."""
        return cls(reader=None, **options)

    @classmethod
    def multilingual(cls, **options: Any) -> Self:
        """A multilingual cross-encoder alone."""
        return cls(MULTILINGUAL_CROSS_ENCODER, reader=None, **options)

    def __repr__(self) -> str:
        return f"LocalGrader({self.cross_encoder.source!r}, reader={self.reader and self.reader.source!r})"

    def warmup(self) -> None:
        """Download, convert and load the models now. Raises ModelError."""
        self._load(retry=True)

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        if not nodes:
            return []
        cross_encoder, reader = self._load()
        texts = [text_of(node) for node in nodes]
        foreign = unreadable(question, texts)
        if cross_encoder.multilingual:
            reader = None if any(foreign) and reader and not reader.multilingual else reader
            foreign = [False] * len(nodes)
        readable = [node for node, skip in zip(nodes, foreign, strict=True) if not skip]
        grades = iter(self._grade(question, readable, cross_encoder, reader) if readable else ())
        return [Grade(None, _NOT_ENGLISH) if skip else next(grades) for skip in foreign]

    def _load(self, retry: bool = False) -> tuple[Model, Model | None]:
        cross_encoder, *reader = load(*filter(None, [self.cross_encoder, self.reader]), retry=retry)
        return cross_encoder, reader[0] if reader else None

    def _grade(self, question: str, nodes: Sequence[NodeWithScore], model: Model, reader: Model | None) -> list[Grade]:
        passages = [Passage(text_of(node), title_of(node)) for node in nodes]
        request = read_request(question)
        if request.kind is RequestKind.BROAD and request.subjects:
            return grade_subjects(model, request.subjects, passages, self.thresholds)

        asked = Asked.of(question)
        weights = self.weights if reader or not self.reader else Weights(shipped()["small"]["weights"])
        rests = [without_echo(question, passage.text) for passage in passages]
        # A report's year or a product's name is often only in the metadata.
        metadata = [node.node.get_metadata_str(MetadataMode.ALL)[:_MAX_METADATA] for node in nodes]
        clues = [asked.clues(f"{shown}\n{rest}") for shown, rest in zip(metadata, rests, strict=True)]
        hollow = [rest != p.text and not re.search(r"\w", rest) for p, rest in zip(passages, rests, strict=True)]
        handicaps = [weights.handicap(row) + _ECHO_HANDICAP * empty for row, empty in zip(clues, hollow, strict=True)]

        reading = read(question, passages, handicaps, model, None if asked.closed else reader)
        found, worth = findings(asked, reading, clues, weights), worth_of(asked, reading, passages)
        grades = []
        for i, passage in enumerate(passages):
            if hollow[i] or i not in found:
                grades.append(Grade(0.0, _ECHO if hollow[i] else "no words", strip_scores=(0.0,) * len(worth[i])))
                continue
            signals, span = found[i].signals, found[i].answer
            reason = reason_for(signals, passage.text[slice(*span)] if span else "")
            grade = Grade(weights.score(signals), reason, answer=span, signals=signals, strip_scores=worth[i])
            grades.append(grade if rests[i] == passage.text else _echoing(grade, found[i], passage.text, rests[i]))
        return grades


def _echoing(grade: Grade, finding: Finding, text: str, rest: str) -> Grade:
    """A passage that repeats the question is an FAQ entry if an answer follows, and else at best Ambiguous."""
    after = next(i for i, (a, b) in enumerate(zip(text, rest, strict=True)) if a != b)
    if (finding.answer and rest[slice(*finding.answer)].strip()) or _YES_OR_NO.match(rest[after:]):
        return grade
    reason = "repeats the question, with no clear answer"
    return replace(grade, score=min(grade.score or 0.0, _ECHO_CEILING), reason=reason, answer=None, signals={})
