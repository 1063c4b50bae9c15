"""Grading by shared words, with no model."""

from collections.abc import Sequence
from itertools import product

from llama_index.core.schema import NodeWithScore

from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.local.score import without_echo
from llama_index_crag.runtime.nodes import text_of, title_of
from llama_index_crag.runtime.options import checked
from llama_index_crag.text.question import read_request
from llama_index_crag.text.words import content_words, sentence_spans
from llama_index_crag.verdict import Thresholds


class LexicalGrader(Grader):
    """Grades by the words that a node shares with the question. It needs no model.

    The score is the Jaccard overlap between the question and the node's closest sentence. Words cannot tell a
    paraphrase from an unrelated text, so use it where no model can run, or as the first step of a cascade.

    Args:
        thresholds: The scores at which the verdicts change. With None, 0.2 is Correct and below 0.07 is Incorrect.
    """

    thresholds = Thresholds(correct=0.2, incorrect=0.07)  # Fitted on CLAPNQ, NoMIRACL, PopQA, PubMedQA, SelQA, SQuAD.
    unsure = (0.07, 0.5)

    @checked
    def __init__(self, *, thresholds: Thresholds | None = None) -> None:
        if thresholds is not None:
            self.thresholds = thresholds
            self.unsure = (thresholds.incorrect, max(thresholds.correct, self.unsure[1]))

    def __repr__(self) -> str:
        return "LexicalGrader()"

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Return one `Grade` for each node. A question with no words to compare gives "could not grade"."""
        subjects = read_request(question).subjects
        word_sets = [frozenset(content_words(text)) for text in subjects or (question,)]
        wanted = [words for words in word_sets if words]
        if not wanted:
            return [Grade(None, "the question has no words to compare")] * len(nodes)
        return [self._grade(question, wanted, node, broad=bool(subjects)) for node in nodes]

    def _grade(self, question: str, wanted: list[frozenset[str]], node: NodeWithScore, *, broad: bool) -> Grade:
        original = text_of(node)
        text = without_echo(question, original)
        if text != original and not any(map(str.isalnum, text)):
            return Grade(0.0, "only repeats the question")
        title = frozenset(content_words(title_of(node)))
        held = [frozenset(content_words(text[start:end])) for start, end in sentence_spans(text, 0, len(text))]
        if broad and any(subject <= title.union(*held) for subject in wanted):
            return Grade((1 + self.thresholds.correct) / 2, "names the subject")
        overlaps = []
        for asked, words in product(wanted, held):
            shared = asked & (words | title)
            overlaps.append((len(shared) / len(asked | words), len(shared), len(asked)))
        score, count, total = max(overlaps, default=(0.0, 0, len(wanted[0])))
        if text != original and score < self.thresholds.incorrect:
            # The "No." of an FAQ entry shares no word with its question.
            return Grade(self.thresholds.incorrect, "repeats the question, then goes on in other words")
        return Grade(score, f"its closest sentence has {count} of the question's {total} words")
