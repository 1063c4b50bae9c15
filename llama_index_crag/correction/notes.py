"""How a correction travels inside a response, with no state shared between requests.

Each evidence node's note holds the record as one JSON string. That survives whatever LlamaIndex does to nodes, and,
being immutable, is shared rather than repeated by every copy. Only `correction_of` and `synthesize` read it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from llama_index.core.bridge.pydantic import BaseModel
from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.correction.record import CORRECTION_JSON, KEY, Correction, stored_form
from llama_index_crag.errors import NoCorrectionError
from llama_index_crag.text.words import Span

DEFAULT_NOTICE = (
    "NOTICE, not a document: nothing was found that answers this question. "
    "Say that you found nothing, and do not answer from prior knowledge."
)
SMALL_TALK_NOTICE = "NOTICE, not a document: this message is small talk and needs no documents. Just reply to it."


def add_note(
    node: NodeWithScore, origin: str, spans: Iterable[Span], score: float | None, *, web: bool = False, stale: str = ""
) -> dict[str, Any]:
    """Give one of our own nodes its note, hidden from the LLM and the embedder. `write_record` completes it."""
    note = node.node.metadata[KEY] = {
        "origin": origin,
        "source_id": node.node_id,
        "spans": [list(span) for span in spans],
        "score": score,
        "web": web,
        "stale": stale,
        "verbatim": True,
    }
    node.node.excluded_llm_metadata_keys.append(KEY)
    node.node.excluded_embed_metadata_keys.append(KEY)
    return note


def tell_generator(node: NodeWithScore, key: str, message: str) -> None:
    """Show a line to the LLM beside the node's text. As metadata it reaches any template and any engine."""
    node.node.metadata[key] = message
    node.node.excluded_embed_metadata_keys.append(key)


def guard_metadata(node: NodeWithScore, make_safe: Callable[[str], str]) -> None:
    """Hide each entry that `make_safe` changes from the LLM, and show the safe form under another key."""
    inner = node.node
    for key, value in list(inner.metadata.items()):
        if key == KEY or key in inner.excluded_llm_metadata_keys:
            continue
        name, text = make_safe(str(key)), make_safe(str(value))
        if (name, text) != (str(key), str(value)):
            inner.excluded_llm_metadata_keys.append(key)
            if name and text:
                tell_generator(node, f"{name} (screened)", text)


def write_record(correction: Correction, *other_notes: dict[str, Any]) -> str:
    """Write the record into the notes of the correction's own nodes and into any others, and return it."""
    record = json.dumps(stored_form(correction))
    for note in (*(node.node.metadata[KEY] for node in correction.nodes), *other_notes):
        note["record"] = record
    return record


def notice_node(correction: Correction, text: str) -> NodeWithScore:
    """A stand-in for missing evidence, because a stock engine drops all metadata when it has no node."""
    node = NodeWithScore(node=TextNode(text=text), score=0.0)
    add_note(node, "notice", (), None).update(source_id="", notice=True, record=write_record(correction))
    return node


class RetrievedEvidence(list[NodeWithScore]):
    """The nodes that an engine's `retrieve` gives. Even an empty list knows its correction, for `synthesize`."""

    def __init__(self, nodes: Iterable[NodeWithScore], correction: Correction) -> None:
        super().__init__(nodes)
        self.correction = correction


def corrections_of(response: object) -> list[Correction]:
    """Find every correction behind a result. A router, a sub-question engine or an agent may make several.

    `response` is a response, a chat response, a tool's or an agent's output, a workflow's result or event, a node, or a
    list or dictionary of these. Read a stream to its end first if you need to know whether the generator refused.

    A correction travels in the source nodes, so it is lost where those are: in a chat's history, in `str(response)`, in
    a refusal that a stock `QueryEngineTool` passes on, and when an agent ends with a `return_direct` tool.
    """
    records: dict[str, list[NodeWithScore]] = {}
    for record, node in _find_records(response, {}):
        records.setdefault(record, []).extend([node] if node else [])
    return [replace(CORRECTION_JSON.validate_python(json.loads(r)), nodes=tuple(nodes)) for r, nodes in records.items()]


def correction_of(response: object) -> Correction:
    """Find out what was decided for a response, and why.

    It takes whatever `corrections_of` takes, and gives the last correction. Without any it raises `NoCorrectionError`.
    """
    corrections = corrections_of(response)
    if not corrections:
        raise NoCorrectionError(
            f"This {type(response).__name__} carries no correction. It must come from a CorrectiveQueryEngine, or "
            "through a CorrectivePostprocessor that has its notice on and whose nodes no later step dropped."
        )
    return corrections[-1]


def _find_records(value: object, seen: dict[int, object]) -> Iterator[tuple[str, NodeWithScore | None]]:
    """Each record found in a value, with the evidence node that carries it, if one does."""
    identity = value.node if isinstance(value, NodeWithScore) else value
    if id(identity) in seen:
        return
    seen[id(identity)] = identity  # Held, so that no other object gets its id.
    if isinstance(value, NodeWithScore):
        if note := _note_in(value.node.metadata):
            yield note["record"], None if note.get("notice") else value
    elif isinstance(value, Correction) and not value.nodes:
        yield write_record(value), None
    else:
        for part in _parts_of(value):
            yield from _find_records(part, seen)
        if note := _note_in(getattr(value, "metadata", None)):
            yield note["record"], None


def _parts_of(value: object) -> Iterable[object]:
    if isinstance(value, RetrievedEvidence) and not value and not value.correction.nodes:
        return [value.correction]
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


def _note_in(metadata: object) -> Mapping[str, Any] | None:
    note = metadata.get(KEY) if isinstance(metadata, Mapping) else None
    return note if isinstance(note, Mapping) and isinstance(note.get("record"), str) else None
