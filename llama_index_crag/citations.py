"""From a citation back to the characters that it quotes."""

import re
from itertools import groupby

from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore

from llama_index_crag.correction.record import KEY
from llama_index_crag.errors import NoCorrectionError
from llama_index_crag.nodes import Span, text_of
from llama_index_crag.strips.recomposing import GAP

_LABEL = re.compile(r"\ASource \d+:\n")
# Splitters change white space, and gaps stand for no character, so texts are compared without either.
_CHARACTER = re.compile(rf"{re.escape(GAP)}|(\S)")


def cited_spans(source: NodeWithScore, original: BaseNode | str) -> list[Span]:
    """The `[start, end)` offsets in `original` of what a source of `CitationQueryEngine` quotes, one for each strip.

    `original` is the node that `source.metadata["crag"]["source_id"]` names, or its text. A notice and a condensed
    result quote nothing. If the kept strips hold the same passage twice, the first is given.
    """
    if KEY not in source.node.metadata:
        raise NoCorrectionError("This source did not pass through a CorrectivePostprocessor, so it has no spans.")
    spans = source.node.metadata[KEY]["spans"]
    if not spans:
        return []
    text = original if isinstance(original, str) else original.get_content(MetadataMode.NONE)
    kept = [
        (strip, found.start())
        for strip, (start, end) in enumerate(spans)
        for found in _CHARACTER.finditer(text, start, end)
        if found[1]
    ]
    quote = "".join(_CHARACTER.findall(_LABEL.sub("", text_of(source))))
    at = "".join(text[offset] for _, offset in kept).find(quote)
    if at < 0:
        raise ValueError(
            "The source's text is not at its spans in this original. Pass the text that was corrected (after a "
            "MetadataReplacementPostProcessor, the window), and leave the engine's metadata_mode at NONE."
        )
    strips = (list(group) for _, group in groupby(kept[at : at + len(quote)], key=lambda place: place[0]))
    return [(places[0][1], places[-1][1] + 1) for places in strips]
