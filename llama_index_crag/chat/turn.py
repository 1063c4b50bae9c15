"""One turn of a conversation, up to the answer and after it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from llama_index.core.llms import ChatMessage
from llama_index.core.schema import QueryBundle

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.chat.facts import ANSWER, LONGEST, Fact, State
from llama_index_crag.chat.keeping import FactKeeper
from llama_index_crag.chat.settling import Settled, settle
from llama_index_crag.chat.standalone import standalone
from llama_index_crag.codec import from_plain
from llama_index_crag.correction.carrier import attach
from llama_index_crag.correction.record import Correction, Usage
from llama_index_crag.engine import CorrectiveQueryEngine
from llama_index_crag.llm import LLMCaller
from llama_index_crag.stores.base import StoreError

UNREAD = "The conversation's facts could not be read, so the evidence was not compared with them."


@dataclass(frozen=True)
class Turn:
    correction: Correction
    settled: Settled | None
    keeper: FactKeeper
    key: str | None
    """None if the kept facts were not read, and so must not be overwritten."""

    @classmethod
    async def open(
        cls,
        calls: Calls,
        message: str,
        history: Sequence[ChatMessage],
        *,
        engine: CorrectiveQueryEngine,
        llm: LLMCaller | None,
        keeper: FactKeeper,
        key: str,
    ) -> Self:
        with ledger.opened() as spent:
            question = await standalone(calls, message, history, llm)
            correction = await engine._correct(calls, QueryBundle(question))
            settled, kept = None, None
            if not (correction.refused or correction.passed_through or correction.shadow):
                try:
                    kept = await keeper.load(calls, key)
                except StoreError:
                    correction = replace(correction, warnings=(*correction.warnings, UNREAD))
                settled = await settle(calls, engine.corrector.loop, llm, correction, kept or [], keeper.clock())
                correction = settled.correction
        correction = replace(correction, usage=from_plain(Usage, spent))
        attach(correction)
        return cls(correction, settled, keeper, None if kept is None else key)

    @property
    def notices(self) -> tuple[str, ...]:
        return self.settled.notices if self.settled else ()

    async def close(self, calls: Calls, answered: Correction) -> None:
        """Keep the facts, unless the user was told nothing."""
        if self.settled is None or self.key is None or (answered.refused and not self.notices):
            return
        said = () if answered.refused else answered.unsupported
        claims = [Fact(text[:LONGEST], ANSWER, self.keeper.clock(), 0.0, State.UNVERIFIED) for text in said]
        facts = {fact.key: fact for fact in (*claims, *self.settled.facts)}
        with suppress(StoreError):  # The store logs its own outage.
            await self.keeper.save(calls, self.key, list(facts.values()))
