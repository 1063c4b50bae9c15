"""Using corrections with other parts of LlamaIndex: tools for agents, and citations."""

import re
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, StreamingResponse
from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore, QueryBundle
from llama_index.core.tools import QueryEngineTool, ToolMetadata, ToolOutput

from llama_index_crag.correction.notes import DEFAULT_NOTICE, corrections_of, notice_node
from llama_index_crag.correction.record import KEY
from llama_index_crag.errors import NoCorrectionError
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.strips.passage import GAP
from llama_index_crag.strips.screen import ESCAPED_BRACKET
from llama_index_crag.text.words import Span

REFUSED = "NO ANSWER: the sources do not answer this. Do not answer it from prior knowledge. The tool replied: "

_LABEL = re.compile(r"\ASource \d+:\n")
# Splitters change white space, and gaps stand for no character, so texts are compared without either.
_CHARACTER = re.compile(rf"{re.escape(GAP)}|({ESCAPED_BRACKET}|\S)")
_AS_WRITTEN = {ESCAPED_BRACKET: "<", "＜": "<"}


class CorrectiveTool(QueryEngineTool):
    """A `QueryEngineTool` whose refusals are not lost. It takes the same arguments, and has the same `from_defaults`.

    A refusal's text opens with "NO ANSWER" and tells the agent not to answer from prior knowledge, unless the tool has
    `return_direct=True`. `corrections_of(output)` gives the corrections behind a call.

    A router keeps only source nodes, so a response without any gets a notice node, which carries the correction. When
    you list sources, skip those whose `metadata["crag"]` has the key `notice`.
    """

    def __init__(
        self, query_engine: BaseQueryEngine, metadata: ToolMetadata, resolve_input_errors: bool = True
    ) -> None:
        super().__init__(_NoticeAddingEngine(query_engine), metadata, resolve_input_errors)

    def call(self, *args: Any, **kwargs: Any) -> ToolOutput:
        """Ask the engine. The output's `content` is the text, and its `raw_output` is the engine's response."""
        return self._mark_refusal(super().call(*args, **kwargs))

    async def acall(self, *args: Any, **kwargs: Any) -> ToolOutput:
        """Like `call`, for async code."""
        return self._mark_refusal(await super().acall(*args, **kwargs))

    def _mark_refusal(self, output: ToolOutput) -> ToolOutput:
        refusals = [c.refused and not c.shadow for c in corrections_of(output)]
        # A direct return goes to the user, not to the agent.
        if refusals and all(refusals) and not self.metadata.return_direct:
            output.content = REFUSED + output.content
        return output


def cited_spans(source: NodeWithScore, original: BaseNode | str) -> list[Span]:
    """Find where in the original text a source of `CitationQueryEngine` stands, so that you can highlight it.

    Args:
        source: One of the response's `source_nodes`.
        original: The node that `source.metadata["crag"]["source_id"]` names, or its text. Get it from
            `index.docstore.get_node(id)`, or with Qdrant from `index.vector_store.get_nodes([id])`.

    Returns:
        The `[start, end)` offsets, in characters, of each strip that the source quotes.
    """
    if KEY not in source.node.metadata:
        raise NoCorrectionError("This source did not pass through a CorrectivePostprocessor, so it has no spans.")
    spans = source.node.metadata[KEY]["spans"]
    if not spans:
        return []
    text = original if isinstance(original, str) else original.get_content(MetadataMode.NONE)
    kept = [
        (strip, found)
        for strip, (start, end) in enumerate(spans)
        for found in _CHARACTER.finditer(text, start, end)
        if found[1]
    ]
    unlabelled = _LABEL.sub("", text_of(source))
    quote = "".join(_AS_WRITTEN.get(char, char) for char in _CHARACTER.findall(unlabelled))
    kept_text = "".join(_AS_WRITTEN.get(found[1], found[1]) for _, found in kept)
    at = kept_text.find(quote)
    if at < 0:
        raise ValueError(
            "The source's text is not at its spans in this original. Pass the text that was corrected (after a "
            "MetadataReplacementPostProcessor, the window), and leave the engine's metadata_mode at NONE."
        )
    cited: dict[int, Span] = {}
    for strip, found in kept[at : at + len(quote)]:
        start, _ = cited.get(strip, found.span())
        cited[strip] = start, found.end()
    return list(cited.values())


class _NoticeAddingEngine(BaseQueryEngine):
    def __init__(self, engine: BaseQueryEngine) -> None:
        super().__init__(engine.callback_manager)
        self._engine = engine

    def _get_prompt_modules(self) -> dict[str, Any]:
        return {"engine": self._engine}

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return _with_notice(self._engine.query(query_bundle))

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        response = await self._engine.aquery(query_bundle)
        if isinstance(response, AsyncStreamingResponse):
            response = await response.get_response()
        return _with_notice(response)


def _with_notice(response: RESPONSE_TYPE) -> RESPONSE_TYPE:
    # Whether the generator refused is known only when its stream has ended.
    if isinstance(response, StreamingResponse):
        response = response.get_response()
    if not response.source_nodes:
        response.source_nodes = [notice_node(c, DEFAULT_NOTICE) for c in corrections_of(response)]
    return response
