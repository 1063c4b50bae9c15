"""Dropping search results that add nothing."""

import re
from collections.abc import Sequence

from llama_index_crag.correction.graded import Graded

_WORD = re.compile(r"\w+")


def novel(results: Sequence[Graded], known: Sequence[Graded]) -> list[Graded]:
    """The results whose words are not those of a known node or an earlier result, whatever the case and spacing.

    A fresh copy of a stale node confirms it, so it is new.
    """
    seen = {_words(g) for g in known if not g.stale}
    kept = []
    for result in results:
        words = _words(result)
        if not words or words not in seen:
            kept.append(result)
        if not result.stale:
            seen.add(words)
    return kept


def _words(graded: Graded) -> str:
    return " ".join(_WORD.findall(graded.text.casefold()))
