"""The reason given with a local grade."""

from collections.abc import Mapping

from llama_index_crag.graders.base import DOUBTED
from llama_index_crag.graders.released.gist import is_rescued
from llama_index_crag.graders.released.reading import LOOSELY_RELATED

_MAX_QUOTE = 60


def quote(text: str) -> str:
    line = " ".join(text.split()).rstrip(".,;:")
    return f'"{line[:_MAX_QUOTE]}..."' if len(line) > _MAX_QUOTE else f'"{line}"'


def reason_for(signals: Mapping[str, float], answer: str) -> str:
    relevance = signals["relevance"]
    parts = ["on topic" if relevance >= 0 else "loosely related" if relevance >= LOOSELY_RELATED else "off topic"]
    if relevance < 0 and is_rescued(signals):
        parts = ["close in meaning"]
    if signals["conflict"]:
        parts.append("another year or number than the question's")
    if answer:
        parts.append(f"likely answer {quote(answer)}")
    elif signals["read"] and signals["answer"] <= 0:
        parts.append("no explicit answer found")
    if DOUBTED in signals:
        parts.append("may answer in other words")
    return "; ".join(parts)
