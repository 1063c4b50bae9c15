"""Types of arguments that several commands share."""

from argparse import ArgumentTypeError
from urllib.parse import urlsplit


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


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
