"""A case: a labelled question, with the passages that the label is about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.runtime.nodes import text_of, title_of
from llama_index_crag.text.words import Span

FORMAT = 1
Sample = Literal["random", "review"]


@dataclass(frozen=True)
class CasePassage:
    """One passage of a `Case`.

    Attributes:
        title: The passage's title, or "".
        text: Its whole text.
        evidence: The `[start, end)` character offsets of the parts of `text` that support the answer. `evaluate` uses
            them to measure what trimming loses.
        metadata: The node's other metadata, including any `url`.
        shown_to_llm: The keys of `metadata` that the generator and the graders see, besides `url`. The other keys are
            hidden from them.
        kept: The offsets of the parts that a logged correction passed on. They guide a person who labels, and are never
            saved.
    """

    title: str = ""
    text: str = ""
    evidence: tuple[Span, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    shown_to_llm: tuple[str, ...] = ()
    kept: tuple[Span, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, node: NodeWithScore) -> Self:
        """Return the passage for a retrieved node. Only metadata that is text or a number is taken over."""
        plain = {key: value for key, value in node.node.metadata.items() if isinstance(value, str | int | float)}
        plain.pop("title", None)
        shown = tuple(key for key in plain if key not in (*node.node.excluded_llm_metadata_keys, "url"))
        return cls(title_of(node), text_of(node), metadata=plain, shown_to_llm=shown)

    def node(self, id_: str) -> NodeWithScore:
        """Return a new node with this passage's text and metadata, and with the given id."""
        metadata = ({"title": self.title} if self.title else {}) | dict(self.metadata)
        hidden = [key for key in metadata if key not in ("title", "url", *self.shown_to_llm)]
        return NodeWithScore(
            node=TextNode(id_=id_, text=self.text, metadata=metadata, excluded_llm_metadata_keys=hidden)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the passage as a file of cases holds it."""
        optional = {
            "title": self.title,
            "evidence": [list(span) for span in self.evidence],
            "metadata": dict(self.metadata),
            "shown_to_llm": list(self.shown_to_llm),
        }
        return {"text": self.text} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Case:
    """A question, the passages that were retrieved for it, and whether they answer it.

    Attributes:
        id: The case's name in results and errors.
        question: The question as a user would ask it.
        answerable: Whether `passages` answer the question. It does not matter whether other documents would.
        passages: What was retrieved, in order.
        answers: Accepted short answers. `evaluate` needs them to score a generator or a fallback.
        web: Recorded search results, which stand in for the fallback in an evaluation. None means that none were
            recorded.
        recorded: For each LLM's name, whether that LLM found the answer in these passages.
        metadata: Anything else about the case. `evaluate` groups cases by these values to find blind spots.
        labelled_by: `"model"`, `"user"`, or "" if that is not stated. Calibrations and evaluations say when labels are
            a model's.
        sample: `"random"` for a case that was drawn at random. `"review"` for one that was picked, such as a borderline
            one, which no bound of a calibration may rest on.
        file: The absolute path of the file that `read_cases` found it in, or "". A calibration records that.
        retrieved: Whether `read_cases` got the passages from a retriever. Neither this nor `file` is saved with it.
    """

    id: str
    question: str
    answerable: bool
    passages: tuple[CasePassage, ...] = ()
    answers: tuple[str, ...] = ()
    web: tuple[CasePassage, ...] | None = None
    recorded: Mapping[str, Any] = field(default_factory=dict, hash=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    labelled_by: Literal["", "model", "user"] = ""
    sample: Sample = "random"
    file: str = field(default="", compare=False, repr=False)
    retrieved: bool = field(default=False, compare=False, repr=False)

    def nodes(self) -> list[NodeWithScore]:
        """Return new nodes for `passages`, with the ids "0", "1" and so on."""
        return _nodes(self.passages, "")

    def web_nodes(self) -> list[NodeWithScore]:
        """Return new nodes for the recorded search results, with the ids "web-0", "web-1" and so on."""
        return _nodes(self.web or (), "web-")

    def to_dict(self) -> dict[str, Any]:
        """Return the case as one line of a JSON Lines file holds it. `read_cases` takes such dicts."""
        optional = {
            "answers": list(self.answers),
            "recorded": dict(self.recorded),
            "metadata": dict(self.metadata),
            "labelled_by": self.labelled_by,
        }
        return {
            "format": FORMAT,
            "id": self.id,
            "question": self.question,
            "answerable": self.answerable,
            "sample": self.sample,
            **{key: value for key, value in optional.items() if value},
            "passages": [passage.to_dict() for passage in self.passages],
            **({} if self.web is None else {"web": [passage.to_dict() for passage in self.web]}),
        }


def _nodes(passages: Sequence[CasePassage], prefix: str) -> list[NodeWithScore]:
    return [passage.node(f"{prefix}{number}") for number, passage in enumerate(passages)]
