"""Turning a graded node and its kept spans into the node that the generator gets."""

from collections.abc import Sequence
from uuid import uuid4

from llama_index.core.schema import MetadataMode, Node, NodeWithScore, TextNode

from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.record import KEY
from llama_index_crag.nodes import Span, is_media
from llama_index_crag.strips import recompose

WEB_TAG = "web_quote"


def evidence_node(graded: Graded, spans: Sequence[Span]) -> NodeWithScore:
    """Finish the private copy in `graded`. It keeps its id, its class and its retriever's score."""
    node = graded.node.node
    if not is_media(graded.node) and tuple(spans) != ((0, len(graded.text)),):
        node.set_content(recompose(graded.text, spans))
        node.embedding = None
        if isinstance(node, TextNode) and (start := node.start_char_idx) is not None:
            node.start_char_idx, node.end_char_idx = start + spans[0][0], start + spans[-1][1]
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
            node.text_template = _quoting(node.get_content(MetadataMode.LLM))
    return graded.node


def _quoting(shown: str) -> str:
    """Evidence stays verbatim, so a page that holds the tag is quoted in one that it cannot guess and close."""
    tag = f"{WEB_TAG}_{uuid4().hex[:8]}" if WEB_TAG in shown.lower() else WEB_TAG
    return f"<{tag}>\n{{metadata_str}}\n{{content}}\n</{tag}>"


def tell_generator(node: NodeWithScore, key: str, message: str) -> None:
    """Show a line to the LLM beside the node's text. As metadata it reaches any template and any engine."""
    node.node.metadata[key] = message
    node.node.excluded_embed_metadata_keys.append(key)
