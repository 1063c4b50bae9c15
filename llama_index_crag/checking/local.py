"""The check that needs no model: numbers, dates and names that the evidence lacks, or has in another place."""

import re
from collections.abc import Sequence

from llama_index_crag.checking.known import Known
from llama_index_crag.checking.terms import Word, is_common, terms_of

_MARKS = re.compile(
    r"^[\s*#>-]{0,8}(?:\(?\d{1,2}[.)](?=\s|\*|$)|(?:step|response) \d{1,2}\b)"
    r"|\[\^?\d{1,3}(?:[,\u2013-] ?\d{1,3}){0,9}\]|\b(?:sources?|passage|document) \d{1,2}\b(?:(?:,| and) \d{1,2}\b)*",
    re.IGNORECASE,
)
_INLINE_STEP = re.compile(r"(?<=[:.;,] )\(?\d{1,2}[.)](?= \w)|\(\d\)")
_HEADING = re.compile(r"#.*|[\s*-]{0,8}\*\*[^*]{1,60}\*\*|[^:]{1,40}:")
_YES = re.compile(r"\W{0,4}(?:yes|correct|indeed|true|that(?:.s| is) (?:right|correct))\b", re.IGNORECASE)
_BOUND = re.compile(
    r"\b(?:than|over|under|above|below|least|most|within|before|after|by|since|up to|between|exceeds?)\b", re.IGNORECASE
)
_ITEM = re.compile(r"\s{0,8}(?:[-*•]|\d{1,2}[.)])\s")
_SEPARATOR = re.compile(r",? (?:and|or) |[,;] ")


def check_locally(question: str, sentences: Sequence[str], evidence: Sequence[str]) -> list[bool]:
    """For each sentence, whether it is unsupported."""
    stated, asked = Known(evidence), Known([question])
    unconfirmed = _assumes(question, stated)
    items = sum(bool(_ITEM.match(sentence)) for sentence in sentences)

    def fails(sentence: str) -> bool:
        if unconfirmed and _YES.match(sentence):
            return True
        text = _INLINE_STEP.sub(" ", _MARKS.sub(" ", sentence)).strip()
        terms = terms_of(text)
        # An answer may count the items that it lists.
        counts = {items, len(_SEPARATOR.findall(text.partition(":")[2])) + 1} - {0, 1}
        numbers = [n for n in terms.numbers if not n.idiom and n.readings[0] not in counts]
        heading = found.end() if (found := _HEADING.match(text)) else 0
        spelled_out = stated.abbreviated(text) | asked.abbreviated(text)
        names = [w for w in terms.words if w.capital and w.text not in spelled_out and _is_name(w, heading)]
        numbers = [n for n in numbers if not asked.has_number(n)]
        dates = [date for date in terms.dates if not asked.has_date(date)]
        names = [w for w in names if not asked.has_name(w)]
        exact = [n.readings[0] for n in numbers if not n.slack and len(n.readings) == 1]
        new = {*exact, *(part for date in dates for part in date.readings[0]), *(w.key for w in names)}
        return not (
            all(map(stated.has_number, numbers))
            and all(map(stated.has_date, dates))
            and all(map(stated.has_name, names))
            and new.isdisjoint(stated.misplaced(terms))
        )

    return [fails(sentence) for sentence in sentences]


def _is_name(word: Word, heading: int) -> bool:
    return not ((word.opens or word.start < heading) and is_common(word.text))


def _assumes(question: str, stated: Known) -> bool:
    """Whether the question holds a number or date that the evidence lacks, other than a bound to compare with."""
    terms = terms_of(question)
    lacking = [n.start for n in terms.numbers if not n.idiom and not stated.has_number(n)]
    lacking += [date.start for date in terms.dates if not stated.has_date(date)]
    return any(not _BOUND.search(question[max(0, at - 24) : at]) for at in lacking)
