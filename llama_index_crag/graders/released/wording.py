"""How a question is worded, which decides how far the models can be trusted on it."""

import re
from enum import Enum, auto
from itertools import takewhile

from llama_index_crag.graders.released.clues import NAME, QUESTION_WORD, Asked
from llama_index_crag.strips.sentences import sentences
from llama_index_crag.words import STOP_WORDS, content_words

# Not "World War I", nor a title such as "My Girl".
_PERSONAL = re.compile(r"(?:^|\b[a-z]+,? |^\w+,? )[Ii]\b(?![-/.]\w)|\b(?:my|we|our)\b|^(?:My|We|Our|[Hh]ow to)\b")
_DEFINITE = re.compile(r"\b(?:the|your) (?=((?:[\w-]{1,40} ?){1,3}))", re.IGNORECASE)
_ASIDE = re.compile(
    r"(?:please,? |just |only )?(?:answer|reply|respond|cite|quote|be|keep (?:it|the answer)|(?:many )?thanks|thank you"
    r"|cheers|good (?:morning|afternoon|evening)|(?:a |one )?quick (?:question|one)|(?:kind|best) (?:regards|wishes)"
    r"|any help|much appreciated)\b[^?]{0,60}$",
    re.IGNORECASE,
)
_MAX_KEYWORDS = 5
_SHORT_MESSAGE = 20


class Wording(Enum):
    """One impersonal question; several sentences; one sentence about the asker; or what a search box gets."""

    QUIZ = auto()
    MESSAGE = auto()
    PERSONAL = auto()
    KEYWORDS = auto()


def wording_of(question: str) -> Wording:
    """A greeting, thanks or an instruction on how to answer does not count."""
    parts = [line[start:end] for line in question.splitlines() for start, end in sentences(line, 0, len(line))]
    parts = [part for part in parts if not _ASIDE.match(part)] or parts
    if sum(len(content_words(part)) > 1 for part in parts) > 1:
        return Wording.MESSAGE
    said = " ".join(parts)
    if _PERSONAL.search(said):
        return Wording.PERSONAL
    asked = Asked.of(said)
    is_bare = not asked.closed and not QUESTION_WORD.search(said) and len(said.split()) <= _MAX_KEYWORDS
    return Wording.KEYWORDS if is_bare and asked.words else Wording.QUIZ


def things_in(question: str, wording: Wording) -> frozenset[str]:
    """The words for particular things: names, and what follows "the". A long message names many in passing."""
    if wording is Wording.MESSAGE and len(question.split()) > _SHORT_MESSAGE:
        return frozenset()
    phrases = (takewhile(lambda word: word not in STOP_WORDS, p.lower().split()) for p in _DEFINITE.findall(question))
    return frozenset(content_words(" ".join([*NAME.findall(question), *(word for p in phrases for word in p)])))
