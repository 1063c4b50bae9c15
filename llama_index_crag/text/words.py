"""The words, names and sentences of a text. Every grader depends on these rules, so a change moves grades."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int]
"""`[start, end)` character offsets in a node's original text."""


def word_set(*lines: str) -> frozenset[str]:
    """A set of words, from lines that list them with spaces between."""
    return frozenset(" ".join(lines).split())


STOP_WORDS = word_set(
    "a about after again all also am an and any are as at be because been before being between both but by can could d",
    "did do does doing during each for from had has have having he her here hers him his how i if in into is it its",
    "just ll m many may me might more most much must my no nor not of on onto or other our ours please re s shall she",
    "should so some such t than that the their theirs them then there these they this those through to too us ve very",
    "was we were what when where whether which while who whom whose why will with would you your yours",
    "aren couldn didn doesn don isn wasn weren",
)
LETTERS = re.compile(r"[^\W\d_]+")
"""A run of letters, in any script."""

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
    for run, word in _TOKEN.findall(without_accents(text).casefold()):
        if run:
            words.extend(run[i : i + 2] for i in range(max(1, len(run) - 1)))
        elif word not in STOP_WORDS:
            words.append(_stem(word) if len(word) <= _LONGEST_WORD else word)
    return words


def possible_names(text: str) -> list[str]:
    """The capitalised words other than stop words, such as "Paris", "Q1" and "iPhone", wherever they stand."""
    capitalised = (word for word in re.findall(r"\w+", text) if any(map(str.isupper, word[:2])))
    return [word for word in capitalised if word.lower() not in STOP_WORDS]


def without_accents(text: str) -> str:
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


LONGEST_SENTENCE = 1000
"""Characters after which a run without a stop is cut."""

_STOP = re.compile(
    r"(?=[。！？｡؟۔।॥።.!?…])(?:"  # Only for speed.
    r"""[。！？｡؟۔।॥።]++[」』）】”’»)]*+"""
    r"""|(?<![.!?…])(?P<stop>[.!?…]++)(?:["'”’»)*_]|\[\d{1,3}\]|\]| (?:''|\))(?=\s))*+(?=\s))"""
)
_NEXT = re.compile(r"\s*+(\S{0,20})")
_LAST_WORD = re.compile(r"[\w.]*$")
_DOTTED = re.compile(r"(?:[^\W\d]{1,2}\.)+[^\W\d]")
_BEFORE_NAME = re.compile(
    r"mrs?|ms|dr|prof|rev|hon|gen|col|lt|sgt|capt|gov|sen|rep|mt|vs?|cf|viz|e\.g|i\.e|approx|incl|excl|esp|bzw|z\.b|sra"
)
_BEFORE_NUMBER = re.compile(
    r"nos?|nr|figs?|eq|vol|pp|ch|sec|art|para|ref|tel|ext|ca|est|op|rs|max|min|jan|feb|mar|apr|ju[nl]|aug|sept?|oct|nov|dec"
)
_MAY_END = re.compile(r"etc|inc|ltd|co|corp|bros|[js]r|st|ave|rd|dept|univ|al|ft|oz|lbs?|tb?sp|hrs?|mins?|ed|spp?")
_OPENER = re.compile(
    r"(?:The|This|That|These|Those|It|Its|He|She|They|We|You|His|Her|Their|Our|In|On|At|An|A|If|But|However|There|When"
    r"|After|For|As|Do|Each|All)(?![\w.])"
)
_STEP = re.compile(r"(?<=[:.] )(\d{1,2})[.)] ")


def sentences_of(text: str) -> list[str]:
    """The sentences of a text, verbatim. A line break ends one, as in a list."""
    return [line[start:end] for line in text.splitlines() for start, end in sentence_spans(line, 0, len(line))]


def sentence_spans(text: str, start: int, end: int) -> Iterator[Span]:
    """The sentences of `text[start:end]`, without the white space around them. Line breaks end nothing."""
    prose = text[start:end]
    uncased = prose.islower()
    steps = _inline_steps(prose)
    begin = 0
    for stop in _STOP.finditer(prose):
        is_within_steps = steps[0] <= stop.start() < steps[1]
        if is_within_steps or (stop["stop"] and not _ends_sentence(prose, stop, begin, uncased)):
            continue
        yield from _cut_to_length(text, start + begin, start + stop.end())
        begin = stop.end()
    yield from _cut_to_length(text, start + begin, end)


def trimmed(text: str, start: int, end: int) -> Span:
    """The span without white space at its ends; empty if there is nothing else."""
    piece = text[start:end].lstrip()
    start = end - len(piece)
    return start, start + len(piece.rstrip())


def _inline_steps(prose: str) -> Span:
    """From "1." to the last number of a procedure that is written on one line."""
    first = last = count = 0
    for step in _STEP.finditer(prose):
        if int(step[1]) == count + 1:
            first = first or step.start()
            last = step.end()
            count += 1
    return (first, last) if count > 1 else (0, 0)


def _ends_sentence(prose: str, stop: re.Match[str], begin: int, uncased: bool) -> bool:
    at = stop.start()
    after = _NEXT.match(prose, stop.end())
    following = after[1] if after else ""
    if following[:1] in ",;)":
        return False
    lower = following[0].islower() and following.islower() and not uncased
    if stop["stop"] != ".":
        return not lower
    before = prose[max(begin, at - 12) : at]
    if not before or before[-1].isspace():
        return following != "." and bool(before.strip(". "))
    last = _LAST_WORD.search(before)
    word = last[0].lower() if last else ""
    if _BEFORE_NAME.fullmatch(word) and not (word in ("ms", "v") and _OPENER.match(following)):
        return False
    if _BEFORE_NUMBER.fullmatch(word) and following[0].isdigit():
        return False
    if word.replace(".", "").isdigit() and before.strip() == word:
        return False
    initial = len(word) == 1 and word.isalpha() and not before[:-1].rstrip().endswith(("°", *"0123456789"))
    if initial or _DOTTED.fullmatch(word) or _MAY_END.fullmatch(word):
        return bool(_OPENER.match(following))
    return not (lower and (len(word) <= 4 or stop[0] != "."))


def _cut_to_length(text: str, start: int, end: int) -> Iterator[Span]:
    while start < end:
        cut = end
        if end - start > LONGEST_SENTENCE:
            half, limit = start + LONGEST_SENTENCE // 2, start + LONGEST_SENTENCE
            breaks = (text.rfind(mark, half, limit) for mark in ("\n", "; ", "，", ", ", " "))
            cut = next((found + 1 for found in breaks if found >= 0), limit)
        span = trimmed(text, start, cut)
        if span[0] < span[1]:
            yield span
        start = cut
