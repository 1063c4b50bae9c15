"""A query engine's stream as a chat response. The turn ends when the stream does."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ChatResponseAsyncGen, ChatResponseGen
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import StreamingAgentChatResponse
from llama_index.core.llms import ChatMessage, ChatResponse, MessageRole

from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish

End = Callable[[Calls, str], Awaitable[None]]


@dataclass
class ChatStream(StreamingAgentChatResponse):
    """The stock class has no `metadata`, where a refusal carries its correction."""

    metadata: dict[str, Any] | None = None


def chat_stream(calls: Calls, response: RESPONSE_TYPE, tail: str, end: End) -> ChatStream:
    """`tail` follows the response's own text, and `end` is given the whole."""
    chat = ChatStream(source_nodes=response.source_nodes, metadata=response.metadata, is_writing_to_memory=False)
    text = ""

    def piece(delta: str) -> ChatResponse:
        nonlocal text
        text += delta
        return ChatResponse(message=ChatMessage(role=MessageRole.ASSISTANT, content=text), delta=delta)

    async def close(calls: Calls) -> None:
        chat.source_nodes, chat.metadata, chat.is_done = response.source_nodes, response.metadata, True
        await end(calls, text)

    def stream() -> ChatResponseGen:
        yield from map(piece, response.response_gen if isinstance(response, StreamingResponse) else [str(response)])
        if tail:
            yield piece(tail)
        finish(close(BLOCKING))

    async def astream() -> ChatResponseAsyncGen:
        if isinstance(response, AsyncStreamingResponse):
            async for token in response.response_gen:
                yield piece(token)
        else:
            yield piece(str(response))
        if tail:
            yield piece(tail)
        await close(AWAITING)

    if calls is AWAITING:
        chat.achat_stream = astream()
    else:
        chat.chat_stream = stream()
    return chat
