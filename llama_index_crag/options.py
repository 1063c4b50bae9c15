"""Rejecting unknown keyword arguments. LlamaIndex lets a misspelt one vanish; we raise."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any


def parameters(function: Callable[..., Any]) -> set[str]:
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name for p in inspect.signature(function).parameters.values() if p.kind in named} - {"self"}


def reject_unknown(given: Iterable[str], known: set[str], hints: Mapping[str, str]) -> None:
    """`hints` are for names that are no misspelling, but belong elsewhere."""
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1, cutoff=0.75)
            hint = hints.get(name) or (f"Did you mean {close[0]!r}?" if close else "")
            raise TypeError(f"Unknown option {name!r}. {hint}".rstrip())
