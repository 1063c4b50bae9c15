"""Giving the last answer again in another form, as "say that more briefly" asks.

The generator gets that answer's evidence again, with the conversation and the gap rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from llama_index_crag.chat.follow_ups import Reading
from llama_index_crag.correction.record import Correction
from llama_index_crag.correction.run import Run
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.query import clip
from llama_index_crag.text.clean import clean_question
from llama_index_crag.text.question import RequestKind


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
                question=message,
                verdict=last.verdict,
                final_verdict=last.final_verdict,
                confidence=last.confidence,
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
    run.question = clean_question(f"{clip(reading.question)} {message}")
    run.parts = replace(run.parts, sources=(index, *run.parts.sources))
