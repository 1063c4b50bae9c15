"""Scoring strips by the words that they share with the question, where no model does it."""

from collections import Counter
from collections.abc import Sequence

from llama_index_crag.strips.passage import Passage
from llama_index_crag.verdict import Verdict
from llama_index_crag.words import content_words

_WELL_MATCHED = 0.6
"""The share of the question's words that a strip of an Incorrect passage must hold."""
_TELLING = 1 / 3
"""Below this share of the question's words in a whole passage, its grade rests on something other than words."""
_NEAR_BEST = 0.4


def score_by_overlap(question: str, passages: Sequence[Passage]) -> list[list[float]]:
    """Score each strip from 0 to 1; 0.5 or more is kept. Where words tell nothing, a good passage stays whole."""
    asked = frozenset(content_words(question))
    return [_score(asked, passage) for passage in passages]


def _score(asked: frozenset[str], passage: Passage) -> list[float]:
    shared = [asked.intersection(content_words(passage.text[start:end])) for start, end in passage.strips]
    shares = [len(words) / max(len(asked), 1) for words in shared]
    if passage.verdict is Verdict.INCORRECT:
        return [0.5 + share / 2 if share >= _WELL_MATCHED else share / 2 for share in shares]
    counts = Counter(word for words in shared for word in words)
    # A word of the title or of the opening strip names the subject: it does not show where the answer is.
    subject = asked.intersection(content_words(passage.title)).union(*shared[:1])
    unplaced = counts.keys() <= subject and len(counts) < _WELL_MATCHED * len(asked) + 1 and asked - counts.keys()
    if not counts or len(counts) < _TELLING * len(asked) or unplaced:
        return [0.5 + share / 2 for share in shares]
    weights = [sum(counts[word] ** -0.5 for word in sorted(words)) for words in shared]
    enough = _NEAR_BEST * max(weights)
    kept = {i for i, words in enumerate(shared) if weights[i] >= enough or any(counts[word] == 1 for word in words)}
    if max(shares) < _WELL_MATCHED:
        best = weights.index(max(weights))
        kept |= {best - 1, best + 1}
    return [0.5 + share / 2 if i in kept else share / 2 for i, share in enumerate(shares)]
