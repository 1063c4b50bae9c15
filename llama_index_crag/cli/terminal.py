"""Printing text that came from documents, the web or an LLM. Results go to stdout, all else to stderr."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# Control characters, overrides of the writing direction, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_KEY_VARIABLES = ("OPENAI_API_KEY", "TAVILY_API_KEY", "QDRANT_API_KEY", "CRAG_WIKI_TOKEN")
_SHORTEST_KEY = 8  # Local servers take placeholders such as "x", which are no secret and occur in ordinary words.


def safe(text: str) -> str:
    """Text that a terminal can only display, without any key from the environment."""
    return _UNSAFE.sub("\ufffd", _without_keys(text).replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def show(text: str = "") -> None:
    """Print part of the result."""
    _write(sys.stdout, safe(text) + "\n")


def show_json(value: Any) -> None:
    """Print the result as JSON. It is all ASCII, so it survives any encoding."""
    _write(sys.stdout, _without_keys(json.dumps(value, indent=2, allow_nan=False)) + "\n")


def note(text: str) -> None:
    """Print one line of progress, warning or error."""
    _write(sys.stderr, _erase() + safe(one_line(text)) + "\n")


class Progress:
    """Shows how far work has got: on one line of a terminal, or every few seconds in a log, unless it is quick."""

    def __init__(self, label: str, interval: float | None = None) -> None:
        self._label = label
        self._interval = (0.2 if sys.stderr.isatty() else 5.0) if interval is None else interval
        self._shown = time.monotonic()

    def __call__(self, name: str, done: float, total: int) -> None:
        if time.monotonic() - self._shown >= self._interval:
            self._shown = time.monotonic()
            line = f"{self._label} {done / total:.0%} ({int(done) + 1} of {total}) {safe(one_line(name))[-40:]}"
            _write(sys.stderr, _erase() + line + ("" if sys.stderr.isatty() else "\n"))

    def close(self) -> None:
        _write(sys.stderr, _erase())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # pypdf logs each flaw that it works around. A file that it cannot read is named as skipped.
        if not record.name.startswith("pypdf"):
            note(f"Warning: {record.getMessage()}")


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show logged warnings as notes, since they may quote a document or a server."""
    handler = _Notes(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _without_keys(text: str) -> str:
    for name in _KEY_VARIABLES:
        if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY:
            text = text.replace(key, "[key]")
    return text


def _erase() -> str:
    return "\r" + " " * 79 + "\r" if sys.stderr.isatty() else ""


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, errors="replace").decode(encoding))
    stream.flush()
