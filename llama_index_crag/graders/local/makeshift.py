"""The local grader's grades when the models cannot read everything: there is too little time, or too much text.

Shared words are all that these go by. They cannot tell a paraphrase from an unrelated text, so they never make a node
Incorrect.
"""

from collections.abc import Mapping, Sequence

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import Tokenizer
from llama_index_crag.graders.base import STEPPED_DOWN, UNREAD, Grade
from llama_index_crag.graders.local.score import is_beyond_the_models
from llama_index_crag.graders.local.windows import WINDOW_CHARACTERS
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.runtime.scope import Spending, spend
from llama_index_crag.strips import Passage
from llama_index_crag.strips.refiner import most_promising, stems_of
from llama_index_crag.verdict import Thresholds

MOST_CHARACTERS = 300_000
"""The most text that one grading cuts into windows."""
_SAMPLE = 2000
_ENOUGH_WORDS = 0.6
"""The share of a question's words with which a window is taken to answer it."""
_WARNING = "The local models could not meet the deadline, so the verdict was stepped down and nothing was trimmed."


def step_down(parts: Sequence[str], passages: Sequence[Passage], scale: Thresholds, *, is_far: bool) -> list[Grade]:
    """Grades without the larger models. `is_far` is the embedder's finding that nothing is near the question."""
    signals = {STEPPED_DOWN: 1.0}
    if is_far:
        return [Grade(0.0, "off topic", warning=_WARNING, signals=signals)] * len(passages)
    by_part = [[_best_share(stems, passage) for passage in passages] for stems in map(stems_of, parts)]
    is_answered = all(max(shares) >= _ENOUGH_WORDS for shares in by_part)
    grades = []
    for share in map(max, zip(*by_part, strict=True)):
        if is_answered and share >= _ENOUGH_WORDS:
            score = scale.correct
        else:
            score = scale.incorrect + (scale.correct - scale.incorrect) * share / 2
        reason = f"has {share:.0%} of the question's words; there was no time for the models"
        grades.append(Grade(score, reason, warning=_WARNING, signals=signals))
    return grades


def _best_share(stems: Sequence[str], passage: Passage) -> float:
    """The largest share of the stems in a stretch as long as a window, with the title."""
    title, text = passage.title.lower(), passage.text.lower()
    stretches = (f"{title} {text[at : at + WINDOW_CHARACTERS]}" for at in range(0, len(text), WINDOW_CHARACTERS // 2))
    return max((sum(stem in stretch for stem in stems) for stretch in stretches), default=0) / max(len(stems), 1)


def leave_unread(
    question: str, nodes: Mapping[int, NodeWithScore], scale: Thresholds, tokenizer: Tokenizer
) -> dict[int, Grade]:
    """A grade for each node that is too unpromising to be among the first `MOST_CHARACTERS`."""
    texts = [text_of(node) for node in nodes.values()]
    read = set(most_promising(question, texts, MOST_CHARACTERS))
    unread = {place: text for i, (place, text) in enumerate(zip(nodes, texts, strict=True)) if i not in read}
    spend(Spending(unread_windows=sum(1 + len(text) // WINDOW_CHARACTERS for text in unread.values())))
    return {
        place: unread_grade(scale, text, is_kept=is_beyond_the_models(question, question, text[:_SAMPLE], tokenizer))
        for place, text in unread.items()
    }


def unread_grade(scale: Thresholds, text: str, *, is_kept: bool) -> Grade:
    """The lowest grade that is not Incorrect."""
    reason = "not read, since other text shares more words with the question"
    return Grade(scale.incorrect, reason, picks=((0, len(text)),) if is_kept else None, signals={UNREAD: 1.0})
