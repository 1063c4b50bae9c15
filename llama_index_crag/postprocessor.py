"""Corrective RAG as a node postprocessor."""

from collections.abc import Iterable, Sequence
from typing import Any, Never

from llama_index.core.bridge.pydantic import ConfigDict, PrivateAttr
from llama_index.core.callbacks import CallbackManager
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_crag.assembly import Fallback, Monitoring, assemble, llms_in, observer_of
from llama_index_crag.calls import AWAITING, BLOCKING, finish
from llama_index_crag.correction.carrier import DEFAULT_NOTICE, SMALL_TALK_NOTICE, notice_node
from llama_index_crag.correction.limits import Limits
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.observer import Observer, is_deferred
from llama_index_crag.correction.policy import Policy
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.runner import Runner
from llama_index_crag.freshness import Freshness
from llama_index_crag.graders import Grader
from llama_index_crag.graders.base import Pair
from llama_index_crag.options import parameters, reject_unknown
from llama_index_crag.privacy import Privacy
from llama_index_crag.strips import Refiner
from llama_index_crag.warnings_log import WarningsLog

dispatcher = get_dispatcher(__name__)
MESSAGE_NOTICE = "NOTICE, not a document: do not answer the question. Reply with exactly this message and nothing else:"


class CorrectivePostprocessor(BaseNodePostprocessor):
    """Grades retrieved nodes, searches a fallback when they fall short, and passes on the strips that matter.

    Args:
        grader: by default `LocalGrader()`; with `llm`, a cascade from it to `LLMGrader(llm)`.
        fallback: "tavily", "wikipedia", a `Source`, a retriever, a function, or a list of them, tried in order.
        llm: settles unsure grades (unless `grader` is given), and words search queries and clarifying questions.
        max_hops: how many differently worded searches each source may get.
        refiner: turns trimming off, or sets a token budget.
        policy: for each verdict, whether to search, refuse, ask a clarifying question or hand over to a person.
        freshness: when a node is too old or superseded, and what to do then.
        privacy: what may leave for a third party.
        limits: a deadline, and the largest question and nodes.
        notice: the text of the one node returned when no evidence is left. None returns no node; a stock engine then
            answers "Empty Response" and loses the correction.
        shadow: grade and log, but pass the nodes on untouched, search nothing and refuse nothing.
        monitor: gets one record for each query: a `Monitor`, the path of a log, or a function.
    """

    model_config = ConfigDict(extra="forbid")

    notice: str | None = DEFAULT_NOTICE
    shadow: bool = False
    # Private, so that LlamaIndex's repr and serialization never reach a key.
    _loop: Loop = PrivateAttr()
    _monitor: Observer = PrivateAttr()
    _log: WarningsLog = PrivateAttr(default_factory=WarningsLog)

    def __init__(
        self,
        grader: Grader | None = None,
        fallback: Fallback = None,
        llm: LLM | None = None,
        *,
        max_hops: int = 1,
        refiner: Refiner | None = None,
        policy: Policy | None = None,
        freshness: Freshness | None = None,
        privacy: Privacy | None = None,
        limits: Limits | None = None,
        notice: str | None = DEFAULT_NOTICE,
        shadow: bool = False,
        monitor: Monitoring = None,
        callback_manager: CallbackManager | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            hints = {"grader_llm": "The postprocessor writes no answer, so its one LLM is llm=."}
            reject_unknown(unknown, parameters(CorrectivePostprocessor.__init__), hints)
        super().__init__(notice=notice, shadow=shadow)  # type: ignore[call-arg]
        self._monitor = observer_of(monitor)
        self._loop = assemble(
            grader,
            fallback,
            llm,
            max_hops=max_hops,
            refiner=refiner,
            policy=policy,
            freshness=freshness,
            privacy=privacy,
            limits=limits,
        )
        if callback_manager is not None:
            self.callback_manager = callback_manager

    @classmethod
    def class_name(cls) -> str:
        return "CorrectivePostprocessor"

    @property
    def loop(self) -> Loop:
        return self._loop

    @property
    def grader(self) -> Grader:
        return self._loop.examiner.grader

    @property
    def limits(self) -> Limits:
        return self._loop.examiner.limits

    @property
    def monitor(self) -> Observer:
        return self._monitor

    def retries(self, retriever: object) -> bool:
        """Whether the fallback searches this retriever again."""
        return any(s.retry and getattr(s, "retriever", None) is retriever for s in self._loop.sources)

    def warmup(self) -> None:
        """Download and load the grader's models now, rather than during the first query."""
        self.grader.warmup()

    @dispatcher.span
    def correct(self, question: str, nodes: Sequence[NodeWithScore]) -> Correction:
        """Correct one retrieval. The given nodes are left as they are."""
        return finish(self._runner().one(BLOCKING, question, nodes))

    @dispatcher.span
    async def acorrect(self, question: str, nodes: Sequence[NodeWithScore]) -> Correction:
        return await self._runner().one(AWAITING, question, nodes)

    @dispatcher.span
    def correct_many(self, pairs: Iterable[Pair], *, show_progress: bool = False, workers: int = 4) -> list[Correction]:
        """Correct `(question, nodes)` pairs, sharing the work of grading them. The results are in order.

        A pair that fails gives a refused, ungraded correction whose warning says why. After grading, `workers` pairs
        are searched and refined at once; 1 keeps that on the calling thread.
        """
        return finish(self._runner().many(BLOCKING, pairs, show_progress, workers))

    @dispatcher.span
    async def acorrect_many(
        self, pairs: Iterable[Pair], *, show_progress: bool = False, workers: int = 4
    ) -> list[Correction]:
        return await self._runner().many(AWAITING, pairs, show_progress, workers)

    def _runner(self) -> Runner:
        monitor = None if is_deferred(self) else self._monitor
        return Runner(self._loop, self.shadow, self.callback_manager, self._log, monitor)

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        return self._nodes_of(self.correct(self._question_of(query_bundle), nodes))

    @dispatcher.span
    async def _apostprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        return self._nodes_of(await self.acorrect(self._question_of(query_bundle), nodes))

    def _question_of(self, query_bundle: QueryBundle | None) -> str:
        if query_bundle is None and not self.shadow:
            raise ValueError("CorrectivePostprocessor needs the question: pass query_str= or query_bundle=.")
        return query_bundle.query_str if query_bundle else ""

    def _nodes_of(self, correction: Correction) -> list[NodeWithScore]:
        if correction.nodes or self.notice is None or self.shadow:
            return list(correction.nodes)
        if correction.message:
            return [notice_node(correction, f"{MESSAGE_NOTICE}\n{correction.message}")]
        return [notice_node(correction, self.notice if correction.refused else SMALL_TALK_NOTICE)]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Engines hand their callback manager to postprocessors, but not to the LLMs inside them.
        if name == "callback_manager":
            for llm in llms_in((self.grader, self._loop.searcher.rewriter)):
                if not llm.callback_manager.handlers:
                    llm.callback_manager = value

    # LlamaIndex's own pickling deletes what it cannot pickle from the live object, and resets private attributes.
    def __getstate__(self) -> dict[str, Any]:
        return {"notice": self.notice, "shadow": self.shadow, "loop": self._loop, "monitor": self._monitor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BaseNodePostprocessor.__init__(self, notice=state["notice"], shadow=state["shadow"])  # type: ignore[call-arg]
        self._loop, self._monitor = state["loop"], state["monitor"]

    @classmethod
    def from_dict(cls, data: dict[str, Any], **kwargs: Any) -> "CorrectivePostprocessor":
        if "grader" not in kwargs:
            raise ValueError(
                "to_dict() leaves out the grader, fallback and LLM, which may hold keys. Pass them again, as in "
                "from_dict(data, grader=None, fallback='tavily'), or use pickle."
            )
        return super().from_dict(data, **kwargs)
