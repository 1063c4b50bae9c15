"""Finding e-mail addresses, card and phone numbers, IBANs and keys in a text, by their shape and in linear time."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

Span = tuple[int, int]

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
_CALLED = re.compile(
    r"(?:\b(?:(?:tele|cell ?)?phoned?|tel|t[eé]l[eé](?:fono?|phone)|mobile|cell|fax|call(?:ed|ing)?|dial|text|whatsapp"
    r"|my number)\b|电话|手机|電話)(?:[ .:#是は]{1,3}(?:me|us|him|her|them|at|on|is|from|number|no)\b){0,4}"
    r"[ .:#是は]{0,3}(?!(?:19|20)\d\d[ -](?:(?:19|20)\d\d|\d\d-\d\d)\b)(?P<it>\(?\d(?:[ ./()-]{0,2}\d){6,14})(?!\d)",
    re.IGNORECASE,
)
_CATALOGUED = re.compile(
    r"\b(?:isbn(?:-1[03])?|issn|ean|upc|gtin|sku|part|p/n|model|article|item|version|build|doi|patent)"
    r"(?: (?:number|no|nr))?[ .:#]{0,3}$",
    re.IGNORECASE,
)
_KEY = re.compile(
    r"(?<![\w-])(?:(?:sk|pk|rk|tvly|gsk|hf|xai|pplx|gh[pousr]|github_pat|glpat|xox[a-z]|npm|pypi|whsec)[-_]"
    r"(?=[\w-]{0,80}[A-Z0-9])(?=[\w-]{0,80}[^\W_]{12})[\w-]+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{20,}|eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}KEY-----)?"
    r"|(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,200}@",
    re.ASCII,
)
_LABELLED = re.compile(
    r"(?:\bBearer |(?:api[-_ ]?key|access[-_ ]key|token|secret|passw(?:or)?d|[?&]key)"
    r"['\"]?(?: ?(?P<equals>=) ?|: ?| is )['\"]?)(?P<it>[^\s'\"&]{6,})",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]+(?:[-_][^\W\d_]+)*[.,;:?!)]*")
_LONG = re.compile(r"[A-Za-z0-9+_=-]{20,}")
_HEX = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


def personal_spans(text: str) -> list[Span]:
    """In any order, and they may overlap."""
    text = _NOT_ASCII.sub(lambda char: _plain(char[0]), text)
    spans = [hit.span() for pattern in (_EMAIL, _KEY) for hit in pattern.finditer(text)]
    spans += (hit.span("it") for hit in _CALLED.finditer(text))
    spans += (hit.span("it") for hit in _LABELLED.finditer(text) if hit["equals"] or not _WORD.fullmatch(hit["it"]))
    spans += (hit.span() for hit in _LONG.finditer(text) if _is_random(hit[0]))
    phones = (hit.span() for hit in _PHONE.finditer(text))
    spans += (span for span in phones if not _CATALOGUED.search(text, max(span[0] - 24, 0), span[0]))
    return [*spans, *_cards(text), *_ibans(text)]


def _plain(char: str) -> str:
    """One character for one, so that offsets hold: any script's digits, dashes and spaces, and full-width forms."""
    if char.isdecimal():
        return str(int(char))
    if unicodedata.category(char) == "Pd":
        return "-"
    folded = unicodedata.normalize("NFKC", char)
    return folded if len(folded) == 1 else char


def _cards(text: str) -> Iterator[Span]:
    """Any few neighbouring groups of digits, since an expiry date or an order number may stand beside a card."""
    for run in _DIGITS.finditer(text):
        groups = list(_GROUP.finditer(text, *run.span()))
        for at, first in enumerate(groups):
            if len(first[0]) != 4 and (len(first[0]) < 13 or (at and text[first.start() - 1] == ".")):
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
    if all(len(part) == 4 and part[:2] in ("19", "20") for part in parts):
        return False
    return sum(sum(divmod(int(digit) * (1 + at % 2), 10)) for at, digit in enumerate(reversed(digits))) % 10 == 0


def _ibans(text: str) -> Iterator[Span]:
    for hit in _IBAN.finditer(text):
        for end in range(hit.end(1), hit.start() + 14, -1):
            if not text[end - 1].isalnum() or (text[end : end + 1].isalnum() and text[end].isascii()):
                continue
            code = re.sub("[ -]", "", text[hit.start() : end])
            if len(code) < 15 or sum(map(str.isdigit, code)) < 8:
                break
            if int("".join(str(int(char, 36)) for char in code[4:] + code[:4])) % 97 == 1:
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
        if len(part) >= (16 if mixed else 24) and len(part) < 3 * len(runs) and (mixed or changes >= 6):
            return True
    return False
