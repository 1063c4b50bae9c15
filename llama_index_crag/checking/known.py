"""What some texts state, indexed for looking up."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from llama_index_crag.checking.days import MONTHS, Date, Day
from llama_index_crag.checking.numbers import Number, implied
from llama_index_crag.checking.terms import Terms, Word, sentences_of, terms_of
from llama_index_crag.words import content_words

Slot = tuple[str, str, str]
"""A kind of term, and the nearest plain words before and after it."""
_DERIVED = re.compile(r"(?:ian|an|ish|ese?|ic|ia|[aeoyi])$")
_RUN = re.compile(r"\b[A-Z][a-z]{1,30}(?: (?:of |and |the |for ){0,2}[A-Z][a-z]{1,30}){1,6}")
_ROOT = 4


class Known:
    def __init__(self, texts: Iterable[str]) -> None:
        self._words: set[str] = set()
        self._days: set[Day] = set()
        self._loose: set[float] = set()
        self._slots: dict[Slot, set[Hashable]] = defaultdict(set)
        for text in texts:
            self._loose |= implied(text)
            self._words.update(short for run in _RUN.findall(text) for short in _initials(run))
            for sentence in sentences_of(text):
                self._learn(terms_of(sentence))
        self._roots = {root for word in self._words if len(root := _DERIVED.sub("", word)) >= _ROOT}
        self._values = sorted(self._loose | {part for day in self._days for part in day if part})

    def has_number(self, number: Number) -> bool:
        first, *others = number.readings
        return self._near(first, number.slack) or any(self._near(other, 0) for other in others)

    def has_date(self, date: Date) -> bool:
        """A year or a day may stand apart from its month, as in "5 to 7 March"."""
        return any(
            (year, month, day) in self._days
            or ((0, month, day) in self._days and year in self._loose)
            or ((year, month, 0) in self._days and day in self._loose)
            for year, month, day in date.readings
        )

    def has_name(self, word: Word) -> bool:
        """ "Italian" is known from "Italy", and "UK" from "United Kingdom"."""
        return word.key in self._words or word.text.lower() in self._words or _DERIVED.sub("", word.key) in self._roots

    def abbreviated(self, sentence: str) -> set[str]:
        """The words of the sentence's names that are known by their initials."""
        runs = (run for run in _RUN.findall(sentence) if not self._words.isdisjoint(_initials(run)))
        return {word for run in runs for word in run.split()}

    def misplaced(self, terms: Terms) -> Iterator[Hashable]:
        """The terms that stand between two words where the texts have another term, and never have these."""
        placed = list(_placed(terms))
        said = {key for _, key in placed}
        for (kind, left, right), key in placed:
            theirs = self._slots.get((kind, left, right))
            beside = (self._slots.get(slot, ()) for slot in ((kind, left, "*"), (kind, "*", right)))
            if theirs and (left or right) and not theirs <= said and not any(key in keys for keys in beside):
                yield key

    def _learn(self, terms: Terms) -> None:
        self._words.update(word.key for word in terms.words)
        self._loose.update(value for number in terms.numbers for value in number.readings)
        for year, month, day in (reading for date in terms.dates for reading in date.readings):
            self._days |= {(year, month, day), (year, month, 0), (0, month, day)}
            self._words.update(content_words(MONTHS[month - 1]))
        for (kind, left, right), key in _placed(terms):
            for slot in ((kind, left, right), (kind, left or "-", "*"), (kind, "*", right or "-")):
                self._slots[slot].add(key)

    def _near(self, value: float, slack: float) -> bool:
        at = bisect_left(self._values, value - slack)
        return at < len(self._values) and self._values[at] <= value + slack


def _placed(terms: Terms) -> Iterator[tuple[Slot, Hashable]]:
    plain = [word for word in terms.words if not word.capital]
    starts, keys = [word.start for word in plain], ["", *(word.key for word in plain), ""]
    found: list[tuple[str, int, Hashable]] = [("name", w.start, w.key) for w in terms.words if w.capital]
    found += [("number", n.start, n.readings[0]) for n in terms.numbers if not n.idiom]
    found += [("number", d.start, part) for d in terms.dates for part in d.readings[0][::2] if part]
    for kind, start, key in found:
        at = bisect_left(starts, start)
        yield (kind, keys[at], keys[at + 1]), key


def _initials(run: str) -> set[str]:
    letters = "".join(word[0] for word in run.removeprefix("The ").split() if word[0].isupper()).lower()
    return {letters} if len(letters) > 1 else set()
