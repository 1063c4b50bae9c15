"""Turning a graded node and its kept spans into the node that the generator gets."""

from collections.abc import Sequence

from llama_index.core.schema import Node, NodeWithScore, TextNode

from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.record import KEY
from llama_index_crag.nodes import Span
from llama_index_crag.strips import recompose
from llama_index_crag.strips.screening import screened

WEB_TAG = "web_quote"


def evidence_node(graded: Graded, spans: Sequence[Span]) -> NodeWithScore:
    """Finish the private copy in `graded`. It keeps its id, its class and its retriever's score."""
    node = graded.node.node
    if tuple(spans) != ((0, len(graded.text)),):
        node.set_content(recompose(graded.text, spans))
        node.embedding = None
        if spans and isinstance(node, TextNode) and (start := node.start_char_idx) is not None:
            node.start_char_idx, node.end_char_idx = start + spans[0][0], start + spans[-1][1]
    _screen_metadata(graded.node)
    node.metadata[KEY] = {
        "origin": graded.origin,
        "source_id": node.node_id,
        "spans": [list(span) for span in spans],
        "score": graded.grade.score,
        "web": graded.external,
    }
    node.excluded_llm_metadata_keys.append(KEY)
    node.excluded_embed_metadata_keys.append(KEY)
    if graded.external:
        # The template is applied only to a node that shows some metadata.
        tell_generator(graded.node, "found_by", "web search")
        if isinstance(node, TextNode | Node):
            node.text_template = f"<{WEB_TAG}>\n{{metadata_str}}\n{{content}}\n</{WEB_TAG}>"
    return graded.node


def _screen_metadata(node: NodeWithScore) -> None:
    """An entry that is unfit for the LLM is hidden from it, and shown screened under another key. Its value stays."""
    inner = node.node
    for key, value in list(inner.metadata.items()):
        if key == KEY or key in inner.excluded_llm_metadata_keys:
            continue
        name, text = screened(str(key)), screened(str(value))
        if (name, text) != (str(key), str(value)):
            inner.excluded_llm_metadata_keys.append(key)
            if name and text:
                tell_generator(node, f"{name} (screened)", text)


def tell_generator(node: NodeWithScore, key: str, message: str) -> None:
    """Show a line to the LLM beside the node's text. As metadata it reaches any template and any engine."""
    node.node.metadata[key] = message
    node.node.excluded_embed_metadata_keys.append(key)
