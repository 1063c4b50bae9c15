"""What the models overlook: whether the question's own years, editions and names are in the passage."""

import math
import re
from dataclasses import dataclass

from llama_index_crag.words import STOP_WORDS, content_words

_AUXILIARY = "is|are|was|were|do|does|did|can|could|should|will|would|has|have|had|may|must"
_OPENS_CLOSED = re.compile(rf"(?:{_AUXILIARY})\b(?! (?:you|u) (?:please |tell|say|know|explain|show|give))", re.I)
_CLOSED_CLAUSE = re.compile(rf"[:,.;-] (?:{_AUXILIARY})\b|\?$", re.I)
_QUESTION_WORD = re.compile(r"\b(?:who|whom|whose|what|which|when|where|why|how)\b", re.I)
# A number, with the word that it follows or is joined to: "season 9", "X200", "version 2.1".
_NUMBER = re.compile(r"(?:\b([^\W\d_]{1,30})[ -]?)?(?<![\d.,])(\d{1,12}(?:[.,]\d{1,6}){0,4})")
_YEAR = re.compile(r"(?:1\d|20)\d\d")
_YEARS = re.compile(r"\b((?:1\d|20)\d\d) ?(?:[-–/]+|to|and|until) ?(\d\d|\d{4})\b")
_SPELT = "one two three four five six seven eight nine ten eleven twelve"
_ORDINAL = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_ROMAN = "i ii iii iv v vi vii viii ix x xi xii"
_DIGITS = {word: str(n) for row in (_SPELT, _ORDINAL, _ROMAN) for n, word in enumerate(row.split(), 1)}
_WORD = re.compile(r"[^\W\d_]+")
_NAME = re.compile(r"(?<![.?!:] )(?<!^)\b[A-Z][^\W\d_]+")
_STEM = 5
_LONGEST_PERIOD = 30
_TYPICAL_LENGTH, _LONGEST = 5, 12


@dataclass(frozen=True)
class Asked:
    """What can be read off a question."""

    words: frozenset[str]
    names: frozenset[str]
    numbers: frozenset[tuple[str, str]]
    closed: bool
    """Whether yes or no answers it. An extractive reader rejects such questions, so it is not asked."""

    @classmethod
    def of(cls, question: str) -> "Asked":
        question = question.strip()
        closed = _OPENS_CLOSED.match(question) or (
            not _QUESTION_WORD.search(question) and _CLOSED_CLAUSE.search(question)
        )
        names = content_words(" ".join(_NAME.findall(question))) if not question.isupper() else []
        return cls(frozenset(content_words(question)), frozenset(names), _numbers(question), bool(closed))

    @property
    def length(self) -> float:
        """0 for a typical question. A match says more about a longer one, since it is harder to make by chance."""
        return math.log((min(len(self.words), _LONGEST) + 1) / _TYPICAL_LENGTH)

    def clues(self, text: str) -> dict[str, float]:
        """The share of the question's names that the text lacks, and whether it has a rival number."""
        held = set(content_words(text))
        stems = {word[:_STEM] for word in held}
        lacking = {word for word in self.names - held if word[:_STEM] not in stems}
        return {
            "missing_names": len(lacking) / max(len(self.names), 1),
            "conflict": float(self._conflicts(text)),
        }

    def _conflicts(self, text: str) -> bool:
        """Whether the text lacks a number of the question, and has another in its place: 2019, or season 8."""
        if not self.numbers:
            return False
        given = _numbers(text)
        held = {number for _, number in given} | _years_covered(text)
        held |= {_DIGITS[word] for word in _WORD.findall(text.lower()) if word in _DIGITS and word != "i"}
        labels = {label for label, _ in given if label}
        has_year = any(_YEAR.fullmatch(number) for number in held)
        return any(
            (has_year and _YEAR.fullmatch(number)) or label in labels
            for label, number in self.numbers
            if number not in held
        )


def _numbers(text: str) -> frozenset[tuple[str, str]]:
    pairs = _NUMBER.findall(text.lower())
    return frozenset(("" if len(w) > 1 and w in STOP_WORDS else w, n.replace(",", "").lstrip("0")) for w, n in pairs)


def _years_covered(text: str) -> set[str]:
    """ "2018-21" speaks of 2019 too."""
    periods = ((int(first), int(first[: 4 - len(last)] + last)) for first, last in _YEARS.findall(text))
    return {str(year) for first, last in periods if last - first <= _LONGEST_PERIOD for year in range(first, last + 1)}
