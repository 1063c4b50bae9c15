"""Giving the last answer again in another form, as "say that more briefly" asks.

The generator gets the evidence and the gap rule, as for any answer. The last answer is never evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Self

from llama_index.core.schema import QueryBundle

from llama_index_crag.answer.respond import STALE_NOTE
from llama_index_crag.chat.follow_ups import Reading, resolve_follow_up
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.run import Run
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.query import clip
from llama_index_crag.strips.screen import screen_text
from llama_index_crag.text.clean import clean_question, without_thinking
from llama_index_crag.text.question import RequestKind

TASK = "Write that answer again as the user asks. Add no fact that the context lacks, and drop any that it contradicts."
_LONGEST_ANSWER = 6000
"""Characters that the generator is shown, so that the evidence still fits its window."""


@dataclass(frozen=True)
class Answered:
    """An answer that rested on evidence. `text` is what the user was told, and ends with the `notices`."""

    text: str
    notices: tuple[str, ...]
    correction: Correction

    @classmethod
    def of(cls, run: Run, text: str, notices: Sequence[str]) -> Self | None:
        """In shadow mode every turn is retrieved, so that sampling and background grading see it."""
        if run.refused or run.shadow or not run.nodes:
            return None
        return cls(text, tuple(notices), replace(run.record(), nodes=tuple(map(copy_of, run.nodes)), originals=()))

    def resume(self, run: Run, message: str) -> None:
        """Give the run this answer's evidence, as that of a follow-up, which no report counts as a new question."""
        last = self.correction
        run.resume(
            Correction(
                message,
                last.verdict,
                last.final_verdict,
                last.confidence,
                nodes=tuple(map(copy_of, last.nodes)),
                request=RequestKind.FOLLOW_UP,
                grades=tuple(grade for grade in last.all_grades if grade.kept),
                id=run.id,
                tenant=run.tenant,
                usage=run.record().usage,
            )
        )


def search_for_message_if_refused(run: Run, reading: Reading, message: str, index: Source) -> None:
    """A gap in the rewording shows that the message asked for more, which the index may well answer."""
    run.question = clean_question(resolve_follow_up(reading.question, message))
    run.parts = replace(run.parts, sources=(index, *run.parts.sources))


def rewording_query(reading: Reading, message: str, notices: Sequence[str] = ()) -> QueryBundle:
    """What the generator is asked. The notes that the engines add to an answer are left out, and added again."""
    answer = without_thinking(reading.answer).partition(STALE_NOTE)[0]
    for notice in notices:
        answer = answer.replace(notice, "")
    quoted = indent(screen_text(clip(answer.strip(), _LONGEST_ANSWER)), "> ")
    return QueryBundle(f"{reading.question}\n\nYou answered:\n{quoted}\n\nThe user now asks: {message}\n{TASK}")
