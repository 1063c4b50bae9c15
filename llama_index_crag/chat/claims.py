"""The local test of whether two strips give different values for one thing. Its rules know English."""

import re
from dataclasses import dataclass
from functools import lru_cache

from llama_index_crag.text.quantities import YEAR, numbers_in
from llama_index_crag.text.words import content_words, possible_names

_EARLIEST_YEAR = 1800
"""A lower number is more often a quantity, as in "1200 calories"."""
_JOINED_BEFORE = re.compile(r"[\w.,-]\Z")
# "Grew in 2022" and "grew in 2023" can both be true. The year of what happens only once is a value.
_ONCE_BEFORE = re.compile(
    r"\b(?:founded|established|incorporated|born|died|built|invented|discovered)(?: in|:) $", re.IGNORECASE
)
_NAMED_BEFORE = re.compile(r"\b(?![A-Z]{3} $)([a-z]?[A-Z]\w*|version|model) $")
_IS_NAME = re.compile(r"\b(?:is|was|are|were)((?: [A-Z][\w'’-]{1,30}){1,4})\.?$")
_NEGATION = re.compile(r"\b(?:not|no|never)\b ?|(?<=\bcan)not\b|n['’]t\b", re.IGNORECASE)
_FILLER = frozenset(content_words("now actually total approximately around roughly exactly reported never cannot"))
_OVERLAP = 0.6


@dataclass(frozen=True)
class Claim:
    """What a strip says. `subject` holds its words but for `values` and `years`, and includes its `names`."""

    subject: frozenset[str]
    names: frozenset[str]
    years: frozenset[str]
    values: frozenset[float | str]
    negated: bool
    frame: str
    """The text with one stand-in for every number that is a value, and without negations."""

    def resembles(self, other: "Claim") -> bool:
        """Whether the two may be about one thing. With different years or names they are not."""
        if self.years and other.years and self.years != other.years:
            return False
        if self.names - other.subject and other.names - self.subject:
            return False
        shared = len(self.subject & other.subject)
        return shared > 0 and shared >= _OVERLAP * min(len(self.subject), len(other.subject))

    def differs(self, other: "Claim") -> bool:
        if self.negated != other.negated:
            return self.values == other.values
        return not self.negated and bool(self.values - other.values and other.values - self.values)


@lru_cache(maxsize=1024)
def claim_of(text: str) -> Claim:
    values: set[float | str] = set()
    years = set()
    labels = set()
    rest = frame = text
    for number in reversed(list(numbers_in(text))):
        before = text[max(0, number.start - 30) : number.start]
        written = text[number.start : number.end]
        if number.idiom or _JOINED_BEFORE.search(before):  # "Q1" and "F-22" are words.
            continue
        is_value = before.endswith(tuple("$£€")) or _ONCE_BEFORE.search(before)
        name = _NAMED_BEFORE.search(before)
        if YEAR.fullmatch(written) and int(written) >= _EARLIEST_YEAR and not is_value:
            years.add(written)
        elif written[-1].isdigit() and name and content_words(name[1]):
            labels.add(f"{name[1]} {written}".casefold())  # "Model 3" is a product, not a quantity.
        else:
            values.add(number.readings[0])
            frame = f"{frame[: number.start]}10{frame[number.end :]}"
        rest = f"{rest[: number.start]} {rest[number.end :]}"
    named = _IS_NAME.search(rest)
    if named and not values:
        values.update(content_words(named[1]))
        rest = rest[: named.start()]
    labels.update(re.findall(r"(?<=\w )[A-Z]\b", rest))  # "Plan A" ends in a stop word.
    frame, negations = _NEGATION.subn("", frame)
    return Claim(
        subject=frozenset(content_words(rest)) - _FILLER | labels,
        names=frozenset(content_words(" ".join(possible_names(rest)))) - _FILLER | labels,
        years=frozenset(years),
        values=frozenset(values),
        negated=negations > 0,
        frame=frame,
    )
