"""A graded node, as the choosing of strips sees it."""

from dataclasses import dataclass, field
from functools import cached_property

from llama_index_crag.nodes import Origin, Span
from llama_index_crag.strips.splitting import RULER, Kind, Strip, lay_out
from llama_index_crag.verdict import Verdict


@dataclass(frozen=True)
class Passage:
    """A node's text with what its grade said. `score` and `verdict` are None if it was not graded."""

    text: str
    title: str = ""
    score: float | None = None
    verdict: Verdict | None = None
    picks: tuple[Span, ...] | None = None
    answer: Span | None = None
    strip_scores: tuple[float, ...] | None = field(default=None, repr=False)
    origin: Origin = field(default_factory=Origin, kw_only=True, repr=False)

    def follows(self, other: "Passage") -> bool:
        """Whether this one is known to come straight after the other in their document."""
        return bool(self.origin.previous_id) and self.origin.previous_id == other.origin.node_id

    def is_from_another_document(self, other: "Passage") -> bool:
        """False in doubt."""
        return "" not in (documents := {self.origin.document, other.origin.document}) and len(documents) > 1

    def body(self, strip: int) -> str:
        """The text of the strip with this index."""
        return self.text[slice(*self.strips[strip])]

    def is_furniture(self, strip: int) -> bool:
        """Whether this strip is a ruler, or a heading."""
        body = self.body(strip)
        is_heading = self.layout[strip].kind is Kind.HEADING or (body[:2] == body[-2:] == "**" and "." not in body)
        return bool(RULER.fullmatch(body)) or is_heading

    @cached_property
    def strips(self) -> tuple[Span, ...]:
        """The smallest pieces that may be kept or left out, in order."""
        return tuple((strip.start, strip.end) for strip in self.layout)

    @cached_property
    def layout(self) -> tuple[Strip, ...]:
        """The same strips, each with the part that it plays."""
        return tuple(lay_out(self.text))
