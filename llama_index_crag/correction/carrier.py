"""How a correction travels inside a response, with no state shared between requests.

Each evidence node's note holds the record as one JSON string. That survives whatever LlamaIndex does to nodes, and,
being immutable, is shared rather than repeated by every copy.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from llama_index.core.bridge.pydantic import BaseModel
from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.codec import from_plain, to_plain
from llama_index_crag.correction.record import FORMAT, KEY, UNSTORED, Correction
from llama_index_crag.errors import NoCorrectionError
from llama_index_crag.nodes import Span

DEFAULT_NOTICE = (
    "NOTICE, not a document: nothing was found that answers this question. "
    "Say that you found nothing, and do not answer from prior knowledge."
)
SMALL_TALK_NOTICE = "NOTICE, not a document: this message is small talk and needs no documents. Reply to it briefly."


def note_of(
    origin: str, source_id: str, spans: Iterable[Span], score: float | None, *, web: bool = False
) -> dict[str, Any]:
    """Every key that a note has, but for the record, which `attach` adds."""
    return {
        "origin": origin,
        "source_id": source_id,
        "spans": [list(span) for span in spans],
        "score": score,
        "web": web,
        "stale": "",
        "verbatim": True,
    }


def attach(correction: Correction) -> str:
    """Write the record into the notes of the correction's own nodes, and return it."""
    record = json.dumps({"format": FORMAT, **to_plain(correction, skip=UNSTORED)})
    for node in correction.nodes:
        node.node.metadata[KEY]["record"] = record
    return record


def notice_node(correction: Correction, text: str) -> NodeWithScore:
    """A stand-in for missing evidence, because a stock engine drops all metadata when it has no node."""
    note = note_of("notice", "", (), None) | {"notice": True, "record": attach(correction)}
    node = TextNode(
        text=text, metadata={KEY: note}, excluded_llm_metadata_keys=[KEY], excluded_embed_metadata_keys=[KEY]
    )
    return NodeWithScore(node=node, score=0.0)


def corrections_of(response: object) -> list[Correction]:
    """Every correction behind a result, in order; empty if there is none.

    It takes a response, a chat response, a tool's or an agent's output, a workflow event, a node, or a list or
    dictionary of them.
    """
    records: dict[str, list[NodeWithScore]] = {}
    for record, node in _records(response, {}):
        records.setdefault(record, []).extend([node] if node else [])
    return [replace(from_plain(Correction, json.loads(r)), nodes=tuple(nodes)) for r, nodes in records.items()]


def correction_of(response: object) -> Correction:
    """The correction of anything that `corrections_of` takes; the last one, if it rests on several."""
    corrections = corrections_of(response)
    if not corrections:
        raise NoCorrectionError(
            f"This {type(response).__name__} carries no correction. It must come from a CorrectiveQueryEngine, or "
            "through a CorrectivePostprocessor that has its notice on and whose nodes no later step dropped."
        )
    return corrections[-1]


def _records(value: object, seen: dict[int, object]) -> Iterator[tuple[str, NodeWithScore | None]]:
    """Each record found in a value, with the evidence node that carries it, if one does."""
    identity = value.node if isinstance(value, NodeWithScore) else value
    if id(identity) in seen:
        return
    seen[id(identity)] = identity  # Held, so that no other object gets its id.
    if isinstance(value, NodeWithScore):
        if note := _note(value.node.metadata):
            yield note["record"], None if note.get("notice") else value
    elif isinstance(value, Correction) and not value.nodes:
        yield attach(value), None
    else:
        for part in _parts(value):
            yield from _records(part, seen)
        if note := _note(getattr(value, "metadata", None)):
            yield note["record"], None


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, Correction):
        return value.nodes
    if nodes := getattr(value, "source_nodes", None):
        return [nodes]
    if isinstance(value, BaseModel):
        # Tool outputs, agent outputs and workflow events. An event keeps its result and loose fields in private.
        return [*vars(value).values(), *(value.__pydantic_private__ or {}).values()]
    # A chat response that wraps a query engine lists that engine's response as a tool output.
    return [getattr(value, "__dict__", {}).get("sources")]


def _note(metadata: object) -> Mapping[str, Any] | None:
    note = metadata.get(KEY) if isinstance(metadata, Mapping) else None
    return note if isinstance(note, Mapping) and isinstance(note.get("record"), str) else None
