"""Telling whether an English model can read a text, from its script and its function words.

Doubt counts as English: keywords, code, tables and names belong to no language.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from llama_index_crag.language_words import ASKING, ENGLISH, FOREIGN, NAME_PARTS

_SAMPLE = 200
"""Characters read at each of a long text's start, middle and end."""
_LATIN = "a-zA-Zß-öø-ɏÀ-ÖØ-Þ\u1e00-\u1eff"
_WORD = re.compile(f"[{_LATIN}]+")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u036f\u1e00-\u2bff]")
_DENSE_SCRIPT = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_LETTERS_A_WORD, _DENSE_A_WORD = 5, 1.5
_ENGLISH_OPENERS = frozenset(["is", "was", "do", "are", "can", "will", "has", "had", "list", "tell", "define"])


@dataclass(frozen=True)
class _Signs:
    words: list[str]
    """Those in Latin letters, in lower case."""
    english: int
    foreign: list[str]
    """Function words of other languages, and words with accents. Capitalised ones are taken for names."""
    other_script: float
    """About how many words are in another script."""


def unreadable(question: str, texts: Sequence[str]) -> list[bool]:
    """For each text, whether it or the question is in a language other than English."""
    if not is_english_question(question):
        return [True] * len(texts)
    return [not is_english(text) for text in texts]


def is_english(text: str) -> bool:
    """Whether a passage may be English. Of a long one, 600 characters are read."""
    signs = _signs(text)
    if signs.other_script > max(1, len(signs.words) / 2, 4 * signs.english):
        return False
    if len(set(signs.foreign)) < (3 if signs.english else 2):
        return True
    return len(signs.foreign) < max(3 * signs.english, len(signs.words) / 10)


def is_english_question(question: str) -> bool:
    """Whether a question may be English. It may quote a title or a term in any language."""
    signs = _signs(question)
    words, foreign = signs.words, len(set(signs.foreign))
    if signs.english:
        opens_foreign = words[0] in ASKING and foreign > signs.english
        quotes_english = signs.other_script > 2 * signs.english and not _opens_in_english(question, words[0])
        return not (opens_foreign or quotes_english or (words[0] not in ENGLISH and not is_english(question)))
    if signs.other_script:
        asks = words and _opens_in_english(question, words[0])
        return bool(asks) or (3 * signs.other_script < len(words) and "？" not in question)
    if not words or (words[0] in _ENGLISH_OPENERS and FOREIGN.isdisjoint(signs.foreign)):
        return True
    # "Was ist ...": a name would follow the English word in capitals.
    asks = words[0] in ASKING or "¿" in question or (words[0] == "was" and words[1] in signs.foreign)
    marked = question.rstrip().endswith("?")
    return foreign + asks + marked + (marked and not ASKING.isdisjoint(words)) < 3


def _opens_in_english(question: str, first: str) -> bool:
    return (first in ENGLISH or first in _ENGLISH_OPENERS) and question.lstrip().lower().startswith(first)


def _signs(text: str) -> _Signs:
    if len(text) > 3 * _SAMPLE:
        middle = (len(text) - _SAMPLE) // 2
        parts = (text[:_SAMPLE], text[middle : middle + _SAMPLE], text[-_SAMPLE:])
        # A word cut in two could pass for a function word.
        text = " ".join(" ".join(part.split()[1:-1]) or part for part in parts)
    other_script = 0.0
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        dense, letters = len(_DENSE_SCRIPT.findall(text)), len(_OTHER_SCRIPT.findall(text))
        if dense or letters > 2:  # A lone Greek letter is a symbol.
            other_script = dense / _DENSE_A_WORD + (letters - dense) / _LETTERS_A_WORD
    written = _WORD.findall(text)
    words = [word.lower() for word in written]
    plain = words
    if any(map(str.islower, written)):
        # In "Ludwig van Beethoven", the small word belongs to the name.
        triples = zip(written, written[1:], [*written[2:], ""], strict=False)
        plain = words[:1] + [
            b for a, b, c in triples if b.islower() and not (b in NAME_PARTS and a.istitle() and c.istitle())
        ]
    english = sum(word in ENGLISH for word in plain)
    foreign = [word for word in plain if word in FOREIGN or not word.isascii()]
    return _Signs(words, english, foreign, other_script)
