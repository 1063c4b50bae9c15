"""Cleaning text of what a person cannot see, did not mean to paste, or is not meant to read."""

import re
import unicodedata

LONGEST_TOKEN = 128
"""Characters. A SHA-512 in hex just fits."""

_JOINERS = "\u200c\u200d\u180e"
_BLANKS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"
"""Invisible, though Unicode files them as letters, marks or symbols."""
_SELECTOR = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_NOT_PLAIN = re.compile(r"[^ -~\n\t]")
# Every character that may be invisible, listed so that ordinary text in any script is passed over in one scan.
_SUSPECT = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160"
    r"\u17b4\u17b5\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\u2800\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0"
    r"\ufff9-\ufffb\U000110bd-\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001d17a\U000e0000-\U000e01ef]"
)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han, Hangul and full-width forms: a run of these is not one token.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
_TOKEN = re.compile(rf"[^\s{_UNSPACED}]++")
_FIRST_JOINING = "\u0590"
"""Latin, Greek and Cyrillic come before it, and need no joiner."""
_THINKING_TAGS = ("<think>", "<thinking>", "<thought>", "<reasoning>", "[think]")
_LONGEST_START = 100
_THINKING_OPENS = re.compile("|".join(map(re.escape, _THINKING_TAGS)), re.IGNORECASE)
THINKING_CLOSES = re.compile(
    r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.IGNORECASE
)


def clean_question(question: str) -> str:
    """The question without invisible characters, and without tokens longer than `LONGEST_TOKEN`.

    Joiners stay where a script or an emoji needs them. A question of nothing but long tokens keeps its start.
    """
    seen = _NOT_PLAIN.sub(_as_seen, question)
    cleaned = _TOKEN.sub(lambda token: token[0] if len(token[0]) <= LONGEST_TOKEN else "", seen)
    return cleaned if cleaned.strip() else seen.strip()[:LONGEST_TOKEN]


def printable(text: str) -> str:
    """The text with a space for each line end and each other character that a terminal or a log could act on."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def one_line(text: str) -> str:
    """`printable`, with single spaces. The joiners stay, since they are a part of a word in scripts such as Persian."""
    return " ".join("".join(char if char in _JOINERS else printable(char) for char in text).split())


def without_invisible(text: str) -> str:
    """The text without invisible characters. Tabs and line ends stay; a form feed and its like become a space."""
    return _SUSPECT.sub(_as_seen, text)


def invisible_spans(text: str) -> list[tuple[int, int]]:
    """The span of each character that `without_invisible` removes or replaces."""
    if text.isascii() and text.replace("\n", "").isprintable():
        return []
    return [found.span() for found in _SUSPECT.finditer(text) if _as_seen(found) != found[0]]


def is_still_thinking(beginning: str) -> bool:
    """Whether a streamed reply that begins so is inside an opening thinking block, or in the middle of its tag."""
    start = beginning[:_LONGEST_START].lstrip().lower()
    if _THINKING_OPENS.match(start):
        return not THINKING_CLOSES.search(beginning)
    return any(tag.startswith(start) for tag in _THINKING_TAGS)


def without_thinking(reply: str) -> str:
    """The reply without its thinking blocks. Some servers drop the opening tag; an unclosed block runs to the end."""
    *closed, last = THINKING_CLOSES.split(reply)
    before = [part[: opening.start()] for part in closed if (opening := _THINKING_OPENS.search(part))]
    return "".join([*before, _THINKING_OPENS.split(last, maxsplit=1)[0]])


def _as_seen(found: re.Match[str]) -> str:
    char = found[0]
    text = found.string
    at = found.start()
    before = text[at - 1] if at else " "
    if char in _JOINERS:
        return char if _can_join(before) else ""
    if _SELECTOR.match(char):
        return char if _can_join(before) and not _SELECTOR.match(before) else ""
    if unicodedata.category(char) == "Cc" and char.isspace():
        return "" if text[at : at + 2] == "\r\n" else " "
    return "" if _is_invisible(char) else char


def _can_join(char: str) -> bool:
    return char >= _FIRST_JOINING and not _is_invisible(char) and unicodedata.category(char)[0] in "LMS"


def _is_invisible(char: str) -> bool:
    return char in _BLANKS or unicodedata.category(char) in ("Cc", "Cf", "Cs")
