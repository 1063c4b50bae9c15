"""Removing private words, personal details and keys from a query before it goes to a third party's search."""

import inspect
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import regex
from pydantic import SkipValidation

from llama_index_crag.runtime.options import checked
from llama_index_crag.runtime.secrets import KEY_SHAPE
from llama_index_crag.text.clean import without_invisible
from llama_index_crag.text.words import STOP_WORDS, Span, content_words, word_set

_log = logging.getLogger("llama_index_crag")


@checked
@dataclass(frozen=True)
class Privacy:
    """What is removed from a search query before it goes to a third party, such as Tavily or Wikipedia.

    A query loses the words that only your documents gave, and the personal details and secrets that the user typed.
    Names, addresses and diagnoses that the user typed stay: catch them with `patterns` or `hook`.

    Args:
        redact: Whether to remove e-mail addresses, phone, card, account and identity numbers, passwords and keys.
        patterns: Regular expressions whose matches are removed too, even with `redact=False`.
        hook: A quick sync function from the redacted query to the one to send. With None or an error, none is sent.
        follow_up: Whether text from your own documents may shape such a query, as in a chat's follow-up.

    Examples:
        >>> Privacy(patterns=["ACME-[0-9]+"]).outgoing("ACME-12 refund rules ann@example.org", "tavily")
        'refund rules'
    """

    redact: bool = True
    # Both may hold the very names that are to stay private.
    patterns: SkipValidation[Sequence[str | re.Pattern[str]]] = field(default=(), repr=False)
    hook: Callable[[str], str | None] | None = field(default=None, repr=False)
    follow_up: bool = False

    def __post_init__(self) -> None:
        if inspect.iscoroutinefunction(self.hook):
            raise TypeError("hook must be a plain function, not an async one, from a query to a query or None.")
        listed = (self.patterns,) if isinstance(self.patterns, str | re.Pattern) else self.patterns
        object.__setattr__(self, "patterns", tuple(_compile_pattern(at, pattern) for at, pattern in enumerate(listed)))

    def outgoing(self, query: str, source_name: str) -> str | None:
        """The query as it would be sent to that source, or None if it is vetoed or nothing searchable is left."""
        sent = self.redacted(query)
        if not sent.strip() or (sent != query and not content_words(sent)):
            return None
        if self.hook is None:
            return sent
        try:
            changed = self.hook(sent)
        except Exception as error:
            # Only the type: the message may quote the query.
            _log.warning("Nothing was sent to %s: the privacy hook raised %s.", source_name, type(error).__name__)
            return None
        return changed if isinstance(changed, str) and changed.strip() else None

    def redacted(self, text: str) -> str:
        """Return the text without its private parts. No placeholder is left, since a search would look for it."""
        if not self.redact and not self.patterns:
            return text
        text = without_invisible(text)
        spans = [hit.span() for pattern in self.patterns for hit in re.finditer(pattern, text) if hit[0]]
        if self.redact:
            spans += _personal_spans(text)
        if not spans:
            return text
        parts = []
        at = 0
        for start, end in sorted(spans):
            parts.append(text[at:start])
            at = max(at, end)
        parts.append(text[at:])
        return " ".join(" ".join(parts).split())


def without_private_words(query: str, public: Sequence[str], private: Sequence[str]) -> str:
    """The query without each word that a private text holds, and no public one. Lower-case function words stay."""
    written = {word.casefold() for text in public for word in _SPOKEN_WORD.findall(text)}
    new = {word for word in _SPOKEN_WORD.findall(query) if word.casefold() not in written and word not in STOP_WORDS}
    if not new:
        return query
    # "days" for the user's "day" gives nothing away, but a name that only looks like a form of it might.
    stems = set(content_words(" ".join(written)))
    new = {word for word in new if not (word.islower() and word.isalpha() and stems.intersection(content_words(word)))}
    secret = without_invisible("\n".join(private)).casefold()
    hidden = {word for word in new if word.casefold() in secret}
    return " ".join(_SPOKEN_WORD.sub(lambda word: "" if word[0] in hidden else word[0], query).split())


def _compile_pattern(place: int, pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """Its errors do not show the pattern, which may hold a private name."""
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise TypeError(f"patterns[{place}] must be a regular expression over text; got {type(pattern).__name__}.")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"patterns[{place}] is no regular expression ({error}); use re.escape for text.") from None


# In a script without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SPOKEN_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_LETTER = r"A-Za-z0-9À-\u052f"
_EMAIL = re.compile(
    rf"(?<![{_LETTER}_.%+'-])[{_LETTER}_.%+'-]++(?:@|%40| ?[\[(]at[\])] ?)(?:[{_LETTER}-]{{1,63}}\.){{1,8}}"
    rf"[^\W\d_]{{2}}[{_LETTER}]*"
)
_DIGITS = re.compile(r"[0-9]+(?:[ .-]{1,3}[0-9]+)*+")
_GROUP = re.compile(r"[0-9]+")
_IBAN = re.compile(r"(?<![a-z0-9])(?=([a-z]{2}[0-9]{2}(?:[ -]?[a-z0-9]){11,30}))", re.IGNORECASE | re.ASCII)
_PHONE = re.compile(
    r"(?<![\w+$€£/-])(?<!\d[.,])(?:"
    r"(?:\+ ?|00)[1-9](?:[ ./()-]{0,3}\d){7,14}"  # International.
    r"|(?:1[ .-]?)?(?:\([2-9]\d\d\) ?\d{3}[ .-]?|[2-9]\d\d(?:-\d{3}-|\.\d{3}\.| \d{3}[ -]))\d{4}"  # US, Canada.
    r"|(?!\d{5}-\d{4}\b|\d{7,9}\b)(?:\(0[1-9]\d{0,3}\) ?|0[1-9]\d{0,3}[ /-]?)\d{3,4}[ -]?\d{3,4}"  # National.
    r"|0[1-9](?:[ .-]\d\d){4}"  # In pairs.
    r"|1[3-9]\d[ -]\d{4}[ -]\d{4}"  # Chinese.
    r")(?!\w|[.,-]\d)",
    re.ASCII,
)
_ANNOUNCED_PHONE = re.compile(
    r"(?:\b(?:(?:tele|cell ?)?phoned?|tel|t[eé]l[eé](?:fono?|phone)|mobile|cell|fax|call(?:ed|ing)?|dial|text|whatsapp"
    r"|my number)\b|电话|手机|電話)(?:[ .:#是は]{1,3}(?:me|us|him|her|them|at|on|is|from|number|no)\b){0,4}"
    r"[ .:#是は]{0,3}(?!(?:19|20)\d\d[ -](?:(?:19|20)\d\d|\d\d-\d\d)\b)(?P<it>\(?\d(?:[ ./()-]{0,2}\d){6,14})(?!\d)",
    re.IGNORECASE,
)
_CATALOGUE_LABEL = re.compile(
    r"\b(?:isbn(?:-1[03])?|issn|ean|upc|gtin|sku|part|p/n|model|article|item|version|build|doi|patent)"
    r"(?: (?:number|no|nr))?[ .:#]{0,3}$",
    re.IGNORECASE,
)
_LABELLED_KEY = re.compile(
    r"(?:\b(?:Bearer|Authorization: Basic) "
    r"|(?:api[-_ ]?key|(?:access|private|secret|licen[cs]e|product)[-_ ]key|token|secret|[?&]key|(?P<password>"
    r"pass(?:w(?:or)?d|wort|phrase|code))|(?<![a-z])(?:pwd?|pass(?= ?[=:])))"
    r"['\"]?(?: ?(?P<equals>=) ?|(?P<colon>:) ?| (?P<verb>is|was) |(?(password) |(?!))))"
    r"(?P<it>'[^']{1,99}'|\"[^\"]{1,99}\"|[^\s'\"&]+)",
    re.IGNORECASE,
)
_SAID_OF_PASSWORDS = STOP_WORDS | word_set("not too wrong correct incorrect invalid expired rejected required locked")
_LOGIN = re.compile(r"(?<!\S)(?:-[uU]|--(?:proxy-)?user|--auth)[ =]?(?P<it>[^\s:]+:\S+)")
_PASSWORD_FLAG = re.compile(r"(?<!\S)-p(?=\S*[A-Za-z])(?=\S*[\dA-Z])(?P<it>\S{6,})")
# A few words may stand between a label and its number, as in "my passport number is".
_LABELLED_NUMBER = re.compile(
    r"\b(?:(?P<short>cv[vc]2?|csc|(?:security|verification|one-time) code|otp|(?-i:PIN)|(?:my|our|the) pin)"
    r"|ssn|social security|passport|national (?:insurance|id)|nino|(?-i:NI|SIN|TIN|EIN|ID)|nhs|medicare|tax id"
    r"|(?:driver['’]?s|driving) licen[cs]e|identity|account|routing|sort code|aadhaa?r|cpf|dni|bsn)"
    r"(?:[ .:#=]{1,3}(?:number|no|nr|code|card|is|was)\b){0,3}[ .:#=]{0,3}"
    r"(?P<it>(?-i:[A-Z]{2} (?=\d))?(?=[a-z-]{0,6}\d)[a-z0-9]+(?:[.-][a-z0-9]+| \d+\b| (?-i:[A-D])\b)*+)",
    re.IGNORECASE,
)
# These layouts are those of identity numbers in the US, the UK, Brazil and China, and of an AWS secret.
_UNLABELLED = re.compile(
    r"(?<![\w/-])(?:\d{3}([- ])\d\d\1\d{4}|[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]|\d{3}\.\d{3}\.\d{3}-\d\d"
    r"|\d{6}(?:19|20)\d{9}[\dX]|(?=\S*[A-Z]{3})(?=\S*[a-z])(?=\S*\d)[A-Za-z0-9+/]{40})(?![\w/-])",
    re.ASCII,
)
_WORD = re.compile(r"[^\W\d_]+(?:[-_][^\W\d_]+)*[.,;:?!)]*")
_LONG = re.compile(r"[A-Za-z0-9+_=-]{20,}")
_HEX = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


def _personal_spans(text: str) -> list[Span]:
    """The spans are in no order, and may overlap. Presidio needs spaCy, knows no secrets, and found half of these."""
    text = _NOT_ASCII.sub(lambda char: _fold_character(char[0]), text)
    spans = [hit.span() for pattern in (_EMAIL, KEY_SHAPE) for hit in pattern.finditer(text)]
    for pattern in (_ANNOUNCED_PHONE, _LOGIN, _PASSWORD_FLAG):
        spans += (hit.span("it") for hit in pattern.finditer(text))
    spans += (hit.span("it") for hit in _LABELLED_KEY.finditer(text) if _is_labelled_key(hit))
    for hit in _LABELLED_NUMBER.finditer(text):
        if sum(map(str.isdigit, hit["it"])) >= (3 if hit["short"] else 6):
            spans.append(hit.span("it"))
    spans += (hit.span() for hit in _LONG.finditer(text) if _is_random(hit[0]))
    numbers = (hit.span() for pattern in (_PHONE, _UNLABELLED) for hit in pattern.finditer(text))
    spans += ((start, end) for start, end in numbers if not _CATALOGUE_LABEL.search(text, max(start - 24, 0), start))
    return [*spans, *_card_spans(text), *_iban_spans(text)]


def _is_labelled_key(hit: re.Match[str]) -> bool:
    """In "token: expired" and "the password policy" a plain word follows, and is no key. A password may be one."""
    value = hit["it"].rstrip(".,;:?)")
    if hit["password"] and (hit["colon"] or hit["verb"]) and value.casefold() not in _SAID_OF_PASSWORDS:
        return True
    return bool(hit["equals"]) or (len(value) >= 6 and not _WORD.fullmatch(hit["it"]))


def _fold_character(char: str) -> str:
    """One character for one, so that offsets hold: any script's digits, dashes and spaces, and full-width forms."""
    if char.isdecimal():
        return str(int(char))
    if unicodedata.category(char) == "Pd":
        return "-"
    folded = unicodedata.normalize("NFKC", char)
    return folded if len(folded) == 1 else char


def _card_spans(text: str) -> Iterator[Span]:
    """Any few neighbouring groups of digits, since an expiry date or an order number may stand beside a card."""
    for run in _DIGITS.finditer(text):
        groups = list(_GROUP.finditer(text, *run.span()))
        for at, first in enumerate(groups):
            is_a_fraction = at > 0 and text[first.start() - 1] == "."
            may_open_a_card = len(first[0]) == 4 or (len(first[0]) >= 13 and not is_a_fraction)
            if not may_open_a_card:
                continue
            parts: list[str] = []
            for group in groups[at : at + 5]:
                parts.append(group[0])
                if _is_card(parts):
                    yield first.start(), group.end()
                if len(group[0]) < 4:
                    break


def _is_card(parts: list[str]) -> bool:
    digits = "".join(parts)
    # Thirteen digits are a bar code or an ISBN, but for old Visa cards.
    if not 13 <= len(digits) <= 19 or digits[0] not in ("4" if len(digits) == 13 else "23456"):
        return False
    if all(len(part) == 4 and part[:2] in ("19", "20") for part in parts):  # A list of years.
        return False
    # Luhn's checksum doubles every second digit from the right, and adds up the digits of the results.
    weighted = (int(digit) * (1 + at % 2) for at, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in weighted) % 10 == 0


def _iban_spans(text: str) -> Iterator[Span]:
    for hit in _IBAN.finditer(text):
        for end in range(hit.end(1), hit.start() + 14, -1):
            if not text[end - 1].isalnum() or (text[end : end + 1].isalnum() and text[end].isascii()):
                continue
            code = re.sub("[ -]", "", text[hit.start() : end])
            if len(code) < 15 or sum(map(str.isdigit, code)) < 8:
                break
            as_digits = "".join(str(int(char, 36)) for char in code[4:] + code[:4])
            if int(as_digits) % 97 == 1:  # The checksum of ISO 13616.
                yield hit.start(), end
                break


def _is_random(token: str) -> bool:
    """Names and part numbers are made of words, or of short groups; a key keeps changing its kind of character."""
    if _HEX.search(token) and not token.isdigit():
        return True
    for part in re.split("[-_]", token):
        runs = _RUN.findall(part)
        changes = sum(a.isdigit() != b.isdigit() for a, b in pairwise(runs))
        mixed = not part.isupper() and not part.islower()
        is_long = len(part) >= (16 if mixed else 24)
        has_short_runs = len(part) < 3 * len(runs)
        if is_long and has_short_runs and (mixed or changes >= 6):
            return True
    return False
