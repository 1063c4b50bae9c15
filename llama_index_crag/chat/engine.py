"""Corrective RAG as a chat engine."""

from copy import copy
from dataclasses import replace
from typing import Any, Self
from uuid import uuid4

from llama_index.core import Settings
from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.chat_engine.types import AgentChatResponse, BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory, ChatMemoryBuffer
from llama_index.core.schema import QueryBundle

from llama_index_crag.assembly import Fallback
from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish
from llama_index_crag.chat.facts import Fact
from llama_index_crag.chat.keeping import FactKeeper
from llama_index_crag.chat.streams import End, chat_stream
from llama_index_crag.chat.turn import Turn
from llama_index_crag.checking import CheckAnswer
from llama_index_crag.correction.carrier import corrections_of
from llama_index_crag.engine import CorrectiveQueryEngine
from llama_index_crag.llm import LLMCaller
from llama_index_crag.postprocessor import CorrectivePostprocessor

History = list[ChatMessage] | None


class CorrectiveChatEngine(BaseChatEngine):
    """One conversation. Each turn is answered from fresh evidence, and never from an earlier answer.

    Args:
        query_engine: retrieves, corrects and answers. Many conversations may share it.
        llm: makes follow-ups stand alone and confirms contradictions. Without one, rules do.
        memory: holds the messages; any LlamaIndex memory.
        keeper: holds the facts; by default in this process.
        conversation_id: names the facts in the keeper, within the current tenant; by default a new name.
    """

    def __init__(
        self,
        query_engine: CorrectiveQueryEngine,
        llm: LLM | None = None,
        *,
        memory: BaseMemory | None = None,
        chat_history: History = None,
        keeper: FactKeeper | None = None,
        conversation_id: str | None = None,
    ) -> None:
        if not isinstance(query_engine, CorrectiveQueryEngine):
            raise TypeError(f"Expected a CorrectiveQueryEngine, not {type(query_engine).__name__}; or use from_index.")
        if not isinstance(keeper, FactKeeper | None):
            raise TypeError(f"keeper= takes a FactKeeper, as in FactKeeper(store); got {type(keeper).__name__}.")
        self.query_engine = query_engine
        self.keeper = keeper or FactKeeper()
        self.conversation_id = uuid4().hex if conversation_id is None else conversation_id
        self.memory = ChatMemoryBuffer.from_defaults() if memory is None else memory
        self._llm = None if llm is None else LLMCaller(llm)
        if chat_history is not None:
            self.memory.set(list(chat_history))

    @classmethod
    def from_index(
        cls,
        index: BaseIndex[Any],
        corrector: CorrectivePostprocessor | None = None,
        fallback: Fallback = None,
        grader_llm: LLM | None = None,
        llm: LLM | None = None,
        check_answer: bool | CheckAnswer = False,
        **options: Any,
    ) -> Self:
        """Replaces `index.as_chat_engine()`. `options` are the constructor's and the query engine's `from_index`'s."""
        own = {name: options.pop(name, None) for name in ("memory", "chat_history", "keeper", "conversation_id")}
        options |= {"llm": llm, "check_answer": check_answer}
        engine = CorrectiveQueryEngine.from_index(index, corrector, fallback, grader_llm, **options)
        return cls(engine, llm or Settings.llm, **own)

    @property
    def chat_history(self) -> list[ChatMessage]:
        return self.memory.get_all()

    @property
    def facts(self) -> list[Fact]:
        """The kept facts, oldest first. Unlike a turn, this fails with `StoreError` if the store does."""
        return finish(self.keeper.load(BLOCKING, self.keeper.key(self.conversation_id)))

    def reset(self) -> None:
        """Forget the messages and the facts. Fails with `StoreError` if the facts could not be deleted."""
        self.memory.reset()
        self.keeper.store.delete(self.keeper.key(self.conversation_id))

    def chat(self, message: str, chat_history: History = None) -> AgentChatResponse:
        return finish(self._whole(BLOCKING, message, chat_history))

    async def achat(self, message: str, chat_history: History = None) -> AgentChatResponse:
        return await self._whole(AWAITING, message, chat_history)

    def stream_chat(self, message: str, chat_history: History = None) -> StreamingAgentChatResponse:
        return chat_stream(BLOCKING, *finish(self._begin(BLOCKING, message, chat_history, streaming=True)))

    async def astream_chat(self, message: str, chat_history: History = None) -> StreamingAgentChatResponse:
        return chat_stream(AWAITING, *await self._begin(AWAITING, message, chat_history, streaming=True))

    async def _whole(self, calls: Calls, message: str, history: History) -> AgentChatResponse:
        response, tail, end = await self._begin(calls, message, history, streaming=False)
        text = f"{response}{tail}"
        await end(calls, text)
        return AgentChatResponse(text, source_nodes=response.source_nodes, metadata=response.metadata)

    async def _begin(
        self, calls: Calls, message: str, history: History, *, streaming: bool
    ) -> tuple[RESPONSE_TYPE, str, End]:
        """The response, the text to follow it, and what ends the turn. Until then nothing of it is remembered."""
        if not isinstance(message, str):
            raise TypeError(f"A message is a string; got {type(message).__name__}.")
        memory, engine = self.memory, _with_streaming(self.query_engine, streaming)
        if history is not None:
            await calls.either(memory.set, memory.aset, list(history))
        history = await calls.either(memory.get_all, memory.aget_all)
        key = self.keeper.key(self.conversation_id)
        turn = await Turn.open(calls, message, history, engine=engine, llm=self._llm, keeper=self.keeper, key=key)
        response = await engine._respond(calls, QueryBundle(turn.correction.question), turn.correction)
        response.metadata = {**(response.metadata or {}), "notices": list(turn.notices)}

        async def end(calls: Calls, text: str) -> None:
            said = [ChatMessage(message, role=MessageRole.USER), ChatMessage(text, role=MessageRole.ASSISTANT)]
            await calls.either(memory.put_messages, memory.aput_messages, said)
            await turn.close(calls, (corrections_of(response) or [turn.correction])[-1])

        return response, "".join(f"\n\n{notice}" for notice in turn.notices), end


def _with_streaming(engine: CorrectiveQueryEngine, streaming: bool) -> CorrectiveQueryEngine:
    """A shallow copy, since LlamaIndex fixes streaming when a synthesizer is built, and the engine may be shared."""
    twin, synthesizer = copy(engine), copy(engine._responder.synthesizer)
    synthesizer._streaming = streaming
    twin._responder = replace(engine._responder, synthesizer=synthesizer)
    return twin
