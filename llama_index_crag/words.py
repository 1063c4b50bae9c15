"""The words of a text that carry its meaning, in a form that can be compared."""

import re
import unicodedata
from functools import lru_cache

_STOP_LIST = """
a about after again all also am an and any are as at be because been before being between both but by can could d did do
does doing during each for from had has have having he her here hers him his how i if in into is it its just ll m many
may me might more most much must my no nor not of on onto or other our ours please re s shall she should so some such t
than that the their theirs them then there these they this those through to too us ve very was we were what when where
whether which while who whom whose why will with would you your yours aren couldn didn doesn don isn wasn weren
"""
STOP_WORDS = frozenset(_STOP_LIST.split())

# Scripts written without spaces (kana, Han, Thai), and Hangul, which joins its particles to the word.
_UNSPACED = "\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uf900-\ufaff\uac00-\ud7af\u0e01-\u0e4e"
# `\w` leaves out the vowel signs of Indic scripts, which would break each word apart.
_INDIC = "\u0900-\u0963\u0966-\u0dff"
_TOKEN = re.compile(rf"([{_UNSPACED}]+)|(\d+(?:[.,]\d+)+|(?:[^\W_{_UNSPACED}]++|[{_INDIC}]++)+)")
_ASCII_TOKEN = re.compile(r"[0-9]+(?:[.,][0-9]+)+|[a-z0-9]+")
"""What `_TOKEN` finds in ASCII, in half the time."""
_ORNAMENTS = re.compile("[\u00ad\u0300-\u036f\u0640\u064b-\u0652]")
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_LONGEST_WORD = 40


def content_words(text: str) -> list[str]:
    """Case-folded, lightly stemmed words in order, repeats included, without accents or English stop words.

    Scripts without spaces give overlapping pairs of characters.
    """
    if text.isascii():
        found = (word for word in _ASCII_TOKEN.findall(text.lower()) if word not in STOP_WORDS)
        return [_stem(word) if len(word) <= _LONGEST_WORD else word for word in found]
    words: list[str] = []
    for run, word in _TOKEN.findall(_fold(text).casefold()):
        if run:
            words.extend(run[i : i + 2] for i in range(max(1, len(run) - 1)))
        elif word not in STOP_WORDS:
            words.append(_stem(word) if len(word) <= _LONGEST_WORD else word)
    return words


def _fold(text: str) -> str:
    # In pieces, because normalising is quadratic in a run of combining marks.
    pieces = (unicodedata.normalize("NFKD", text[i : i + 256]) for i in range(0, len(text), 256))
    return "".join(unicodedata.normalize("NFC", _ORNAMENTS.sub("", piece)) for piece in pieces)


@lru_cache(maxsize=16384)
def _stem(word: str) -> str:
    if _GROUPED.fullmatch(word):
        return word.replace(",", "")
    if len(word) <= 3 or not word.isalpha():
        return word
    if word.endswith(("ies", "ied")) and len(word) > 4:
        return word[:-3] + "y"
    if word.endswith("s") and not word.endswith(("ss", "us", "is")):
        word = word[:-1]
    for suffix in ("ing", "ed"):
        base = word.removesuffix(suffix)
        if base != word and len(base) >= 3 and not word.endswith("eed") and set(base) & set("aeiouy"):
            word = base[:-1] if len(base) > 3 and base[-1] == base[-2] and base[-1] not in "flsz" else base
            break
    if word.endswith("ie") and len(word) > 4:
        return word[:-2] + "y"
    return word.removesuffix("e") if len(word) > 3 else word
