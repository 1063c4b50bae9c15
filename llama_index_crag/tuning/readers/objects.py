"""JSON Lines, a JSON array, or an object that holds an array under "cases"."""

import json
import re
from collections.abc import Iterator

from llama_index_crag.tuning.readers.rows import CaseError, Row

_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_OPENING = re.compile(r'\s*(\{\s*"cases"\s*:\s*)?\[')
_CLOSING = re.compile(r"\]\s*\}?\s*\Z")


def json_rows(name: str, text: str) -> Iterator[Row]:
    """One value at a time, so that each is known by the line on which it starts."""
    decoder = json.JSONDecoder()
    opening = _OPENING.match(text)
    at, counted, line = opening.end() if opening else 0, 0, 1
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if opening and _CLOSING.match(text, at):
            return
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise CaseError(f"{name}, line {line}: the case that starts here is not valid JSON ({error}).") from error
        if isinstance(value, dict) and "question" not in value and isinstance(value.get("cases"), list):
            yield from (Row(f"{name}, case {number}", item) for number, item in enumerate(value["cases"], 1))
        else:
            yield Row(f"{name}, line {line}", value)
    if opening:
        raise CaseError(f"{name}, line {line}: the array is never closed. Was the file cut short?")
