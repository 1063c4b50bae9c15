"""Grading by any LlamaIndex LLM."""

from collections.abc import Sequence

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish
from llama_index_crag.errors import GradingError, LLMError
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.prompt import Piece, pack, write_prompt
from llama_index_crag.graders.reply import SURE, Reading, read_reply
from llama_index_crag.llm import LLMCaller
from llama_index_crag.request import RequestKind, read_request
from llama_index_crag.verdict import Thresholds


class LLMGrader(Grader):
    """Grades all nodes and picks their strips in one LLM call; in more only if they overflow the LLM's context.

    A failed call or an unreadable reply gives "could not grade", never an exception.
    """

    def __init__(self, llm: BaseLLM | LLMCaller, *, thresholds: Thresholds | None = None) -> None:
        self._caller = llm if isinstance(llm, LLMCaller) else LLMCaller(llm)
        if thresholds is not None:
            self.thresholds = thresholds

    @property
    def llm(self) -> BaseLLM:
        return self._caller.llm

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        return finish(self._grade(BLOCKING, question, nodes))

    async def agrade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        return await self._grade(AWAITING, question, nodes)

    def __repr__(self) -> str:
        return f"LLMGrader({type(self.llm).__name__})"

    async def _grade(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        if not nodes:
            return []
        broad = read_request(question).kind is RequestKind.BROAD
        try:
            batches = await calls.compute(lambda: pack(question, nodes, self._caller.context_window, broad=broad))
        except GradingError as error:
            return [Grade(None, str(error))] * len(nodes)
        by_node: list[list[Grade]] = [[] for _ in nodes]
        failure = None
        for batch in batches:
            # An LLM that has failed, after its own retries, is not made to fail again for each further batch.
            if failure is None:
                prompt = write_prompt(question, batch, broad=broad)
                try:
                    reply = await self._caller.ask(calls, prompt)
                except LLMError as error:
                    failure = Grade(None, f"the LLM call failed: {error}")
                else:
                    reading = await calls.compute(read_reply, reply.text, prompt, len(batch))
            for place, piece in enumerate(batch):
                by_node[piece.node].append(failure or _grade_of(place, piece, reading))
        return [self._merge(grades) for grades in by_node]

    def _merge(self, pieces: Sequence[Grade]) -> Grade:
        """A node is as good as its best piece. Short of Correct, the answer may lie in a piece that went ungraded."""
        best = max(pieces, key=lambda grade: grade.score or 0.0)
        unread = next((grade for grade in pieces if grade.score is None), None)
        if unread is not None and (best.score is None or best.score < self.thresholds.correct):
            return unread
        if best.picks is None:
            return best
        picks = sorted({span for grade in pieces for span in grade.picks or ()})
        return Grade(best.score, best.reason, picks=tuple(picks))


def _grade_of(place: int, piece: Piece, reading: Reading) -> Grade:
    mark = reading.marks[place]
    score, reason = mark.score, mark.reason
    if place in reading.together and (score is None or score < SURE):
        alone = f" (alone {score:.2f}{': ' + reason if reason else ''})" if score is not None else ""
        score, reason = SURE, f"answers together with other passages{alone}"
    picks = tuple(span for number, span in enumerate(piece.strips, 1) if number in mark.keep)
    return Grade(score, reason, picks=picks or None)
