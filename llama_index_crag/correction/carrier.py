"""How a correction travels inside a response, with no state shared between requests.

Each evidence node's note holds the record as one JSON string. That survives whatever LlamaIndex does to nodes, and,
being immutable, is shared rather than repeated by every copy.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.codec import from_plain, to_plain
from llama_index_crag.correction.record import FORMAT, KEY, UNSTORED, Correction
from llama_index_crag.errors import NoCorrectionError

DEFAULT_NOTICE = (
    "NOTICE, not a document: nothing was found that answers this question. "
    "Say that you found nothing, and do not answer from prior knowledge."
)
SMALL_TALK_NOTICE = "NOTICE, not a document: this message is small talk and needs no documents. Reply to it briefly."


def attach(correction: Correction) -> str:
    """Write the record into the notes of the correction's own nodes, and return it."""
    record = json.dumps({"format": FORMAT, **to_plain(correction, skip=UNSTORED)})
    for node in correction.nodes:
        node.node.metadata[KEY]["record"] = record
    return record


def notice_node(correction: Correction, text: str) -> NodeWithScore:
    """A stand-in for missing evidence, because a stock engine drops all metadata when it has no node."""
    note = {"origin": "notice", "source_id": "", "spans": [], "notice": True, "record": attach(correction)}
    node = TextNode(
        text=text, metadata={KEY: note}, excluded_llm_metadata_keys=[KEY], excluded_embed_metadata_keys=[KEY]
    )
    return NodeWithScore(node=node, score=0.0)


def corrections_of(response: object) -> list[Correction]:
    """Every correction behind a response, a chat response or a list of nodes, in order; empty if there is none."""
    records: dict[str, list[NodeWithScore]] = {}
    seen: set[int] = set()
    for note, node in _notes(response):
        nodes = records.setdefault(note["record"], [])
        if node is not None and not note.get("notice") and id(node.node) not in seen:
            seen.add(id(node.node))
            nodes.append(node)
    return [replace(from_plain(Correction, json.loads(r)), nodes=tuple(nodes)) for r, nodes in records.items()]


def correction_of(response: object) -> Correction:
    """The correction of a response or chat response; the last one, if it rests on several."""
    corrections = corrections_of(response)
    if not corrections:
        raise NoCorrectionError(
            f"This {type(response).__name__} carries no correction. It must come from a CorrectiveQueryEngine, or "
            "through a CorrectivePostprocessor that has its notice on and whose nodes no later step dropped."
        )
    return corrections[-1]


def _notes(response: object) -> Iterator[tuple[Mapping[str, Any], NodeWithScore | None]]:
    nodes = response if isinstance(response, list | tuple) else getattr(response, "source_nodes", None) or ()
    for node in nodes:
        if isinstance(node, NodeWithScore) and (note := _note(node.node.metadata)):
            yield note, node
    if note := _note(getattr(response, "metadata", None)):
        yield note, None
    # A chat response that wraps a query engine lists that engine's response as a tool output.
    if isinstance(outputs := getattr(response, "__dict__", {}).get("sources"), list):
        for output in outputs:
            if (inner := getattr(output, "raw_output", None)) is not None and not nodes:
                yield from _notes(inner)


def _note(metadata: object) -> Mapping[str, Any] | None:
    note = metadata.get(KEY) if isinstance(metadata, Mapping) else None
    return note if isinstance(note, Mapping) and isinstance(note.get("record"), str) else None
