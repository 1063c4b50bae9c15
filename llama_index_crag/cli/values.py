"""Types of arguments that several commands share."""

from argparse import ArgumentTypeError
from contextlib import suppress
from urllib.parse import urlsplit


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError("must be a share above 0 and below 1, such as 0.25 for 25%")


def url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ArgumentTypeError("must start with http:// or https:// and name a host")
    return text.strip()


def question(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("must not be blank")
    # Bytes that the locale could not decode arrive as lone surrogates, which no tokenizer takes.
    return text.encode(errors="surrogateescape").decode(errors="replace").strip()
