"""From a question that a person reviewed to a case."""

from collections.abc import Sequence

from llama_index_crag.correction.record import Correction
from llama_index_crag.tuning.case import Case, CasePassage


def reviewed_case(correction: Correction, *, answerable: bool, answers: Sequence[str] = ()) -> Case:
    """A case of the retrieved passages, untrimmed. `answerable` is whether they answer, whatever their date.

    It is marked `sample="review"`: a handed-over question is not a random one, so no bound may rest on it.
    """
    if not isinstance(answerable, bool):
        raise TypeError(f"answerable= is the person's verdict, True or False; got {answerable!r}.")
    if len(correction.originals) < len(correction.grades):
        raise ValueError(
            "This correction came out of a response, which does not carry the original passages. "
            "Keep the one that the hand_over function was given."
        )
    pairs = zip(correction.grades, correction.originals, strict=False)
    return Case(
        correction.id,
        correction.question,
        answerable,
        passages=tuple(CasePassage(grade.title, original.text) for grade, original in pairs),
        answers=(answers,) if isinstance(answers, str) else tuple(answers),
        metadata={"tenant": correction.tenant} if correction.tenant else {},
        labelled_by="user",
        sample="review",
    )
