"""How a question is worded, which decides how far the models can be trusted on it."""

import re
from enum import Enum, auto
from itertools import takewhile

from llama_index_crag.graders.local.clues import NAME, QUESTION_WORD, Asked
from llama_index_crag.strips.sentences import sentences
from llama_index_crag.words import STOP_WORDS, content_words

# Not "World War I", nor a title such as "My Girl".
_PERSONAL = re.compile(r"(?:^|\b[a-z]+,? |^\w+,? )[Ii]\b(?![-/.]\w)|\b(?:my|we|our)\b|^(?:My|We|Our|[Hh]ow to)\b")
_DEFINITE = re.compile(r"\b(?:the|your) (?=((?:[\w-]{1,40} ?){1,3}))", re.IGNORECASE)
_MAX_KEYWORDS = 5


class Wording(Enum):
    """One impersonal question; several sentences; one sentence about the asker; or what a search box gets."""

    QUIZ = auto()
    MESSAGE = auto()
    PERSONAL = auto()
    KEYWORDS = auto()


def wording_of(question: str, asked: Asked) -> Wording:
    """A sentence of one content word, such as a greeting, makes no message."""
    parts = (line[start:end] for line in question.splitlines() for start, end in sentences(line, 0, len(line)))
    if sum(len(content_words(part)) > 1 for part in parts) > 1:
        return Wording.MESSAGE
    if _PERSONAL.search(question):
        return Wording.PERSONAL
    is_bare = not asked.closed and not QUESTION_WORD.search(question) and len(question.split()) <= _MAX_KEYWORDS
    return Wording.KEYWORDS if is_bare and asked.words else Wording.QUIZ


def things_in(question: str) -> frozenset[str]:
    """The words for particular things: names, and what follows "the"."""
    phrases = (takewhile(lambda word: word not in STOP_WORDS, p.lower().split()) for p in _DEFINITE.findall(question))
    return frozenset(content_words(" ".join([*NAME.findall(question), *(word for p in phrases for word in p)])))
