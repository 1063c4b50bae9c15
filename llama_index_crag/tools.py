"""A corrected engine as a tool for agents, routers and sub-question engines."""

from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, StreamingResponse
from llama_index.core.schema import QueryBundle
from llama_index.core.tools import QueryEngineTool, ToolMetadata, ToolOutput

from llama_index_crag.correction.carrier import DEFAULT_NOTICE, corrections_of, notice_node

REFUSED = "NO ANSWER: the sources do not answer this. Do not answer it from prior knowledge. The tool replied: "


class CorrectiveTool(QueryEngineTool):
    """A `QueryEngineTool` whose refusals are not lost.

    For an agent, a refusal's text opens with "NO ANSWER". For a router or a sub-question engine, which keep only source
    nodes, a response without any gets a notice node that carries its correction. Streams are read to their end.
    """

    def __init__(
        self, query_engine: BaseQueryEngine, metadata: ToolMetadata, resolve_input_errors: bool = True
    ) -> None:
        super().__init__(_Carrying(query_engine), metadata, resolve_input_errors)

    def call(self, *args: Any, **kwargs: Any) -> ToolOutput:
        return self._marked(super().call(*args, **kwargs))

    async def acall(self, *args: Any, **kwargs: Any) -> ToolOutput:
        return self._marked(await super().acall(*args, **kwargs))

    def _marked(self, output: ToolOutput) -> ToolOutput:
        refusals = [c.refused and not c.shadow for c in corrections_of(output)]
        # A direct return goes to the user, not to the agent.
        if refusals and all(refusals) and not self.metadata.return_direct:
            output.content = REFUSED + output.content
        return output


class _Carrying(BaseQueryEngine):
    def __init__(self, engine: BaseQueryEngine) -> None:
        super().__init__(engine.callback_manager)
        self._engine = engine

    def _get_prompt_modules(self) -> dict[str, Any]:
        return {"engine": self._engine}

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return _carried(self._engine.query(query_bundle))

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        response = await self._engine.aquery(query_bundle)
        return _carried(await response.get_response() if isinstance(response, AsyncStreamingResponse) else response)


def _carried(response: RESPONSE_TYPE) -> RESPONSE_TYPE:
    # Whether the generator refused is known only when its stream has ended.
    if isinstance(response, StreamingResponse):
        response = response.get_response()
    if not response.source_nodes:
        response.source_nodes = [notice_node(c, DEFAULT_NOTICE) for c in corrections_of(response)]
    return response
