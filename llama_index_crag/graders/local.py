"""The default grader: two small models on the CPU."""

import os
from collections.abc import Sequence

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import Model, load
from llama_index_crag.encoder.pairs import Answer, Text, answers, relevance
from llama_index_crag.encoder.spec import CROSS_ENCODER, READER, ModelSpec, Precision
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.local_score import fact_score, strip_score, subject_score, to_score, within_reach
from llama_index_crag.nodes import text_of, title_of
from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds
from llama_index_crag.words import content_words

_MAX_SUBJECTS = 8
_MAX_QUOTE = 60


class LocalGrader(Grader):
    """Grades with a cross-encoder, and has an extractive reader look for the answer in the `read_top` best nodes.

    Each model is a Hugging Face name or a folder. It is loaded at first use, and shared by the whole process.
    A broad request ("tell me about X") is graded on relevance to its subjects alone.
    """

    thresholds = Thresholds(correct=0.7, incorrect=0.3)
    # Wider than the Ambiguous band: the best of several on-topic nodes scores high even when none answers.
    unsure = (0.3, to_score(7))

    def __init__(
        self,
        cross_encoder: str | os.PathLike[str] = CROSS_ENCODER,
        reader: str | os.PathLike[str] = READER,
        *,
        read_top: int = 3,
        precision: Precision = "int8",
        thresholds: Thresholds | None = None,
    ) -> None:
        if not isinstance(read_top, int) or read_top < 1:
            raise ValueError(f"read_top is a whole number of at least 1; got {read_top!r}.")
        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision)
        self.reader = ModelSpec.of(reader, "answer", precision)
        self.read_top = read_top
        if thresholds is not None:
            self.thresholds = thresholds

    def __repr__(self) -> str:
        return f"LocalGrader(cross_encoder={self.cross_encoder.source!r}, reader={self.reader.source!r})"

    def warmup(self) -> None:
        """Download, convert and load both models now. Raises ModelError."""
        load(self.cross_encoder, self.reader, retry=True)

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        if not nodes:
            return []
        texts = [Text(text_of(node), title_of(node)) for node in nodes]
        cross_encoder, reader = load(self.cross_encoder, self.reader)
        request = read_request(question)
        if request.kind is RequestKind.BROAD and request.subjects:
            return self._grade_subjects(cross_encoder, request.subjects[:_MAX_SUBJECTS], texts)
        logits = relevance(cross_encoder, question, texts)
        best = sorted(range(len(texts)), key=lambda i: -logits[i])[: self.read_top]
        read = dict(zip(best, answers(reader, question, [texts[i] for i in best]), strict=True))
        return [_fact_grade(text, logits[i], read.get(i)) for i, text in enumerate(texts)]

    def _grade_subjects(self, model: Model, subjects: Sequence[str], texts: Sequence[Text]) -> list[Grade]:
        words = [set(content_words(f"{text.title} {text.body}")) for text in texts]
        logits = {subject: relevance(model, subject, texts) for subject in subjects}
        scores = {
            subject: [subject_score(logit, _mentions(subject, held)) for logit, held in zip(row, words, strict=True)]
            for subject, row in logits.items()
        }
        low, high = self.thresholds.incorrect, self.thresholds.correct
        missing = [subject for subject in scores if max(scores[subject]) < low]
        grades = []
        for i in range(len(texts)):
            score, subject = max((row[i], subject) for subject, row in scores.items())
            reason = f"{'about' if score >= high else 'touches on' if score >= low else 'not about'} {_quote(subject)}"
            if missing and score >= low:
                score = min(score, (low + high) / 2)
                reason += f", but no node covers {_quote(missing[0])}"
            grades.append(Grade(score, reason, signals={"relevance": logits[subject][i]}))
        return grades

    def score_strips(self, question: str, passages: Sequence[Passage]) -> list[list[float]]:
        """Score strips against the best of them. Those of a passage far below the best passage get 0, unread."""
        top = max((p.signals["relevance"] for p in passages if "relevance" in p.signals), default=0.0)
        wanted = [within_reach(passage.signals.get("relevance", top), top) for passage in passages]
        texts = [
            Text(passage.text[start:end], passage.title)
            for passage, read in zip(passages, wanted, strict=True)
            for start, end in (passage.strips if read else ())
        ]
        logits = relevance(load(self.cross_encoder)[0], question, texts) if texts else []
        best = max(logits, default=0.0)
        scores = (strip_score(logit, best) for logit in logits)
        return [[next(scores) if read else 0.0 for _ in p.strips] for p, read in zip(passages, wanted, strict=True)]


def _fact_grade(text: Text, logit: float, answer: Answer | None) -> Grade:
    signals = {"relevance": logit} | ({"answer": answer.margin} if answer else {})
    reason = "on topic" if logit >= 0 else "loosely related" if logit >= -5 else "off topic"
    span = answer.span if answer and answer.margin > 0 else None
    if answer is None:
        reason += "; other nodes are closer"
    elif answer.margin > 0:
        reason += f"; likely answer {_quote(text.body[slice(*span)] if span else text.title)}"
    else:
        reason += "; no explicit answer found"
    return Grade(fact_score(signals), reason, answer=span, signals=signals)


def _mentions(subject: str, words: set[str]) -> bool:
    wanted = set(content_words(subject))
    return bool(wanted) and wanted <= words


def _quote(text: str) -> str:
    line = " ".join(text.split()).rstrip(".,;:")
    return f'"{line[:_MAX_QUOTE]}..."' if len(line) > _MAX_QUOTE else f'"{line}"'
