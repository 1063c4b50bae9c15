"""Search results as they are cached."""

import json

from llama_index.core.schema import NodeWithScore
from llama_index.core.storage.docstore.utils import doc_to_json, json_to_doc

_VERSION = 1
MAX_ENTRY = 2_000_000
"""Characters of JSON."""


def write(nodes: list[NodeWithScore]) -> str | None:
    """None for results that are too large, or that would not come back from JSON as they are."""
    try:
        rows = [{"node": doc_to_json(found.node), "score": found.score} for found in nodes]
        text = json.dumps({"version": _VERSION, "nodes": rows})
        return text if len(text) <= MAX_ENTRY and read(text) == nodes else None
    except Exception:
        return None


def read(text: str | None) -> list[NodeWithScore] | None:
    """None for a missing or damaged entry, or one of another version."""
    if text is None:
        return None
    try:
        entry = json.loads(text)
        if entry["version"] != _VERSION:
            return None
        return [NodeWithScore(node=json_to_doc(row["node"]), score=row["score"]) for row in entry["nodes"]]
    except Exception:
        return None
