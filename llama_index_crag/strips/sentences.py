"""Finding the sentences in a run of prose."""

import re
from collections.abc import Iterator

from llama_index_crag.nodes import Span

LONGEST = 1000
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


def sentences(text: str, start: int, end: int) -> Iterator[Span]:
    """The sentences of `text[start:end]`, without the white space around them. Line breaks end nothing."""
    prose = text[start:end]
    uncased = prose.islower()
    steps = _inline_steps(prose)
    begin = 0
    for stop in _STOP.finditer(prose):
        if steps[0] <= stop.start() < steps[1] or (stop["stop"] and not _ends(prose, stop, begin, uncased)):
            continue
        yield from _bounded(text, start + begin, start + stop.end())
        begin = stop.end()
    yield from _bounded(text, start + begin, end)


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
            first, last, count = first or step.start(), step.end(), count + 1
    return (first, last) if count > 1 else (0, 0)


def _ends(prose: str, stop: re.Match[str], begin: int, uncased: bool) -> bool:
    at = stop.start()
    following = match[1] if (match := _NEXT.match(prose, stop.end())) else ""
    if following[:1] in ",;)":
        return False
    lower = following[0].islower() and following.islower() and not uncased
    if stop["stop"] != ".":
        return not lower
    before = prose[max(begin, at - 12) : at]
    if not before or before[-1].isspace():
        return following != "." and bool(before.strip(". "))
    word = match[0].lower() if (match := _LAST_WORD.search(before)) else ""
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


def _bounded(text: str, start: int, end: int) -> Iterator[Span]:
    while start < end:
        cut = end
        if end - start > LONGEST:
            breaks = (text.rfind(mark, start + LONGEST // 2, start + LONGEST) for mark in ("\n", "; ", "，", ", ", " "))
            cut = next((found + 1 for found in breaks if found >= 0), start + LONGEST)
        span = trimmed(text, start, cut)
        if span[0] < span[1]:
            yield span
        start = cut
