"""Telling when a rejected passage may answer in other words.

The models reject many paraphrases, and most passages that do not answer look just the same to an embedder. So this
raises no score: it is only a reason to ask a better grader.
"""

from collections.abc import Mapping
from itertools import islice

from llama_index_crag.encoder.model import Model
from llama_index_crag.graders.released.gist import RESCUED, similarities
from llama_index_crag.graders.released.reading import Reading
from llama_index_crag.graders.released.scoring import Weights
from llama_index_crag.graders.released.signals import Finding
from llama_index_crag.words import content_words

_WINDOWS = 3
_RELATED = 0.25
_UNRELATED_LOGIT = -9.0


def reworded(
    embedder: Model, question: str, reading: Reading, found: Mapping[int, Finding], weights: Weights
) -> set[int]:
    """Of a set that would be discarded, the passages near to the question that hold under half of its words."""
    if any(weights.score(finding.signals) >= RESCUED for finding in found.values()):
        return set()
    words = set(content_words(question))
    unlike = [
        window
        for window in islice(reading.windows, _WINDOWS)
        if not _is_clear(found[window.owner].signals)
        and 2 * len(words.intersection(content_words(window.titled))) < len(words)
    ]
    return {window.owner for window, value in similarities(embedder, question, unlike).items() if value >= _RELATED}


def _is_clear(signals: Mapping[str, float]) -> bool:
    return bool(signals["conflict"] or signals["missing_names"] >= 1 or signals["relevance"] <= _UNRELATED_LOGIT)
