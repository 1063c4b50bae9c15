"""Telling an FAQ entry from a passage that only borrows the question's words."""

import re
from dataclasses import dataclass

from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.pairs import Text, relevance
from llama_index_crag.graders.echo import without_echo
from llama_index_crag.graders.released.signals import Finding

_YES_OR_NO = re.compile(r"\W*(?:a(?:nswer)?\W+)?(?:yes|no)\b", re.IGNORECASE)
_ON_TOPIC = -4.0
_REPLY = 600


@dataclass(frozen=True)
class Echo:
    text: str
    rest: str
    """`text` with its repetitions of the question blanked out."""

    @classmethod
    def of(cls, question: str, text: str) -> "Echo":
        return cls(text, without_echo(question, text))

    @property
    def found(self) -> bool:
        return self.rest != self.text

    @property
    def hollow(self) -> bool:
        return self.found and not re.search(r"\w", self.rest)

    @property
    def handicap(self) -> float:
        """Logits to take off, so that a hollow passage does not use up the reader."""
        return 10.0 * self.hollow

    def is_answered(self, question: str, finding: Finding, cross_encoder: Model) -> bool:
        """Whether the reader found an answer outside the echo; or, unread, whether what follows it replies."""
        if finding.signals["read"]:
            return bool(finding.answer and self.rest[slice(*finding.answer)].strip())
        start = next(i for i, (a, b) in enumerate(zip(self.text, self.rest, strict=True)) if a != b)
        reply = self.rest[start:].lstrip()[:_REPLY]
        if finding.signals["closed"] and _YES_OR_NO.match(reply):
            return True
        return relevance(cross_encoder, question, [Text(reply)])()[0] > _ON_TOPIC
