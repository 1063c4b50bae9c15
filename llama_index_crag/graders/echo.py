"""Text that only repeats a question or piles up its keywords. Graders score it high, and it answers nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from llama_index_crag.text.words import STOP_WORDS, Span, content_words, word_set

# A line that goes on in lower case was only wrapped, and the stop of an initial or of "Jr." ends nothing.
_END = re.compile(r"[?？؟。！।]++|(?<![.!])(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!]++(?=\s|$)|\n(?![a-z])")
_WORD = re.compile(r"\w+")
_LABELS = frozenset(content_words("q question query faq keywords tags related search topic title answer"))
_OPEN = word_set("what which who whom whose when where why how")
_ASKING = _OPEN | word_set("is are was were do does did can could has have will should")
_GLUE = word_set("a an the of and or is are was were s")
_COVERED = 0.6
"""The share of the question's words that another question must hold to repeat it."""
_PILE = 3
"""A text that has each keyword this many times only piles them up, even with a stray word among them."""


@dataclass(frozen=True)
class _Question:
    tokens: tuple[str, ...]
    words: frozenset[str]
    closed: bool
    """Whether its own words can answer it, as with a yes/no question or a choice."""


@dataclass(frozen=True)
class _Sentence:
    span: Span
    words: list[str]
    hollow: bool
    """Whether it says nothing beyond the question's words."""


def without_echo(question: str, text: str) -> str:
    """`text` at the same length, with spaces for the sentences that only repeat the question or its keywords.

    A statement that answers a yes/no question in the question's own words stays.
    """
    asked = _read_question(question)
    parts = list(_read_sentences(asked, text)) if asked.words else []
    nothing_else = all(part.hollow for part in parts) and any(asked.words.intersection(p.words) for p in parts)
    pieces = []
    at = 0
    for hollow, group in groupby(parts, key=lambda part: part.hollow):
        run = list(group)
        if hollow and (nothing_else or _repeats(asked, run, text)):
            start, end = run[0].span[0], run[-1].span[1]
            pieces += [text[at:start], re.sub(r"[^\n]", " ", text[start:end])]
            at = end
    return "".join([*pieces, text[at:]])


def is_echo(question: str, text: str) -> bool:
    """Whether the text repeats the question and says nothing else. A question with its answer is no echo."""
    asked = _read_question(question)
    if not all(sentence.hollow for sentence in _read_sentences(asked, text)):  # Most texts fail at their first.
        return False
    left = without_echo(question, text)
    return left != text and not _WORD.search(left)


@lru_cache(maxsize=64)
def _read_question(question: str) -> _Question:
    tokens = tuple(_WORD.findall(question.casefold()))
    closed = _OPEN.isdisjoint(tokens[:2]) or "or" in tokens
    return _Question(tokens, frozenset(content_words(question)), closed)


def _read_sentences(asked: _Question, text: str) -> Iterator[_Sentence]:
    start = 0
    for end in (*(stop.end() for stop in _END.finditer(text)), len(text)):
        sentence = text[start:end].strip()
        if _WORD.search(sentence):
            words = content_words(sentence)
            yield _Sentence((start, end), words, _is_hollow(asked, sentence, words))
        start = end


def _is_hollow(asked: _Question, sentence: str, words: list[str]) -> bool:
    held = [word for word in words if word in asked.words]
    new = [word for word in words if word not in asked.words and word not in _LABELS]
    if not held:
        return bool(words) and not new
    if new:
        # A number may be the very answer.
        stray = len(held) >= 8 * len(new) and not any(word[0].isdigit() for word in new)
        return stray and len(held) >= _PILE * len(set(held))
    return len(held) >= 2 * len(set(held)) or not _is_statement(asked, sentence)


def _is_statement(asked: _Question, sentence: str) -> bool:
    """Whether a sentence without a new content word still tells something."""
    tokens = tuple(_WORD.findall(sentence.casefold()))
    if sentence[-1] in "?？؟" or tokens[-len(asked.tokens) :] == asked.tokens:
        return False
    small = STOP_WORDS.intersection(tokens)
    if small - _GLUE - _ASKING - set(asked.tokens):
        return True  # "There is no sesame in it", "It opens in May"
    if not asked.closed or tokens[0] in _ASKING:
        return False
    listed = any(mark in sentence for mark in ",;|、")
    return bool(small - {"and", "or"}) or (not listed and sentence[-1] in ".!。।" and not sentence[0].islower())


def _repeats(asked: _Question, run: list[_Sentence], text: str) -> bool:
    held = [word for part in run for word in part.words if word in asked.words]
    if len(held) >= _PILE * len(set(held)) > 0:
        return True
    if any(text[part.span[1] - 1] in "?？؟" for part in run):
        return len(set(held)) >= _COVERED * len(asked.words)
    # Fewer bare words are a heading or a name, which tells the reader what the text below is about.
    return len(held) > 2 and len(set(held)) == len(asked.words)
