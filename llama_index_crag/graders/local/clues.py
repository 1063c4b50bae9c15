"""What the models overlook: whether the question's own years, editions and names are in a node."""

import re

from llama_index_crag.encoder.tokens import Tokenizer
from llama_index_crag.graders.echo import without_echo
from llama_index_crag.strips.blocks import is_data
from llama_index_crag.vocabulary import ASPECTS, THIS_DOCUMENT
from llama_index_crag.words import STOP_WORDS, content_words

# A number, with the word that it follows or is joined to: "season 9", "X200", "version 2.1".
_NUMBER = re.compile(r"(?:\b([^\W\d_]{1,30})[ -]?)?(?<![\d.])(\d{1,3}(?:,\d{3}){1,4}\b|\d{1,12}(?:\.\d{1,6}){0,4})")
_ORDINAL = re.compile(r"\b(\d{1,3})(?:st|nd|rd|th) ([a-z]{1,30})")
_YEAR = re.compile(r"(?:1\d|20)\d\d")
_PERIOD = re.compile(r"\b((?:1\d|20)\d\d) ?(?:[-–/]+|to|and|until) ?(\d\d|\d{4})\b(?![-/]\d)")
_NO_LABELS = STOP_WORDS.union(["above", "below", "over", "under", "within", "per", "since", "until", "up", "least"])
_NAME = re.compile(r"(?<![.?!:] )(?<!^)\b[A-Z][^\W\d_]+")
_STEM = 5
"""Letters that make two names the same, so that "Canadian" finds "Canada"."""
_EXTRACTS = re.compile(r"\b(?:extract|pull out)\b", re.IGNORECASE)
_KINDS_OF_FACT = frozenset(
    content_words(
        " ".join([*ASPECTS, "amount sum money time timeline place person address email phone mentioned appear"])
    )
)
_COMPUTES = re.compile(
    r"\b(?:how many|number of|count|total|sum|average|mean|median|m(?:ax|in)imum|most|least|best|worst|(?:few|high|low"
    r"|larg|small|bigg|long|short|old|new|young|cheap|dear|great|earli|lat|fast|slow|heavi|light|near|tall)est)\b",
    re.IGNORECASE,
)
_FEW_WORDS = 3
_SHORT_TEXT, _SHORT_NODE = 200, 1000
_WORD = re.compile(r"[^\W\d_]+")
_ACRONYM = re.compile(r"\b[A-Z]{3,5}\b")
_THE_ATTACHED = re.compile(r"\bthe (?:attached|uploaded)\b", re.IGNORECASE)


def is_beyond_the_models(question: str, part: str, text: str, tokenizer: Tokenizer) -> bool:
    """Whether the text may answer while looking unrelated, so that low scores do not rule it out."""
    asked = set(content_words(part))
    if _EXTRACTS.search(question) or (asked and asked <= _KINDS_OF_FACT):
        return True
    if len(asked) <= _FEW_WORDS:
        # An opinion on a whole document; a count over records, which need not name what they are; an acronym.
        if THIS_DOCUMENT.search(part) or _THE_ATTACHED.search(part) or (computes(part) and is_data(text)):
            return True
        if acronyms := _ACRONYM.findall(part):
            initials = "".join(word[0] for word in _WORD.findall(text[:_SHORT_NODE])).upper()
            if any(acronym in initials for acronym in acronyms):
                return True
    # A few foreign words, which an English vocabulary holds only in pieces.
    words = [word for word in _WORD.findall(text) if len(word) > 2] if len(text) <= _SHORT_TEXT else []
    return 2 * sum(tokenizer.count(word) > 1 for word in words) >= max(len(words), 3)


def computes(question: str) -> bool:
    """Whether it asks for a count, a sum or an extreme, which needs every record."""
    return bool(_COMPUTES.search(question))


def adds_little(question: str, text: str) -> bool:
    """Whether the text has only the question's words, or repeats the question and goes on about something else."""
    asked, rest = set(content_words(question)), without_echo(question, text)
    said = set(content_words(rest))
    return said <= asked or (rest != text and said.isdisjoint(asked))


def missing_names(question: str, text: str) -> float:
    """The share of the question's capitalised words that the text lacks."""
    names = set() if question.isupper() else {word[:_STEM] for word in content_words(" ".join(_NAME.findall(question)))}
    return len(names.difference(word[:_STEM] for word in content_words(text))) / len(names) if names else 0.0


def is_rival(question: str, text: str) -> bool:
    """Whether the text lacks a year or a labelled number of the question, and has another in its place."""
    if not (asked := _numbers(question)):
        return False
    given = _numbers(text)
    held = {number for _, number in given}
    # "Python 3.11" is a Python 3.
    asked -= {(label, number[: dot.start()]) for label, number in given for dot in re.finditer(r"\.", number)}
    for first, last in _PERIOD.findall(text):  # "2018-21" speaks of 2019 too.
        held |= {str(int(first) + years) for years in range((int(last) - int(first)) % 100 + 1)}
    labels = {label for label, _ in given if label}
    return any(label in labels and number not in held for label, number in asked)


def _numbers(text: str) -> set[tuple[str, str]]:
    """Each number with its label: "year" for a year, else the word before it, if that can name something.

    "The 7th edition" is read as "the edition 7".
    """
    return {
        (
            "year" if _YEAR.fullmatch(number) else "" if len(word) > 1 and word in _NO_LABELS else word,
            number.replace(",", "").lstrip("0"),
        )
        for word, number in _NUMBER.findall(_ORDINAL.sub(r"\2 \1", text.lower()))
    }
