"""Corrective RAG as a chat engine."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from uuid import uuid4

from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.types import ChatResponseAsyncGen, ChatResponseGen
from llama_index.core.base.response.schema import RESPONSE_TYPE, AsyncStreamingResponse, StreamingResponse
from llama_index.core.callbacks import trace_method
from llama_index.core.chat_engine.types import AgentChatResponse, BaseChatEngine, ChatMode, StreamingAgentChatResponse
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM, ChatMessage, ChatResponse, MessageRole
from llama_index.core.memory import BaseMemory
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
from llama_index.core.tools import ToolOutput
from llama_index.core.utils import print_text
from pydantic import SkipValidation

from llama_index_crag.answer.check import CheckAnswer
from llama_index_crag.chat.conflicts import settle_conflicts
from llama_index_crag.chat.facts import ANSWER, LONGEST, Fact, FactKeeper, State, source_of
from llama_index_crag.chat.follow_ups import MessageReader, Reading
from llama_index_crag.chat.memory import Transcript, typed_by_user
from llama_index_crag.chat.prompts import ChatPrompts, Prompt, as_template
from llama_index_crag.chat.rewording import Answered, search_for_message_if_refused
from llama_index_crag.correction.privacy import without_private_words
from llama_index_crag.correction.record import AnswerOutcome, is_from_web
from llama_index_crag.correction.run import Conversation, Need, Run
from llama_index_crag.engine import CorrectiveQueryEngine
from llama_index_crag.postprocessor import CorrectivePostprocessor, Fallback
from llama_index_crag.runtime.calls import AWAITING, BLOCKING, Calls, run_blocking
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.runtime.options import checked, parameter_names
from llama_index_crag.sources import RetrieverSource
from llama_index_crag.stores.base import StoreError
from llama_index_crag.text.clean import one_line, printable

History = Sequence[ChatMessage] | None
_REMEMBERED_PAGES = 20
"""How many search results of earlier turns may lend their words to a later search."""
UNREAD = "The conversation's facts could not be read, so the evidence was not compared with them."


@dataclass(frozen=True)
class _Turn:
    """A turn that has its response. Nothing of it is remembered until `end` is given the whole text.

    While a stream is read, a search after a gap may change the sources and add to the notices.
    """

    question: str
    response: RESPONSE_TYPE
    notices: list[str]
    end: Callable[[str], Awaitable[None]]

    @property
    def ending(self) -> str:
        return "".join(f"\n\n{notice}" for notice in self.notices)

    @property
    def metadata(self) -> dict[str, Any]:
        return {**(self.response.metadata or {}), "notices": self.notices}

    @property
    def sources(self) -> list[ToolOutput]:
        """As the stock engine lists them."""
        nodes = self.response.source_nodes
        texts = "\n\n".join(node.get_content() for node in nodes)
        return [
            ToolOutput(tool_name="retriever", content=texts, raw_input={"message": self.question}, raw_output=nodes)
        ]


class CorrectiveChatEngine(BaseChatEngine):
    """A chat engine that corrects what it retrieves for each turn. It replaces `condense_plus_context` mode.

    Build it with `from_index` or `from_defaults`. An engine is one conversation, which takes one turn at a time. A
    server builds one for each conversation with this constructor, over a query engine that they all share. A turn that
    fails, or a stream that is not read to its end, is not remembered.

    The generator gets what it gets in the stock engine: the evidence, the system prompt, whatever the memory recalls,
    and the message as it was typed. One LLM call reads each follow-up, to find what to retrieve, or that nothing need
    be. If the evidence contradicts a fact of an earlier turn, the answer ends with a notice, which
    `response.metadata["notices"]` lists too.

    Args:
        query_engine: Retrieves, corrects and answers. It is not changed, so many conversations may share it.
        llm: Reads each follow-up, and confirms contradictions. Without one, every message but plain small talk is taken
            to seek something in the documents.
        memory: Any LlamaIndex memory, which holds the messages. By default they are kept in this object.
        chat_history: Messages to start from. They replace those in `memory`.
        keeper: Holds the facts. By default they are kept in this process. If its store is down, a turn is answered
            without them.
        conversation_id: The name of this conversation's facts in the keeper, within the current tenant. By default it
            is a new, random name.
        system_prompt: A part of the generator's system message, in every answer. Braces in it are plain text.
            `GAP_RULE` is added after it, except for small talk. No LLM writes a refusal for lack of any evidence, so to
            change its words or language, set the query engine's `refusal`.
        context_prompt: Replaces the prompt that shows the evidence, which goes where it says `{context_str}`, or
            else at its end. It becomes the system message, followed by `system_prompt` and `GAP_RULE`.
        context_refine_prompt: Likewise replaces the prompt for evidence that did not fit into the first call. Its
            variables are `{context_msg}` and `{existing_answer}`.
        condense_prompt: Replaces the prompt that rewrites a follow-up. Its variables are `{chat_history}` and
            `{question}`. The rules for recognising small talk and a rewording are put before it. Its reply is used if
            it is one line of at most 400 characters.
        skip_condense: Whether to retrieve for every message as it is. Each is then read as a first message is.
        verbose: Whether to print the question that each message was read as.
    """

    @checked
    def __init__(
        self,
        query_engine: CorrectiveQueryEngine,
        llm: LLM | None = None,
        *,
        memory: BaseMemory | None = None,
        chat_history: History = None,
        keeper: FactKeeper | None = None,
        conversation_id: SkipValidation[str | None] = None,
        system_prompt: str | None = None,
        context_prompt: Prompt = None,
        context_refine_prompt: Prompt = None,
        condense_prompt: Prompt = None,
        skip_condense: bool = False,
        verbose: bool = False,
    ) -> None:
        self.query_engine = query_engine
        self.callback_manager = query_engine.callback_manager
        self.keeper = keeper or FactKeeper()
        self.conversation_id = uuid4().hex if conversation_id is None else conversation_id
        self.memory = Transcript() if memory is None else memory
        self._llm = None if llm is None else LLMCaller(llm)
        self._prompts = ChatPrompts(
            system=(system_prompt or "").strip(),
            context=as_template(context_prompt),
            context_refine=as_template(context_refine_prompt),
        )
        self._reader = MessageReader(self._llm, as_template(condense_prompt), self._prompts.system)
        self._skip_condense = skip_condense
        self._verbose = verbose
        self._last: Answered | None = None
        self._from_web: deque[str] = deque(maxlen=_REMEMBERED_PAGES)
        self._words_of_documents: set[str] = set()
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
        *,
        chat_mode: ChatMode | str = ChatMode.CONDENSE_PLUS_CONTEXT,
        **options: Any,
    ) -> Self:
        """Replaces `index.as_chat_engine(chat_mode="condense_plus_context", ...)`, and takes its options.

        `corrector`, `fallback`, `grader_llm` and `check_answer` are as for `CorrectiveQueryEngine.from_args`.

        Args:
            index: Any LlamaIndex index.
            llm: Writes the answers, and is the constructor's `llm` too. By default it is `Settings.llm`.
            chat_mode: "condense_plus_context" or "best", which mean the same here.
            **options: The constructor's, such as `system_prompt` and `memory`, and those of
                `CorrectiveQueryEngine.from_index`, such as `similarity_top_k`, `node_postprocessors` and `refusal`.
        """
        if chat_mode not in (ChatMode.CONDENSE_PLUS_CONTEXT, ChatMode.BEST):
            raise ValueError(
                f"This engine replaces chat_mode='condense_plus_context', not {chat_mode!r}. To keep that mode, use "
                "index.as_chat_engine(chat_mode, node_postprocessors=[CorrectivePostprocessor()])."
            )
        own, others = _split_options(options)
        others |= {"llm": llm, "check_answer": check_answer}
        engine = CorrectiveQueryEngine.from_index(index, corrector, fallback, grader_llm, **others)
        return cls(engine, llm or Settings.llm, **own)

    @classmethod
    def from_defaults(
        cls,
        retriever: BaseRetriever,
        llm: LLM | None = None,
        chat_history: History = None,
        memory: BaseMemory | None = None,
        system_prompt: str | None = None,
        context_prompt: Prompt = None,
        context_refine_prompt: Prompt = None,
        condense_prompt: Prompt = None,
        skip_condense: bool = False,
        node_postprocessors: list[BaseNodePostprocessor] | None = None,
        verbose: bool = False,
        **options: Any,
    ) -> Self:
        """Replaces `CondensePlusContextChatEngine.from_defaults`, and takes its arguments in the same order.

        They are as in the constructor, but for these.

        Args:
            retriever: Any LlamaIndex retriever.
            llm: Writes the answers, and is the constructor's `llm` too. By default it is `Settings.llm`.
            chat_history: Messages to start from. As in the stock engine, they are ignored if `memory` is given.
            node_postprocessors: They run before the correction.
            **options: The constructor's `keeper` and `conversation_id`, and those of
                `CorrectiveQueryEngine.from_args`, such as `corrector`, `fallback` and `callback_manager`.
        """
        own, others = _split_options(options)
        return cls(
            CorrectiveQueryEngine.from_args(retriever, llm, node_postprocessors=node_postprocessors, **others),
            llm or Settings.llm,
            memory=memory,
            chat_history=chat_history if memory is None else None,
            system_prompt=system_prompt,
            context_prompt=context_prompt,
            context_refine_prompt=context_refine_prompt,
            condense_prompt=condense_prompt,
            skip_condense=skip_condense,
            verbose=verbose,
            **own,
        )

    @property
    def chat_history(self) -> list[ChatMessage]:
        """Every message in the memory, oldest first."""
        return self.memory.get_all()

    @property
    def facts(self) -> list[Fact]:
        """The kept facts, oldest first. Unlike a turn, this fails with `StoreError` if the store does."""
        return run_blocking(self.keeper.load(BLOCKING, self.keeper.key(self.conversation_id)))

    def reset(self) -> None:
        """Forget the messages and the facts. Fails with `StoreError` if the facts could not be deleted."""
        self.memory.reset()
        self._last = None
        self._from_web.clear()
        self._words_of_documents.clear()
        self.keeper.store.delete(self.keeper.key(self.conversation_id))

    @trace_method("chat")
    def chat(self, message: str, chat_history: History = None) -> AgentChatResponse:
        """Take one turn. `correction_of(response)` gives its correction.

        A `chat_history` replaces the messages in the memory before this turn, and the kept facts stay.
        """
        return run_blocking(self._take_turn(BLOCKING, message, chat_history))

    @trace_method("chat")
    async def achat(self, message: str, chat_history: History = None) -> AgentChatResponse:
        """Like `chat`, for async code."""
        return await self._take_turn(AWAITING, message, chat_history)

    @trace_method("chat")
    def stream_chat(self, message: str, chat_history: History = None) -> StreamingAgentChatResponse:
        """Like `chat`, with the answer in `response_gen`. The turn is remembered when that has been read."""
        return _chat_stream(BLOCKING, run_blocking(self._begin_turn(BLOCKING, message, chat_history, streaming=True)))

    @trace_method("chat")
    async def astream_chat(self, message: str, chat_history: History = None) -> StreamingAgentChatResponse:
        """Like `stream_chat`, with the answer in `async_response_gen()`."""
        return _chat_stream(AWAITING, await self._begin_turn(AWAITING, message, chat_history, streaming=True))

    async def _take_turn(self, calls: Calls, message: str, history: History) -> AgentChatResponse:
        turn = await self._begin_turn(calls, message, history, streaming=False)
        text = f"{turn.response}{turn.ending}"
        await turn.end(text)
        return AgentChatResponse(text, turn.sources, turn.response.source_nodes, metadata=turn.metadata)

    async def _begin_turn(self, calls: Calls, message: str, history: History, *, streaming: bool) -> _Turn:
        if not isinstance(message, str):
            raise TypeError(f"A message is a string; got {type(message).__name__}.")
        memory = self.memory
        key = self.keeper.key(self.conversation_id)
        run = self.query_engine.start_run(calls)
        if not run.shadow:
            run.parts.limits.check_question(message)
        if history is not None:
            await calls.either(memory.set, memory.aset, list(history))
        history = await calls.either(memory.get, memory.aget, input=message)
        if not run.shadow:
            history = self._prompts.history_that_fits(self.query_engine, history)
        engine = self._prompts.applied_to(self.query_engine, history)
        facts: list[Fact] = []
        notices: list[str] = []

        async def compare_with_facts() -> None:
            with run.counting():
                facts[:], more = await settle_conflicts(run, self._llm, facts, self.keeper.clock())
            notices[:] = dict.fromkeys([*notices, *more])

        with run.counting():
            reading = await self._read(run, message, history)
            run.conversation = await self._describe_conversation(calls, message, history, reading)
            if last := self._answer_to_reword(run, reading):
                last.resume(run, message)
                notices += last.notices
            else:
                await engine.retrieve_and_correct(run, QueryBundle(reading.question))
        keeps_facts = not (run.refused or run.passed_through or run.shadow)
        if keeps_facts:
            try:
                facts += await self.keeper.load(calls, key)
            except StoreError:
                keeps_facts = False  # Saving would overwrite those that were not read.
                run.warnings.append(UNREAD)
            await compare_with_facts()
        if reading.answer:
            search_for_message_if_refused(run, reading, message, _index_as_source(engine))
        response = await engine.respond(
            run, QueryBundle(message), streaming=streaming, on_new_evidence=compare_with_facts
        )

        async def end_turn(text: str) -> None:
            said = [ChatMessage(message, role=MessageRole.USER), ChatMessage(text, role=MessageRole.ASSISTANT)]
            await calls.either(memory.put_messages, memory.aput_messages, said)
            self._remember_words(run.nodes)
            if not run.is_small_talk:
                self._last = Answered.of(run, text, notices)
            if keeps_facts and (notices or not run.refused):  # Otherwise the user was told nothing.
                await self._keep_facts(run, key, facts)

        return _Turn(reading.question, response, notices, end_turn)

    async def _read(self, run: Run, message: str, history: list[ChatMessage]) -> Reading:
        if self._skip_condense or not history:
            reading = Reading(message)
        elif run.shadow and self._llm:
            reading = await self._reader.read_as_stock(run.calls, self._llm.llm, message, history)
        else:
            reading = await self._reader.read(run.calls, message, history)
        if self._verbose:
            print_text(f"Condensed question: {printable(one_line(reading.question))}", end="\n")
        return reading

    async def _describe_conversation(
        self, calls: Calls, message: str, history: list[ChatMessage], reading: Reading
    ) -> Conversation:
        was_read = bool(history) and not self._skip_condense
        need = reading.need if was_read or self.query_engine.corrector.shadow else None

        async def read_need() -> Need:
            """An unread message is put to the LLM only now, since most never come to a search or a refusal."""
            nonlocal need
            need = need or await self._reader.need_of(calls, message, history)
            return need

        typed = await typed_by_user(calls, self.memory, history)
        recalled = [said.content or "" for said in history if said.role != MessageRole.ASSISTANT]
        # A page may list many names. To search for the one that a document gave would tell which is meant.
        from_web_alone = without_private_words(" ".join(self._from_web), [], list(self._words_of_documents))
        return Conversation(
            public=[message, *typed, from_web_alone],
            private=[self._prompts.system, *(said.content or "" for said in history)],
            given=[text for text in dict.fromkeys([self._prompts.system, *typed, *recalled]) if text],
            is_small_talk=reading.need == "nothing",
            read_need=read_need,
        )

    def _remember_words(self, evidence: Sequence[NodeWithScore]) -> None:
        for node in evidence:
            if is_from_web(node):
                self._from_web.append(text_of(node))
            else:
                self._words_of_documents.update(node.node.get_content(MetadataMode.LLM).split())

    def _answer_to_reword(self, run: Run, reading: Reading) -> Answered | None:
        """The last answer with its evidence, if that is the one to reword and it was given to this tenant."""
        last = self._last
        return last if last and (last.text, last.correction.tenant) == (reading.answer, run.tenant) else None

    async def _keep_facts(self, run: Run, key: str, facts: list[Fact]) -> None:
        """With them go the answer's unsupported claims, so that a later turn can own up to them."""
        if run.ending.outcome is AnswerOutcome.DOCUMENTS:  # So no later turn can blame this answer on a page.
            unused = {source_of(graded) for graded in run.evidence.shown if graded.external}
            facts = [fact for fact in facts if fact.source not in unused]
        claimed = () if run.refused else run.ending.unsupported
        now = self.keeper.clock()
        claims = [
            Fact(text[:LONGEST], source=ANSWER, time=now, confidence=0.0, state=State.UNVERIFIED) for text in claimed
        ]
        with suppress(StoreError):  # The store logs its own outage.
            await self.keeper.save(run.calls, key, list({fact.key: fact for fact in (*claims, *facts)}.values()))


@dataclass
class ChatStream(StreamingAgentChatResponse):
    """The stock class has no `metadata`, where a refusal carries its correction."""

    metadata: dict[str, Any] | None = None


def _index_as_source(engine: CorrectiveQueryEngine) -> RetrieverSource:
    return RetrieverSource(engine.retriever, "index", postprocessors=engine._node_postprocessors)


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The chat engine's options, and the query engine's."""
    names = parameter_names(CorrectiveChatEngine.__init__) - {"query_engine"}
    own = {name: value for name, value in options.items() if name in names}
    return own, {name: value for name, value in options.items() if name not in own}


def _chat_stream(calls: Calls, turn: _Turn) -> ChatStream:
    """The notices follow the response's own text, and the turn ends with the whole."""
    response = turn.response
    chat = ChatStream(sources=turn.sources, source_nodes=response.source_nodes, is_writing_to_memory=False)
    chat.metadata = turn.metadata
    text = ""

    def piece(delta: str) -> ChatResponse:
        nonlocal text
        text += delta
        return ChatResponse(message=ChatMessage(role=MessageRole.ASSISTANT, content=text), delta=delta)

    async def close() -> None:
        chat.source_nodes = response.source_nodes
        chat.sources = turn.sources
        chat.metadata = turn.metadata
        chat.is_done = True
        await turn.end(text)

    def stream() -> ChatResponseGen:
        yield from map(piece, response.response_gen if isinstance(response, StreamingResponse) else [str(response)])
        if turn.notices:
            yield piece(turn.ending)
        run_blocking(close())

    async def astream() -> ChatResponseAsyncGen:
        if isinstance(response, AsyncStreamingResponse):
            async for token in response.response_gen:
                yield piece(token)
        else:
            yield piece(str(response))
        if turn.notices:
            yield piece(turn.ending)
        await close()

    if calls is AWAITING:
        chat.achat_stream = astream()
    else:
        chat.chat_stream = stream()
    return chat
