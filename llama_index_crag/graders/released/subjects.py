"""Grading a broad request, such as "compare A with B", on relevance to its subjects."""

from collections.abc import Sequence

from llama_index_crag.encoder.model import Model
from llama_index_crag.graders.base import Grade
from llama_index_crag.graders.released.reading import read
from llama_index_crag.graders.released.reasons import quote
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds
from llama_index_crag.words import content_words

_MAX_SUBJECTS = 8
_ABOUT, _TOUCHES = -2.0, -6.0
"""The cross-encoder gives a bare subject lower logits than a question."""


def grade_subjects(
    model: Model, subjects: Sequence[str], passages: Sequence[Passage], limits: Sequence[int], scale: Thresholds
) -> list[Grade]:
    """Each passage gets the rank of a verdict, at most its limit. Its score is the middle of that verdict's band."""
    middle = min((scale.incorrect + scale.correct) / 2, scale.correct * 0.999)
    scores = (scale.incorrect / 2, middle, (scale.correct + 1) / 2)
    ranks = {s: list(map(min, _ranks(model, s, passages), limits)) for s in subjects[:_MAX_SUBJECTS]}
    missing = [subject for subject, row in ranks.items() if not any(row)]
    grades = []
    for i in range(len(passages)):
        rank, subject = max((row[i], subject) for subject, row in ranks.items())
        reason = f"{('not about', 'touches on', 'about')[rank]} {quote(subject)}"
        if missing and rank:
            rank, reason = 1, f"{reason}, but no node covers {quote(missing[0])}"
        grades.append(Grade(scores[rank], reason))
    return grades


def _ranks(model: Model, subject: str, passages: Sequence[Passage]) -> list[int]:
    wanted = set(content_words(subject))
    ranks = [2 * bool(wanted and wanted.issubset(content_words(f"{p.title} {p.text}"))) for p in passages]
    reading = read(subject, passages, [0.0] * len(passages), model, None)
    for window in reading.windows:
        logit = reading.relevance(window)
        ranks[window.owner] = max(ranks[window.owner], (logit >= _TOUCHES) + (logit >= _ABOUT))
    return ranks
