"""The rule that resolves a follow-up without an LLM. It knows English, and reads only the user's own words."""

import re
from itertools import groupby

from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.sources.rewrite import MAX_QUERY, clip
from llama_index_crag.words import STOP_WORDS, content_words

_JOINED = re.compile(r"^(?:(?:and|but|so|ok|okay|then),? )+", re.IGNORECASE)
_INSTEAD = re.compile(r"(?:what|how) about ", re.IGNORECASE)
_ASKS = re.compile(r"(?:wh\w+|how|is|are|was|were|do|does|did|can|could|will|should|has|have|tell)\b", re.IGNORECASE)
_PRONOUN = re.compile(r"\b(?:(its|their|his)|[Ii]t|[Tt]hey|them|[Hh]e|[Ss]he|him|(?:that|this)(?: one)?(?=\W*$))\b")
_EMPTY_IT = re.compile(r"\bis it \w+ (?:to|that)\b|\bit take to\b", re.IGNORECASE)
_YEAR = re.compile(r"\b(?:1[89]|20)\d\d\b")
_WORD = re.compile(r"[\w'’-]+|[^\w\s]")
_VERBS = "contain include cost take make need use serve keep last weigh earn sell grow work tell long old big far often"
_ASKING = frozenset(content_words(_VERBS))


def resolve(previous: str, message: str) -> str:
    """The message with what it leaves out taken from `previous`, a question that stands alone."""
    text = _JOINED.sub("", " ".join(message.split()))
    topic = _topic(previous)
    if not topic:
        return message
    instead = _INSTEAD.match(text)
    if instead or (text != " ".join(message.split()) and not _ASKS.match(text) and not _PRONOUN.search(text)):
        return _swapped(previous, topic, text[instead.end() if instead else 0 :].rstrip("?.! "))
    pronoun = _PRONOUN.search(text)
    # In "Is the dahl hot when it arrives?" the pronoun has its noun.
    if pronoun and not _EMPTY_IT.search(text) and not re.search(r"\b(?:the|an?) | [A-Z]\w", text[: pronoun.start()]):
        return text[: pronoun.start()] + topic + ("'s" if pronoun[1] else "") + text[pronoun.end() :]
    if read_request(message).kind is RequestKind.FOLLOW_UP:
        return f"{clip(previous, MAX_QUERY)} {text}"
    return message


def _swapped(previous: str, topic: str, other: str) -> str:
    if (year := _YEAR.search(other)) and len(content_words(other)) == 1:
        return _YEAR.sub(year[0], previous, 1) if _YEAR.search(previous) else f"{previous.rstrip('?. ')} in {year[0]}?"
    if re.match(r"(?:in|on|at|for|with|without|during|after|before) ", other):
        return f"{previous.rstrip('?. ')} {other}?"
    if (owner := re.match(r"\S+(?=['’]s )", topic)) and other[:1].isupper():
        return previous.replace(owner[0], re.sub(r"['’]s$", "", other), 1)
    return previous.replace(topic, other, 1)


def _topic(question: str) -> str:
    """The run of naming words that holds a name; else the longest, a definite one first."""

    def names(word: re.Match[str]) -> bool:
        plain = re.split("['’]", word[0].casefold())[0]
        asks = plain in STOP_WORDS or not _ASKING.isdisjoint(content_words(plain))
        return word[0][0].isalnum() and not asks and not _YEAR.fullmatch(plain)

    runs = []
    for naming, group in groupby(_WORD.finditer(question), names):
        if naming:
            words = list(group)
            start, end = words[0].start(), words[-1].end()
            definite = question[:start].lower().endswith("the ")
            named = any(word[0][0].isupper() and word.start() for word in words)
            runs.append(((named, len(words), definite), question[start - 4 * definite : end]))
    return max(runs, key=lambda run: run[0])[1] if runs else ""
