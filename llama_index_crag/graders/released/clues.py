"""What the models overlook: whether the question's own years, editions and names are in the passage."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from llama_index_crag.language import is_english_question
from llama_index_crag.words import STOP_WORDS, content_words

_AUXILIARY = "is|are|was|were|do|does|did|can|could|should|will|would|has|have|had|may|must"
_OPENS_CLOSED = re.compile(rf"(?:{_AUXILIARY})\b(?! (?:you|u) (?:please |tell|say|know|explain|show|give))", re.I)
_CLOSED_CLAUSE = re.compile(rf"[:,.;-] (?:{_AUXILIARY})\b|^(?:\S+ ){{3}}.*\?$", re.I)
QUESTION_WORD = re.compile(r"\b(?:who|whom|whose|what|which|when|where|why|how)\b", re.I)
# A number, with the word that it follows or is joined to: "season 9", "X200", "version 2.1".
_NUMBER = re.compile(r"(?:\b([^\W\d_]{1,30})[ -]?)?(?<![\d.])(\d{1,3}(?:,\d{3}){1,4}\b|\d{1,12}(?:\.\d{1,6}){0,4})")
_LIMITS = "above around below beyond exceed exceeds least less near over past per since under until up within"
_NO_LABELS = STOP_WORDS.union(_LIMITS.split())
_YEAR = re.compile(r"(?:1\d|20)\d\d")
_YEARS = re.compile(r"\b((?:1\d|20)\d\d) ?(?:[-–/]+|to|and|until) ?(\d\d|\d{4})\b(?![-/]\d)")
_SPELT = "one two three four five six seven eight nine ten eleven twelve"
_ORDINAL = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_ROMAN = "i ii iii iv v vi vii viii ix x xi xii"
_DIGITS = {word: str(n) for row in (_SPELT, _ORDINAL, _ROMAN) for n, word in enumerate(row.split(), 1)}
_WORD = re.compile(r"[^\W\d_]+")
NAME = re.compile(r"(?<![.?!:] )(?<!^)\b[A-Z][^\W\d_]+")
_BOOKKEEPING = re.compile(r"size|page|chunk|digest|creat|modif|access|window|(?:^|_)(?:id|crag)$", re.I)
_MAX_VALUE = 200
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
            not QUESTION_WORD.search(question) and _CLOSED_CLAUSE.search(question)
        )
        english = is_english_question(question)
        names = content_words(" ".join(NAME.findall(question))) if english and not question.isupper() else []
        return cls(frozenset(content_words(question)), frozenset(names), _numbers(question), english and bool(closed))

    @property
    def length(self) -> float:
        """0 for a typical question. A match says more about a longer one, since it is harder to make by chance."""
        return math.log((min(len(self.words), _LONGEST) + 1) / _TYPICAL_LENGTH)

    def clues(self, text: str, metadata: Mapping[str, object]) -> dict[str, float]:
        """The share of the question's names that the text lacks, and whether it has a rival number.

        A report's year or a product's name is often only in the metadata. It can supply one, but is never a rival.
        """
        about = " ".join(str(value)[:_MAX_VALUE] for key, value in metadata.items() if not _BOOKKEEPING.search(key))
        held = set(content_words(f"{about}\n{text}")) if self.names else set()
        stems = {word[:_STEM] for word in held}
        lacking = {word for word in self.names - held if word[:_STEM] not in stems}
        return {
            "missing_names": len(lacking) / max(len(self.names), 1),
            "conflict": float(self._conflicts(text, about)),
        }

    def _conflicts(self, text: str, about: str) -> bool:
        """Whether the text lacks a number of the question, and has another in its place: 2019, or season 8."""
        if not self.numbers:
            return False
        given = _numbers(text)
        has_year = any(_YEAR.fullmatch(number) for _, number in given)
        held = {number for _, number in given | _numbers(about)} | _years_covered(text)
        held |= {number[: dot.start()] for number in held for dot in re.finditer(r"\.", number)}  # Python 3.11 is a 3.
        held |= {_DIGITS[word] for word in _WORD.findall(text.lower()) if word in _DIGITS and word != "i"}
        labels = {label for label, _ in given if label}
        return any(
            (has_year and _YEAR.fullmatch(number)) or label in labels
            for label, number in self.numbers
            if number not in held
        )


def _numbers(text: str) -> frozenset[tuple[str, str]]:
    pairs = _NUMBER.findall(text.lower())
    return frozenset(("" if len(w) > 1 and w in _NO_LABELS else w, n.replace(",", "").lstrip("0")) for w, n in pairs)


def _years_covered(text: str) -> set[str]:
    """ "2018-21" speaks of 2019 too."""
    covered = set()
    for first, last in _YEARS.findall(text):
        span = int(last) - int(first) if len(last) > 2 else (int(last) - int(first)) % 100
        if span <= _LONGEST_PERIOD:
            covered |= {str(int(first) + offset) for offset in range(span + 1)}
    return covered
