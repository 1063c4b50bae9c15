"""Corrective RAG as a query engine."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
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

from llama_index_crag.answer.check import CheckAnswer, read_check_option
from llama_index_crag.answer.prompts import has_generator, room_in
from llama_index_crag.answer.refusal import DEFAULT_REFUSAL as DEFAULT_REFUSAL
from llama_index_crag.answer.respond import Answering, with_streaming
from llama_index_crag.correction.notes import RetrievedEvidence, corrections_of
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.run import Run
from llama_index_crag.correction.shadow import Shadow
from llama_index_crag.graders import Grader
from llama_index_crag.monitoring.monitor import Monitoring
from llama_index_crag.postprocessor import RETRY, CorrectivePostprocessor, Fallback, list_fallbacks
from llama_index_crag.runtime.calls import AWAITING, BLOCKING, Calls, run_blocking
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.runtime.options import check_type, parameter_names, reject_unknown
from llama_index_crag.sources import RetrieverSource, Source
from llama_index_crag.sources.own_index import OwnIndex, can_go_deeper
from llama_index_crag.verdict import Verdict

_NOT_FOR_RETRIEVERS = {"llm", "callback_manager", "refusal", "check_answer", "look_deeper", "shadow", "monitor"}


class CorrectiveQueryEngine(RetrieverQueryEngine):
    """A query engine that grades what it retrieved, looks deeper where that falls short, and says what is missing.

    Build it with `from_index` or `from_args`. The constructor takes finished parts, as `RetrieverQueryEngine` does.
    The engine goes wherever LlamaIndex takes a query engine, and `query`, `aquery`, `get_prompts` and `update_prompts`
    work as they do on a stock one. Pass a response to `correction_of` to learn what happened to it.

    A question that is blank, or longer than `Limits(max_question=...)`, raises `ValueError` before retrieval, except in
    shadow mode. An error of the retriever or of the generator, the LLM that writes the answer, is raised as in any
    LlamaIndex engine.

    **The prompts** are LlamaIndex's, with `GAP_RULE` added when the generator is called. Where the context falls short,
    the reply then opens with a *gap line*, which the user never sees. It says whether the question is answered in part
    or not at all, and what to search for. Your own templates are used as they are, so put `GAP_RULE` into them. A
    template that asks for `DEFAULT_REFUSAL` or your `refusal` works too, but cannot say what to search for.

    With `output_cls` there is no room for a line. The generator is asked to give the refusal in a text field instead,
    which counts as "not at all". A schema cannot say "in part", and one without a text field can say neither.

    **Looking deeper.** When the verdict is not Correct, and again after a gap line, the engine searches the retriever's
    own index before any fallback. It reads further down the ranking, searches by keywords and with the gap line's
    query, and fetches neighbouring chunks. The retriever's filters and ids and the engine's postprocessors apply to
    every candidate. Any retriever but a plain `VectorIndexRetriever` is only asked again, with the gap line's query.

    **After a gap line** the generator answers again if the index has something promising. If it has not, or there is
    still a gap, the fallback sources that are left are searched. So there are two answers at most, or three if a
    fallback finds something. If a later answer fails, or withdraws a partial one, the earlier stands. A generator
    that replies with the line alone, as small ones do, is asked again without the rule.

    - `Correction.verdict` remains the grader's. After a Correct verdict, the policy's choice for `incorrect` says
      whether to search, and whether Ambiguous results will do.
    - The time of `Limits(deadline=...)` starts anew. If an out-of-date node answers, `Freshness.source` is searched
      first. No fallback is searched for an overview, or for a follow-up without words of its own.
    - A refusal that stands may be handed over to a person, but it never becomes a clarifying question.

    **With no evidence,** the engine returns the refusal or the policy's message, and does not call the generator. That
    happens when nothing was retrieved, or when an LLM, a calibration, your own grader or your policy rejects it all.
    The response has the type that you asked for: a `Response`, a stream of that text or, with `output_cls`, a
    `PydanticResponse` whose `response` is None and whose `str()` is that text. An empty reply gives the refusal too,
    with the warning "The generator gave no answer."

    **A stream** holds its tokens back until it is known whether a gap line opens it. That usually lasts a word or two,
    plus the whole of an opening thinking block. Read `source_nodes` after the first token, since a further search
    changes them. If a deeper look could run a postprocessor or a retriever of your own, `query` itself waits for the
    opening, so that your code runs on the caller's thread. `Correction.outcome` is known once the stream has ended.

    Args:
        retriever: Finds the nodes to grade.
        response_synthesizer: Writes the answer. By default it is LlamaIndex's, with `Settings.llm`.
        node_postprocessors: Run on the retrieved nodes before the correction, and again on those of a deeper look.
        callback_manager: Hears of the query, of each correction as a `RERANKING` event, and of the calls of a grading
            LLM that has no handlers of its own. So a token counter sees those calls too.
        corrector: Grades, trims and searches. By default it is `CorrectivePostprocessor()`, which grades with the local
            models and has no fallback.
        refusal: The exact text to give whenever nothing answers. By default the generator says in its own words what it
            could not find. With a `refusal`, a template of your own that asks neither for it nor for the gap line gets
            `GAP_RULE` too.
        check_answer: Whether to check each sentence of the answer against the evidence. True lists the sentences that
            fail in `Correction.unsupported`. A `CheckAnswer` can refuse or retry instead.
        look_deeper: Whether to search the retriever's own index for what is missing.

    Attributes:
        corrector: The `CorrectivePostprocessor` in use. Call its `warmup()` to load the models before the first query.

    Raises:
        TypeError: If an argument is of the wrong kind, such as an index in place of a retriever.
        ValueError: If `refusal` is blank, or `node_postprocessors` holds a `CorrectivePostprocessor`, which would
            correct twice.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        response_synthesizer: BaseSynthesizer | None = None,
        node_postprocessors: list[BaseNodePostprocessor] | None = None,
        callback_manager: CallbackManager | None = None,
        *,
        corrector: CorrectivePostprocessor | None = None,
        refusal: str | None = None,
        check_answer: bool | CheckAnswer = False,
        look_deeper: bool = True,
    ) -> None:
        _check_retriever(retriever)
        _check_corrector(corrector)
        if not isinstance(response_synthesizer, BaseSynthesizer | None):
            raise TypeError(
                f"response_synthesizer= takes a synthesizer, not {type(response_synthesizer).__name__}. "
                "To give an LLM, use CorrectiveQueryEngine.from_args(retriever, llm)."
            )
        if any(isinstance(p, CorrectivePostprocessor) for p in node_postprocessors or ()):
            raise ValueError("This would correct twice: pass the CorrectivePostprocessor as corrector= instead.")
        check_type("look_deeper=", look_deeper, bool, "True or False")
        if refusal is not None and not refusal.strip():
            raise ValueError("refusal= must be the text to give when nothing supports an answer; it is blank.")
        self.corrector = corrector or CorrectivePostprocessor()
        self._refusal, self._check, self._look_deeper = refusal, read_check_option(check_answer), look_deeper
        synthesizer = response_synthesizer or get_response_synthesizer(callback_manager=callback_manager)
        super().__init__(retriever, synthesizer, node_postprocessors, callback_manager)

    @classmethod
    def from_index(
        cls,
        index: BaseIndex[Any],
        corrector: CorrectivePostprocessor | None = None,
        fallback: Fallback = None,
        grader_llm: LLM | None = None,
        **options: Any,
    ) -> Self:
        """Build an engine over an index, in place of `index.as_query_engine(**options)`.

        Args:
            index: Any LlamaIndex index.
            corrector: A `CorrectivePostprocessor` of your own. See `from_args`.
            fallback: Where to search when the index falls short. See `from_args`.
            grader_llm: An LLM that helps to grade. See `from_args`.
            **options: The options of the index's retriever, such as `similarity_top_k` and `filters`, and all those of
                `from_args`, such as `llm`, `streaming`, `refusal`, `check_answer`, `shadow` and `monitor`.

        Returns:
            The engine.

        Raises:
            TypeError: If `index` is not an index, or an option is unknown. LlamaIndex would ignore a misspelt option.
            ValueError: In the same cases as `from_args`.
        """
        ours = parameter_names(cls.from_args) | parameter_names(get_response_synthesizer)
        retriever = _build_retriever(index, options, ours)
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
        refusal: str | None = None,
        check_answer: bool | CheckAnswer = False,
        look_deeper: bool = True,
        shadow: bool | Shadow = False,
        monitor: Monitoring = None,
        **options: Any,
    ) -> Self:
        """Build an engine over any retriever, in place of `RetrieverQueryEngine.from_args`.

        `fallback`, `grader_llm`, `shadow` and `monitor` set up the default corrector. For any other setting, such as a
        policy or a deadline, build a `CorrectivePostprocessor` with all of them and pass it as `corrector`.

        Args:
            retriever: Finds the nodes to grade.
            llm: The generator, which writes the answer. By default it is `Settings.llm`. It is not used for grading.
            response_synthesizer: A synthesizer of your own. With one, `llm` and `options` have no effect.
            node_postprocessors: Run on the retrieved nodes before the correction, and again on those of a deeper look.
            callback_manager: Hears of the query and its steps. By default it is `Settings.callback_manager`.
            corrector: A `CorrectivePostprocessor` of your own.
            fallback: Where to search when the retrieved nodes fall short: `"tavily"`, `"wikipedia"`, `"retry"`, a
                `Source`, a retriever, a function, or a list of these to try in order. `"retry"` asks this engine's own
                retriever again in `grader_llm`'s words. Without that LLM, the deeper look takes its place where it
                can. By default no fallback is searched.
            grader_llm: An LLM that settles the grades of which the local models are unsure, and rewrites search
                queries. It is also the default LLM of the answer check. By default no LLM grades.
            refusal: The exact text to give whenever nothing answers. By default the generator words that itself.
            check_answer: True or a `CheckAnswer`, to check each sentence of the answer against the evidence.
            look_deeper: Whether to search the retriever's own index for what is missing.
            shadow: Grade and log, but answer as a stock engine would. `Shadow(...)` grades in the background, and True
                grades before the reply.
            monitor: Where the record of each query goes: a `Monitor`, the path of a log file, or a function. The record
                is written when the answer is over. For a stream, that is when it ends, fails or is dropped.
            **options: The options of LlamaIndex's `get_response_synthesizer`, such as `streaming`, `response_mode`,
                `text_qa_template` and `output_cls`.

        Returns:
            The engine.

        Raises:
            TypeError: If an argument is of the wrong kind, or an option is unknown.
            ValueError: If `corrector` comes with `fallback`, `grader_llm`, `shadow` or `monitor`; if `refusal` is
                blank; or if `node_postprocessors` holds a `CorrectivePostprocessor`.
        """
        _check_retriever(retriever)
        _check_options(options, parameter_names(get_response_synthesizer) | parameter_names(cls.from_args))
        retry: Source | None = _retry_source(retriever, node_postprocessors or ())
        if look_deeper and grader_llm is None and can_go_deeper(retriever):
            retry = None
        corrector = _choose_corrector(corrector, retry, fallback, grader_llm, shadow, monitor)
        manager = callback_manager or Settings.callback_manager
        if response_synthesizer is None:
            llm = resolve_llm(llm, callback_manager=manager) if llm else Settings.llm
            given = {name: value for name, value in options.items() if value is not None}
            response_synthesizer = get_response_synthesizer(llm=llm, callback_manager=manager, **given)
        parts = (retriever, response_synthesizer, node_postprocessors, manager)
        return cls(*parts, corrector=corrector, refusal=refusal, check_answer=check_answer, look_deeper=look_deeper)

    def with_retriever(self, retriever: BaseRetriever) -> Self:
        """Return a new engine that uses `retriever`, and shares this one's corrector, synthesizer and options.

        Raises:
            ValueError: If a fallback retries the present retriever, since the new engine would still search that one.
        """
        if any(s.retry and getattr(s, "retriever", None) is self.retriever for s in self.corrector.parts.sources):
            raise ValueError("This engine's fallback retries its present retriever; build a new one with from_args.")
        parts = (retriever, self._response_synthesizer, self._node_postprocessors, self.callback_manager)
        twin = type(self)(*parts, corrector=self.corrector, refusal=self._refusal, check_answer=self._check or False)
        twin._look_deeper = self._look_deeper
        return twin

    def retrieve(self, query_bundle: QueryBundle | str) -> list[NodeWithScore]:
        """Retrieve and correct, without writing an answer. The monitor gets its record at once.

        Args:
            query_bundle: The question.

        Returns:
            The evidence, as copies of the nodes that are trimmed to what matters. The list is empty when there is no
                evidence, but it still carries the correction for `correction_of` and `synthesize`. So pass on this very
                list, and not a copy.
        """
        return run_blocking(self._retrieve_evidence(BLOCKING, _bundle(query_bundle)))

    async def aretrieve(self, query_bundle: QueryBundle | str) -> list[NodeWithScore]:
        """The async form of `retrieve`."""
        return await self._retrieve_evidence(AWAITING, _bundle(query_bundle))

    def synthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        """Answer from the nodes that `retrieve` gave, without grading them again.

        After a gap line, the fallback sources that are left are searched, as in `query`. Unlike `query`, this does not
        look deeper, since you may have withheld nodes. Nor does it hand a refusal over, retry an answer that failed the
        check, or tell the monitor, which got its record from `retrieve`.

        Args:
            query_bundle: The question.
            nodes: The evidence. With none, the response is the refusal or the policy's message.
            additional_source_nodes: Nodes to list among the answer's sources, which the generator does not see.

        Returns:
            A response of the same type that `query` gives.
        """
        return run_blocking(self._answer_from(BLOCKING, _bundle(query_bundle), nodes, additional_source_nodes))

    async def asynthesize(
        self,
        query_bundle: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        """The async form of `synthesize`."""
        return await self._answer_from(AWAITING, _bundle(query_bundle), nodes, additional_source_nodes)

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return run_blocking(self._run_query(BLOCKING, query_bundle))

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        return await self._run_query(AWAITING, query_bundle)

    async def _run_query(self, calls: Calls, query: QueryBundle) -> RESPONSE_TYPE:
        with self.callback_manager.event(CBEventType.QUERY, payload={EventPayload.QUERY_STR: query.query_str}) as event:
            run = await self.retrieve_and_correct(self.start_run(calls), query)
            response = await self.respond(run, query)
            event.on_end(payload={EventPayload.RESPONSE: response})
        return response

    # A query's three steps, which the chat engine takes too. They are no part of the supported API.

    def start_run(self, calls: Calls) -> Run:
        run = self.corrector.start_run(calls, self.callback_manager)
        run.reader = "our engine" if has_generator(self._response_synthesizer) else None
        return run

    async def retrieve_and_correct(self, begun: Run, query: QueryBundle) -> Run:
        """The run to answer from. The monitor is told only of a failure, since the answer is still to come."""
        try:
            if not begun.shadow:
                begun.parts.limits.check_question(query.query_str)
            if self._look_deeper and not begun.shadow and not self.corrector.is_overridden:
                is_stock = type(self) is CorrectiveQueryEngine and not self._node_postprocessors
                postprocess = None if is_stock else self._postprocess
                begun.index = OwnIndex(self.retriever, postprocess, query, room_in(self._response_synthesizer))
                query = await begun.index.question_to_retrieve(begun.calls)
            nodes = await begun.calls.either(super().retrieve, super().aretrieve, query)
            return await self.corrector.correct_for_engine(begun, query.query_str, nodes)
        except BaseException as error:
            self.corrector.reporter.report_failure(begun, query.query_str, error)
            raise

    async def respond(
        self,
        run: Run,
        query: QueryBundle,
        *,
        streaming: bool | None = None,
        on_new_evidence: Callable[[], Awaitable[None]] | None = None,
    ) -> RESPONSE_TYPE:
        """Answer or refuse, and tell the monitor when that is over. `streaming` overrules the engine's own option."""
        answering = self._start_answering(run, query)
        answering.retry_source = partial(_retry_source, self.retriever, self._node_postprocessors)
        answering.on_new_evidence = on_new_evidence
        if streaming is not None:
            answering.synthesizer = with_streaming(answering.synthesizer, streaming)
        return await answering.respond()

    async def _postprocess(self, calls: Calls, nodes: list[NodeWithScore], query: QueryBundle) -> list[NodeWithScore]:
        return await calls.either(self._apply_node_postprocessors, self._async_apply_node_postprocessors, nodes, query)

    def _start_answering(self, run: Run, query: QueryBundle) -> Answering:
        return Answering(run, query, self._response_synthesizer, self._refusal, self._check, self.corrector.reporter)

    async def _retrieve_evidence(self, calls: Calls, query: QueryBundle) -> list[NodeWithScore]:
        run = await self.retrieve_and_correct(self.start_run(calls), query)
        correction = run.record()
        self.corrector.reporter.report(run, correction)
        return RetrievedEvidence(correction.nodes, correction)

    async def _answer_from(
        self, calls: Calls, query: QueryBundle, nodes: Sequence[NodeWithScore], extra: Sequence[NodeWithScore] | None
    ) -> RESPONSE_TYPE:
        context = [copy_of(node) for node in nodes]
        uncorrected = Correction(query.query_str, Verdict.INCORRECT, Verdict.INCORRECT, 0.0, refused=not nodes)
        run = self.start_run(calls)
        earlier = [uncorrected, *corrections_of(context or nodes)][-1]
        run.resume(replace(earlier, refused=False) if nodes else earlier)  # An earlier answer may have refused them.
        answering = self._start_answering(run, query)
        answering.context, answering.extra_sources, answering.is_reported = context, extra, True
        return await answering.respond()


def _bundle(query: QueryBundle | str) -> QueryBundle:
    return QueryBundle(query) if isinstance(query, str) else query


def _build_retriever(index: BaseIndex[Any], options: Mapping[str, Any], ours: set[str]) -> BaseRetriever:
    """Raises for an option that is neither the retriever's nor one of `ours`."""
    if not hasattr(index, "as_retriever"):
        raise TypeError(
            f"from_index takes an index, not {type(index).__name__}. "
            "For a retriever, use CorrectiveQueryEngine.from_args(retriever)."
        )
    retriever = index.as_retriever(
        **{name: value for name, value in options.items() if name not in _NOT_FOR_RETRIEVERS}
    )
    _check_options(options, ours | _retriever_options(index, retriever))
    if options.get("callback_manager") is not None:
        retriever.callback_manager = options["callback_manager"]
    return retriever


def _check_retriever(retriever: object) -> None:
    if not hasattr(retriever, "retrieve"):
        raise TypeError(
            f"The engine takes a retriever, not {type(retriever).__name__}. "
            "For an index, use CorrectiveQueryEngine.from_index(index)."
        )


def _check_corrector(given: object) -> None:
    if isinstance(given, CorrectivePostprocessor | None):
        return
    if isinstance(given, LLM):
        remedy = "Pass an LLM by name: llm= writes the answer, and grader_llm= grades."
    elif isinstance(given, Grader):
        remedy = "Pass a grader as corrector=CorrectivePostprocessor(grader=...)."
    else:
        remedy = "Pass a source by name, as in fallback='tavily'."
    raise TypeError(f"corrector= takes a CorrectivePostprocessor, not {type(given).__name__}. {remedy}")


def _retry_source(retriever: BaseRetriever, postprocessors: Sequence[BaseNodePostprocessor]) -> Source:
    """The engine's own retriever as a source."""
    return RetrieverSource(retriever, RETRY, retry=True, postprocessors=postprocessors)


def _choose_corrector(
    given: CorrectivePostprocessor | None,
    retry: Source | None,
    fallback: Fallback,
    grader_llm: LLM | None,
    shadow: bool | Shadow,
    monitor: Monitoring,
) -> CorrectivePostprocessor:
    _check_corrector(given)
    if given is None:
        named = (retry if item == RETRY else item for item in list_fallbacks(fallback))
        sources = [source for source in named if source is not None]
        return CorrectivePostprocessor(fallback=sources, llm=grader_llm, shadow=shadow, monitor=monitor)
    if fallback is not None or grader_llm is not None:
        raise ValueError(
            "fallback= and grader_llm= build the default corrector; give them to your own, as fallback= and llm=."
        )
    if shadow or monitor is not None:
        raise ValueError("shadow= and monitor= build the default corrector; give them to your own instead.")
    return given


def _retriever_options(index: BaseIndex[Any], retriever: BaseRetriever) -> set[str]:
    retrievers = [retriever, *getattr(retriever, "sub_retrievers", ())]
    constructors = [vars(cls)["__init__"] for r in retrievers for cls in type(r).__mro__ if "__init__" in vars(cls)]
    # The vector retriever reads `vector_store_kwargs` out of its **kwargs.
    return {"vector_store_kwargs"}.union(*map(parameter_names, [index.as_retriever, *constructors]))


def _check_options(given: Iterable[str], known: set[str]) -> None:
    hints = {
        name: f"It goes on the corrector: corrector=CorrectivePostprocessor({name}=...)."
        for name in parameter_names(CorrectivePostprocessor.__init__)
    }
    if "similarity_top_k" in known:
        hints["top_k"] = "Did you mean 'similarity_top_k'?"
    reject_unknown(given, known, hints)
