"""A sentence as the check reads it: dates, numbers, names and plain words, in order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from llama_index.core.utils import get_tokenizer

from llama_index_crag.checking.days import Date, dates
from llama_index_crag.checking.numbers import Number, numbers
from llama_index_crag.strips.sentences import sentences
from llama_index_crag.words import content_words

_WORD = re.compile(r"[^\W\d_]+")
_OPENS = re.compile(r"""(?:^|[:.!?|(“"\u2013\u2014]|\s-)[\s*_#>`'"“]*$""")
_TITLES = frozenset(("mr", "mrs", "ms", "dr", "prof", "sir", "st", "jr", "sr", "ok", "pm"))


@dataclass(frozen=True)
class Word:
    start: int
    text: str
    key: str
    """Folded and stemmed."""
    capital: bool
    opens: bool
    """Whether it stands where any word would have a capital."""


@dataclass(frozen=True)
class Terms:
    dates: tuple[Date, ...]
    numbers: tuple[Number, ...]
    words: tuple[Word, ...]


def sentences_of(text: str) -> Iterator[str]:
    """Verbatim. A line break ends one, as in a list."""
    for line in text.splitlines():
        yield from (line[start:end] for start, end in sentences(line, 0, len(line)))


def terms_of(sentence: str) -> Terms:
    days = tuple(dates(sentence))
    rest = _without(sentence, days)
    counts = tuple(numbers(rest))
    words = []
    for found in _WORD.finditer(_without(rest, counts)):
        text, at = found[0], found.start()
        for key in content_words(text):
            capital = text[0].isupper() and len(text) > 1 and text.lower() not in _TITLES
            words.append(Word(at, text, key, capital, capital and bool(_OPENS.search(sentence[max(0, at - 8) : at]))))
    return Terms(days, counts, tuple(words))


def is_common(word: str) -> bool:
    """Whether it is an everyday word. The tokenizer that LlamaIndex ships serves as the dictionary."""
    word, tokens = word.lower(), get_tokenizer()
    forms = {word, word.removesuffix("s")}
    return word.endswith(("ly", "ing", "ed")) or any(len(tokens(f" {form}")) <= len(tokens(" the")) for form in forms)


def _without(text: str, parts: tuple[Date, ...] | tuple[Number, ...]) -> str:
    letters = list(text)
    for part in parts:
        letters[part.start : part.end] = "\0" * (part.end - part.start)
    return "".join(letters)
