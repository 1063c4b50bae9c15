"""Corrective RAG as a query engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.response.schema import RESPONSE_TYPE
from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM
from llama_index.core.llms.utils import resolve_llm
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.response_synthesizers import BaseSynthesizer, get_response_synthesizer
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_crag.answering.building import check_corrector, check_retriever, corrector_of, retriever_of, retrying
from llama_index_crag.answering.options import check_options
from llama_index_crag.answering.prompts import synthesizer_of
from llama_index_crag.answering.refusal import DEFAULT_REFUSAL as DEFAULT_REFUSAL
from llama_index_crag.answering.responder import Responder
from llama_index_crag.answering.whole import answer, log_warnings
from llama_index_crag.assembly import Fallback, Monitoring
from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish
from llama_index_crag.checking.check import CheckAnswer, checker_of
from llama_index_crag.correction.again import search_again
from llama_index_crag.correction.observer import deferring, observe_failure
from llama_index_crag.correction.record import Correction
from llama_index_crag.options import parameters
from llama_index_crag.postprocessor import CorrectivePostprocessor


class CorrectiveQueryEngine(RetrieverQueryEngine):
    """The stock engine with a correction between retrieval and synthesis. With no evidence it calls no generator.

    Build it with `from_index` or `from_args`; this constructor takes finished parts. `node_postprocessors` run before
    `corrector`.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        response_synthesizer: BaseSynthesizer | None = None,
        node_postprocessors: list[BaseNodePostprocessor] | None = None,
        callback_manager: CallbackManager | None = None,
        *,
        corrector: CorrectivePostprocessor | None = None,
        refusal: str = DEFAULT_REFUSAL,
        check_answer: bool | CheckAnswer = False,
    ) -> None:
        check_retriever(retriever)
        check_corrector(corrector)
        if not isinstance(response_synthesizer, BaseSynthesizer | None):
            raise TypeError(
                f"response_synthesizer= takes a synthesizer, not {type(response_synthesizer).__name__}. "
                "To give an LLM, use CorrectiveQueryEngine.from_args(retriever, llm)."
            )
        if any(isinstance(p, CorrectivePostprocessor) for p in node_postprocessors or ()):
            raise ValueError("This would correct twice: pass the CorrectivePostprocessor as corrector= instead.")
        self.corrector = corrector or CorrectivePostprocessor()
        synthesizer = response_synthesizer or synthesizer_of(
            refusal, self.corrector.shadow, callback_manager=callback_manager
        )
        self._answering: dict[str, Any] = {"refusal": refusal, "check_answer": check_answer}
        self._responder = Responder(
            synthesizer, refusal, checker_of(check_answer, self.corrector.loop.searcher.rewriter)
        )
        super().__init__(retriever, synthesizer, node_postprocessors, callback_manager)
        self.corrector.callback_manager = self.callback_manager

    @classmethod
    def from_index(
        cls,
        index: BaseIndex[Any],
        corrector: CorrectivePostprocessor | None = None,
        fallback: Fallback = None,
        grader_llm: LLM | None = None,
        **options: Any,
    ) -> Self:
        """Replaces `index.as_query_engine(**options)`. Also takes `refusal`, `check_answer`, `shadow` and `monitor`."""
        ours = parameters(cls.from_args) | parameters(get_response_synthesizer)
        retriever = retriever_of(index, options, ours)
        options = {name: value for name, value in options.items() if name in ours}
        return cls.from_args(retriever, corrector=corrector, fallback=fallback, grader_llm=grader_llm, **options)

    @classmethod
    def from_args(  # type: ignore[override]
        cls,
        retriever: BaseRetriever,
        llm: LLM | None = None,
        response_synthesizer: BaseSynthesizer | None = None,
        node_postprocessors: list[BaseNodePostprocessor] | None = None,
        callback_manager: CallbackManager | None = None,
        *,
        corrector: CorrectivePostprocessor | None = None,
        fallback: Fallback = None,
        grader_llm: LLM | None = None,
        refusal: str = DEFAULT_REFUSAL,
        check_answer: bool | CheckAnswer = False,
        shadow: bool = False,
        monitor: Monitoring = None,
        **options: Any,
    ) -> Self:
        """Replaces `RetrieverQueryEngine.from_args`, for any retriever. `options` are the synthesizer's."""
        check_retriever(retriever)
        check_options(options, parameters(get_response_synthesizer) | parameters(cls.from_args))
        retry = retrying(retriever, node_postprocessors or ())
        corrector = corrector_of(corrector, retry, fallback, grader_llm, shadow, monitor)
        manager = callback_manager or Settings.callback_manager
        if response_synthesizer is None:
            llm = resolve_llm(llm, callback_manager=manager) if llm else Settings.llm
            response_synthesizer = synthesizer_of(
                refusal, corrector.shadow, llm=llm, callback_manager=manager, **options
            )
        parts = (retriever, response_synthesizer, node_postprocessors, manager)
        return cls(*parts, corrector=corrector, refusal=refusal, check_answer=check_answer)

    def with_retriever(self, retriever: BaseRetriever) -> Self:
        if self.corrector.retries(self.retriever):
            raise ValueError("This engine's fallback retries its present retriever; build a new one with from_args.")
        parts = (self._response_synthesizer, self._node_postprocessors, self.callback_manager)
        return type(self)(retriever, *parts, corrector=self.corrector, **self._answering)

    def retrieve(self, query_bundle: QueryBundle | str) -> list[NodeWithScore]:
        """The corrected evidence; empty when there is none."""
        return finish(self._evidence(BLOCKING, _bundle(query_bundle)))

    async def aretrieve(self, query_bundle: QueryBundle | str) -> list[NodeWithScore]:
        return await self._evidence(AWAITING, _bundle(query_bundle))

    def synthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        """Answer from the nodes that `retrieve` gave; with none, refuse."""
        return finish(self._from_nodes(BLOCKING, _bundle(query_bundle), nodes, additional_source_nodes))

    async def asynthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        return await self._from_nodes(AWAITING, _bundle(query_bundle), nodes, additional_source_nodes)

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return finish(self._answer(BLOCKING, query_bundle))

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return await self._answer(AWAITING, query_bundle)

    async def _from_nodes(
        self, calls: Calls, query: QueryBundle, nodes: Sequence[NodeWithScore], extra: Sequence[NodeWithScore] | None
    ) -> RESPONSE_TYPE:
        respond = self._responder.synthesize if self.corrector.shadow else self._responder.from_nodes
        response = await respond(calls, query, nodes, extra)
        log_warnings(self.corrector._log, response)
        return response

    async def _evidence(self, calls: Calls, query: QueryBundle) -> list[NodeWithScore]:
        correction = await self._correct(calls, query)
        self.corrector.monitor.observe(correction)
        return list(correction.nodes)

    async def _correct(self, calls: Calls, query: QueryBundle) -> Correction:
        """The first half of a query: retrieve and correct. The monitor is told only of a failure."""
        corrector = self.corrector
        try:
            if not corrector.shadow:
                corrector.limits.check_question(query.query_str)
            nodes = await calls.either(super().retrieve, super().aretrieve, query)
            with deferring(corrector):
                return await calls.either(corrector.correct, corrector.acorrect, query.query_str, nodes)
        except BaseException as error:
            observe_failure(corrector.monitor, query.query_str, error, shadow=corrector.shadow)
            raise

    async def _respond(self, calls: Calls, query: QueryBundle, correction: Correction) -> RESPONSE_TYPE:
        """The second half: answer or refuse, check the answer, and tell the monitor when it is over."""
        return await answer(
            calls,
            query,
            correction,
            loop=self.corrector.loop,
            responder=self._responder,
            monitor=self.corrector.monitor,
            log=self.corrector._log,
            search_again=partial(self._search_again, calls),
        )

    async def _search_again(self, calls: Calls, correction: Correction) -> Correction:
        own = retrying(self.retriever, self._node_postprocessors)
        return await search_again(calls, self.corrector.loop, correction, own)

    async def _answer(self, calls: Calls, query: QueryBundle) -> RESPONSE_TYPE:
        with self.callback_manager.event(CBEventType.QUERY, payload={EventPayload.QUERY_STR: query.query_str}) as event:
            response = await self._respond(calls, query, await self._correct(calls, query))
            event.on_end(payload={EventPayload.RESPONSE: response})
        return response


def _bundle(query: QueryBundle | str) -> QueryBundle:
    return QueryBundle(query) if isinstance(query, str) else query
