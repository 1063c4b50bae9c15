"""Noticing that a question may need two passages, neither of which answers it alone."""

import re
from collections.abc import Sequence

from llama_index_crag.graders.released.clues import Asked
from llama_index_crag.strips import Passage
from llama_index_crag.words import content_words

_QUALIFIER = re.compile(r"\([^()]*\)")
_RUNNERS_UP = 3
_SUPPLIED_WORDS = 2


def title_words(passage: Passage) -> frozenset[str]:
    """Without a qualifier such as "(film)", which a mention of the subject would not repeat."""
    return frozenset(content_words(_QUALIFIER.sub("", passage.title)))


def second_steps(asked: Asked, ranked: Sequence[Passage]) -> list[int]:
    """The places of the passages that carry on from the first: about something it names, or with words it lacks."""
    first = ranked[0]
    subject, held = title_words(first), set(content_words(f"{first.title}\n{first.text}"))
    named, lacking = held | asked.words, asked.words - held

    def carries_on(place: int, passage: Passage) -> bool:
        title = title_words(passage)
        if title <= named and not (title <= subject or subject <= title):
            return True
        if place > _RUNNERS_UP or len(lacking) < _SUPPLIED_WORDS:
            return False
        return len(lacking.intersection(content_words(f"{passage.title}\n{passage.text}"))) >= _SUPPLIED_WORDS

    return [place for place, passage in enumerate(ranked) if place and carries_on(place, passage)]
