"""A graded node, as the choosing of strips sees it."""

from dataclasses import dataclass, field
from functools import cached_property

from llama_index_crag.nodes import Span
from llama_index_crag.strips.splitting import Strip, lay_out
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
    document: str = field(default="", kw_only=True)
    """The id of the document that the node was cut from, if it is known."""

    def body(self, strip: int) -> str:
        """The text of the strip with this index."""
        return self.text[slice(*self.strips[strip])]

    @cached_property
    def strips(self) -> tuple[Span, ...]:
        """The smallest pieces that may be kept or left out, in order."""
        return tuple((strip.start, strip.end) for strip in self.layout)

    @cached_property
    def layout(self) -> tuple[Strip, ...]:
        """The same strips, each with the part that it plays."""
        return tuple(lay_out(self.text))
