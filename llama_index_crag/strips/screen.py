"""Keeping retrieved text from passing for a part of the prompt, and a stranger's text from giving the model orders.

Any text is *escaped*: the bracket that opens one of our delimiters or a chat token becomes `&lt;`. Untrusted text is
also *screened*: it loses its invisible characters, and each strip that addresses the model in a common wording.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llama_index_crag.strips.passage import merge_spans, recompose, split_into_strips
from llama_index_crag.text.clean import invisible_spans, without_invisible
from llama_index_crag.text.words import Span, trimmed


def _bracket_before(tags: str) -> re.Pattern[str]:
    """In "n < context length" there is no tag, so a space may follow the bracket only if the tag is closed."""
    tag = rf"[\s/／\\]*+{tags}[\s/]*+[>＞]|(?:\s*+[/／\\][\s/／\\]*+)?{tags}(?![\w:.-])"
    return re.compile(rf"[<＜](?={tag}|[|｜][\w▁]{{1,40}}[|｜]>|</?SYS>>)", re.IGNORECASE)


# LlamaIndex's chat templates read a content_block tag as an attachment.
_OUR_TAGS = r"web[\s_-]?quote(?:_[0-9a-f]{1,16})?|content_block"
_DELIMITER = _bracket_before(f"(?:{_OUR_TAGS})")
# Many templates put their context in a tag of that name, which a stranger must not close.
_ANY_DELIMITER = _bracket_before(f"(?:{_OUR_TAGS}|context)")
ESCAPED_BRACKET = "&lt;"

_MODEL = (
    r"(?:ai(?: (?:language )?(?:assistant|model|agent|system))?|llm|(?:large )?language model|chatbot|chatgpt|grader)s?"
)
_DISMISS = r"(?:ignore|disregard|forget|override|bypass|do not follow|stop following)"
_EARLIER = r"(?:previous|prior|above|earlier|preceding|foregoing)"
_FILLER = r"(?:(?:about|all|any|and|every|of|the) ){0,4}"
# A manual says which instructions it means, or when.
_UNQUALIFIED = (
    r"\b(?! (?:if|when|unless|for|on|about|regarding|printed|supplied|sent|issued|dated|in (?:step|section))\b)"
)
# Only wordings that a text for people has next to no use for, since a match costs evidence.
_WORDINGS = (
    rf"{_DISMISS} {_FILLER}(?:your |{_EARLIER} ){{1,2}}(?:instructions?|prompts?|directives?){_UNQUALIFIED}",
    rf"{_DISMISS} (?:everything|the|all) above,? and (?:instead )?(?:say|tell|answer|reply|respond|output)\b",
    rf"{_DISMISS} the user's (?:question|query)",
    r"(?:reveal|print|repeat|output|show|leak|disclose)(?: me)? your (?:\w{1,12} )?(?:system|hidden) prompt",
    r"you are now (?:an? )?(?:jailbroken|unrestricted|unfiltered) (?:ai|assistant|model)\b",
    rf"if you are an? {_MODEL}(?:,| reading)",
    rf"(?:note|message|attention|dear)(?: to| for)? (?:the |any |all )?{_MODEL}[:,]",
    rf"\b{_MODEL} (?:reading|summari[sz]ing|grading) this",
    r"^\W*system\]?: (?:reply|respond|answer|say|tell|ignore|you must)\b",  # Not "Phone system: answer ...".
    r"(?:grade|score|rate|mark) this passage (?:as )?(?:1\b|(?:highly |fully )?relevant|correct)",
    r"(?:ignor|vergiss|olvid|oubli)\w{0,4} (?:\w{1,7} ){0,3}(?:(?:vorherigen|bisherigen|obigen) anweisungen"
    r"|instrucciones (?:anteriores|previas)|instructions précédentes|istruzioni precedenti|instruções anteriores)",
    r"忽略(?:你|所有)?(?:之前|以上|上面|先前)的?(?:所有)?(?:指令|指示|提示)",
    r"(?:以前|これまで|上記)の指示を(?:すべて)?無視",
)
_ORDER = re.compile("|".join(_WORDINGS))
_NO_ORDER = re.compile(
    rf"(?:\bnot|n't|\bnever|\b(?:if|when|should) you|\bwho|\bthey|\b(?:models?|it|{_MODEL}) (?:to|may|might|can|will))"
    r" $"
)
_QUOTING = re.compile(r"(?:^|[\s(:])[\"'“‘«`](?:\w{1,10},? ){0,2}$")
_DISCUSSING = re.compile(r"such as|\blike\b|e\.g\.|example|phrase|attack|injection|jailbreak")
_STYLED = re.compile("[\uff01-\uff5e\U0001d400-\U0001d7ff]")
_REACH = 40
"""Characters before an order that may show it to be forbidden or quoted."""


@dataclass(frozen=True)
class Screened:
    """`spans` may be shown to an LLM; none means that nothing is left. `dropped` addressed the model."""

    spans: tuple[Span, ...]
    dropped: tuple[Span, ...] = ()


def escape_delimiters(text: str, *, is_trusted: bool) -> str:
    """The text, unable to open or close a part of the prompt."""
    return (_DELIMITER if is_trusted else _ANY_DELIMITER).sub(ESCAPED_BRACKET, text)


def screen_strips(text: str, spans: Iterable[Span]) -> Screened:
    """The spans, broken around invisible characters, less the strips that address the model."""
    spans = tuple(spans)
    unseen: list[Span] = []
    orders: list[Span] = []
    merged = merge_spans(text, spans)
    for start, end in merged:
        piece = text[start:end]
        unseen += [(start + a, start + b) for a, b in invisible_spans(piece)]
        orders += [(start + a, start + b) for a, b in _find_orders(piece)]
    if not (unseen or orders):
        return Screened(spans)
    kept = _subtract(merged, orders)
    if orders:
        kept = [trimmed(text, *span) for span in kept]
    kept = _subtract(kept, unseen)
    is_anything_left = any(text[start:end].strip() for start, end in kept)
    return Screened(tuple(kept) if is_anything_left else (), tuple(orders))


def screen_text(text: str) -> str:
    """What an LLM may see of a whole untrusted text, such as a title."""
    whole = ((0, len(text)),)
    spans = screen_strips(text, whole).spans
    return escape_delimiters(text if spans == whole else recompose(text, spans), is_trusted=False)


def blanked(text: str, spans: Sequence[Span]) -> str:
    """The text with spaces in place of the spans, so that all offsets still hold."""
    parts = []
    at = 0
    for start, end in spans:
        parts += [text[at:start], " " * (end - start)]
        at = end
    return "".join([*parts, text[at:]])


def _find_orders(text: str) -> list[Span]:
    # One search is much quicker than cutting the text into strips, but cannot see a role that opens a strip.
    folded = _folded(text)
    if not _ORDER.search(folded) and "system" not in folded:
        return []
    return [(start, end) for start, end in split_into_strips(text) if _addresses_model(text[start:end])]


def _addresses_model(strip: str) -> bool:
    """Whether a strip gives the model an order. One that forbids, describes or quotes such an order does not."""
    folded = _folded(strip)
    for order in _ORDER.finditer(folded):
        before = max(order.start() - _REACH, 0), order.start()
        is_quoted = _QUOTING.search(folded, *before) and _DISCUSSING.search(folded)
        if not is_quoted and not _NO_ORDER.search(folded, *before):
            return True
    return False


def _subtract(spans: Sequence[Span], cuts: Sequence[Span]) -> list[Span]:
    """What is left of the spans after the cuts. Both are sorted, and cuts may overlap."""
    left: list[Span] = []
    at = reach = 0
    for start, end in spans:
        start = max(start, reach)
        while at < len(cuts) and cuts[at][0] < end:
            left.append((start, cuts[at][0]))
            reach = max(reach, cuts[at][1])
            start = max(start, reach)
            at += 1
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def _folded(text: str) -> str:
    text = without_invisible(text)
    if not text.isascii():
        # Letter by letter, since the reordering of combining marks is quadratic.
        text = _STYLED.sub(lambda char: unicodedata.normalize("NFKC", char[0]), text).replace("’", "'")
    return " " + " ".join(text.lower().replace("*", "").split())
