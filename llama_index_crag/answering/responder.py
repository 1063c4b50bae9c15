"""From a correction to a response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.base.response.schema import RESPONSE_TYPE, Response
from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_crag.answering.checked import Checked
from llama_index_crag.answering.refusal import fixed_response
from llama_index_crag.answering.watch import EMPTY, NO_ANSWER, Watch
from llama_index_crag.calls import AWAITING, Calls
from llama_index_crag.checking.check import Checker
from llama_index_crag.correction.carrier import SMALL_TALK_NOTICE, attach, corrections_of, notice_node
from llama_index_crag.correction.record import KEY, Correction
from llama_index_crag.verdict import Verdict


@dataclass(frozen=True)
class Responder:
    synthesizer: BaseSynthesizer
    refusal: str
    checker: Checker | None = None

    def __post_init__(self) -> None:
        if not self.refusal.strip():
            raise ValueError("refusal= must be the text to give when nothing supports an answer; it is blank.")

    async def respond(self, calls: Calls, query: QueryBundle, correction: Correction) -> RESPONSE_TYPE:
        if correction.shadow:
            response = await self.synthesize(calls, query, correction.nodes, None)
            if not correction.nodes:
                response.metadata = {**(response.metadata or {}), KEY: {"record": attach(correction)}}
            elif self.checker:
                await Checked(self.checker, correction, correction.nodes, self.refusal).over(calls, response)
            return response
        if correction.refused:
            return self.refuse(calls, correction)
        if not correction.nodes:
            correction = replace(correction, nodes=(notice_node(correction, SMALL_TALK_NOTICE),))
        return await self._generate(calls, query, correction, correction.nodes, None)

    async def from_nodes(
        self, calls: Calls, query: QueryBundle, nodes: Sequence[NodeWithScore], extra: Sequence[NodeWithScore] | None
    ) -> RESPONSE_TYPE:
        """For callers who retrieve and synthesize in two steps, and so hold nodes but no correction."""
        blank = Correction(query.query_str, Verdict.INCORRECT, Verdict.INCORRECT, 0.0, refused=True)
        if not nodes:
            return self.refuse(calls, blank)
        return await self._generate(calls, query, (corrections_of(nodes) or [blank])[-1], nodes, extra)

    async def synthesize(
        self, calls: Calls, query: QueryBundle, nodes: Sequence[NodeWithScore], extra: Sequence[NodeWithScore] | None
    ) -> RESPONSE_TYPE:
        """What the stock engine would answer."""
        twins = (self.synthesizer.synthesize, self.synthesizer.asynthesize)
        return await calls.either(*twins, query=query, nodes=list(nodes), additional_source_nodes=extra)

    async def _generate(
        self,
        calls: Calls,
        query: QueryBundle,
        correction: Correction,
        nodes: Sequence[NodeWithScore],
        extra: Sequence[NodeWithScore] | None,
    ) -> RESPONSE_TYPE:
        response = await self.synthesize(calls, query, nodes, extra)
        if isinstance(response, Response) and response.response == EMPTY:
            warnings = (*correction.warnings, NO_ANSWER)
            return self.refuse(calls, replace(correction, refused=True, warnings=warnings))
        response = Watch(correction, self.refusal).over(response)
        if self.checker:
            correction = await Checked(self.checker, correction, nodes, self.refusal).over(calls, response)
            if correction.unsupported and self.checker.on_unsupported == "refuse":
                return self.refuse(calls, replace(correction, refused=True))
        return response

    def refuse(self, calls: Calls, correction: Correction) -> RESPONSE_TYPE:
        metadata = {KEY: {"record": attach(correction)}}
        response = fixed_response(
            correction.message or self.refusal, self.synthesizer, metadata, awaited=calls is AWAITING
        )
        response.source_nodes = list(correction.nodes)
        return response
