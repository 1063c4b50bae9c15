"""A case: a labelled question, with the passages that the label is about."""

from collections.abc import Mapping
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
        title: Its title, or "".
        text: Its whole text.
        evidence: The `[start, end)` offsets in `text` of what supports the answer, which trimming should keep.
        metadata: The node's other metadata, including any `url`.
        shown_to_llm: The keys of `metadata` that the generator and the graders see, besides `url`.
        kept: The offsets of what a logged correction passed on, to guide a person who labels. They are not saved.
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
        node = TextNode(id_=id_, text=self.text, metadata=metadata, excluded_llm_metadata_keys=hidden)
        return NodeWithScore(node=node)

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
        answers: Accepted short answers, by which `evaluate` scores a generator or a fallback.
        web: Recorded search results, if any, which stand in for the fallback in an evaluation.
        recorded: For each LLM's name, whether that LLM found the answer in these passages.
        metadata: Anything else. `evaluate` groups cases by these values to find blind spots.
        labelled_by: `"model"`, `"user"`, or "" if that is not stated.
        sample: `"random"`, or `"review"` for a case that was picked, on which no bound of a calibration may rest.
        file: The absolute path of the file that `read_cases` found it in, or "". It is not saved.
        retrieved: Whether `read_cases` got the passages from a retriever. It is not saved.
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
        return [passage.node(str(number)) for number, passage in enumerate(self.passages)]

    def web_nodes(self) -> list[NodeWithScore]:
        """Return new nodes for the recorded search results, with the ids "web-0", "web-1" and so on."""
        return [passage.node(f"web-{number}") for number, passage in enumerate(self.web or ())]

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
