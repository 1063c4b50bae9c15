"""A case as a file states it, and where."""

from dataclasses import dataclass
from typing import Any

from llama_index_crag.errors import CragError


class CaseError(CragError, ValueError):
    """Cases cannot be read. The message names the file and the line."""


@dataclass(frozen=True)
class Row:
    place: str
    value: Any

    def error(self, problem: str) -> CaseError:
        return CaseError(f"{self.place}: {problem}.")


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else text[:50] + "…"
