"""Turning a graded node and its kept spans into the node that the generator gets."""

from collections.abc import Sequence

from llama_index.core.node_parser.text.sentence_window import DEFAULT_OG_TEXT_METADATA_KEY
from llama_index.core.schema import BaseNode, Node, NodeWithScore, TextNode

from llama_index_crag.correction.carrier import note_of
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
        _hide_copies(node, graded.text)
        if spans and isinstance(node, TextNode) and (start := node.start_char_idx) is not None:
            # A window that replaced a sentence still has the sentence's offsets, which say nothing of the strips.
            fits = node.end_char_idx in (None, start + len(graded.text))
            node.start_char_idx = start + spans[0][0] if fits else None
            node.end_char_idx = start + spans[-1][1] if fits else None
    _screen_metadata(graded.node)
    node.metadata[KEY] = note_of(graded.origin, node.node_id, spans, graded.grade.score, web=graded.external)
    node.excluded_llm_metadata_keys.append(KEY)
    node.excluded_embed_metadata_keys.append(KEY)
    if graded.external:
        # The template is applied only to a node that shows some metadata.
        tell_generator(graded.node, "found_by", "web search")
        if isinstance(node, TextNode | Node):
            node.text_template = f"<{WEB_TAG}>\n{{metadata_str}}\n{{content}}\n</{WEB_TAG}>"
    return graded.node


def _hide_copies(node: BaseNode, text: str) -> None:
    """Metadata that repeats the untrimmed text, as a sentence window's does, would bring it back into the prompt."""
    node.excluded_llm_metadata_keys += [
        key
        for key, value in node.metadata.items()
        if key not in node.excluded_llm_metadata_keys
        and isinstance(value, str)
        and (text in value or (key == DEFAULT_OG_TEXT_METADATA_KEY and value in text))
    ]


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
