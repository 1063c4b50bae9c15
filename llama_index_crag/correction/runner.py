"""Running the loop for a caller: in shadow or in earnest, with its callbacks, its monitor and its warnings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.batch import correct_many
from llama_index_crag.correction.declining import decline
from llama_index_crag.correction.grading import Given
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.observer import Observer, observe_failure
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.shadow import shadow_correct
from llama_index_crag.graders.base import Pair
from llama_index_crag.warnings_log import WarningsLog


@dataclass(frozen=True)
class Runner:
    loop: Loop
    shadow: bool
    callbacks: CallbackManager
    log: WarningsLog
    monitor: Observer | None
    """None when the caller will tell the monitor, once it has the answer."""

    async def one(
        self, calls: Calls, question: str, nodes: Sequence[NodeWithScore], given: Given | None = None
    ) -> Correction:
        try:
            correction = await self._run(calls, question, list(nodes), given)
        except BaseException as error:
            if self.monitor is not None:
                observe_failure(self.monitor, question, error, shadow=self.shadow)
            raise
        self.log.warn_all(correction.warnings)
        if self.monitor is not None:
            self.monitor.observe(correction)
        return correction

    async def many(self, calls: Calls, pairs: Iterable[Pair], show_progress: bool, workers: int) -> list[Correction]:
        corrections = await correct_many(
            calls, self.loop, self.one, pairs, workers=workers, show_progress=show_progress
        )
        self.log.warn_all(warning for correction in corrections for warning in correction.warnings)
        return corrections

    async def _run(self, calls: Calls, question: str, nodes: list[NodeWithScore], given: Given | None) -> Correction:
        payload = {EventPayload.QUERY_STR: question, EventPayload.NODES: nodes}
        with self.callbacks.event(CBEventType.RERANKING, payload=payload) as event:  # type: ignore[arg-type]
            if self.shadow:
                correction = await shadow_correct(calls, self.loop, question, nodes, given)
            else:
                correction = await decline(calls, self.loop, await self.loop.correct(calls, question, nodes, given))
            event.on_end(payload={EventPayload.NODES: list(correction.nodes)})
        return correction
