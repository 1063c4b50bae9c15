"""The record of one correction."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from llama_index.core.schema import NodeWithScore

from llama_index_crag.codec import to_plain
from llama_index_crag.nodes import text_of
from llama_index_crag.request import RequestKind
from llama_index_crag.verdict import Thresholds, Verdict

FORMAT = 1
KEY = "crag"
"""The metadata key under which each evidence node carries its note."""
LOCAL = "local"
UNSTORED = ("nodes", "originals", "seconds")
"""The fields of a correction that do not travel in a note."""
PASSED_THROUGH = (RequestKind.OVERVIEW, RequestKind.SMALL_TALK, RequestKind.FOLLOW_UP)


@dataclass(frozen=True)
class NodeGrade:
    """What became of one node. `score` and `verdict` are None if it was not graded; sizes are in characters."""

    source_id: str
    title: str = ""
    score: float | None = None
    verdict: Verdict | None = None
    reason: str = ""
    size: int = 0
    kept: int = 0
    stale: str = ""
    """Why the node is out of date, if it is."""
    dropped: tuple[tuple[int, ...], ...] = ()
    """The spans of strips that were left out because they address the model."""
    misnamed: str = ""
    """Under `Policy(must_name=...)`, the node's name, if the question does not give it."""


@dataclass(frozen=True)
class Original:
    """A graded node before any trimming."""

    text: str
    file_name: str = ""
    url: str = ""


class Outcome(StrEnum):
    """How a search ended."""

    FOUND = "found"
    IRRELEVANT = "irrelevant"
    UNGRADED = "ungraded"
    NOTHING = "nothing"
    FAILED = "failed"
    STALE = "stale"
    VETOED = "vetoed"


@dataclass(frozen=True)
class Hop:
    """One search of a fallback. `query` is exactly what was sent."""

    source: str
    query: str
    outcome: Outcome
    error: str = ""
    grades: tuple[NodeGrade, ...] = ()
    duplicates: int = 0
    # What a guard reports.
    attempts: int = 0
    cached: bool = False
    credits: float = 0
    breaker: str = ""
    budget_left: float | None = None
    blocked: str = ""


@dataclass(frozen=True)
class Usage:
    """What a correction spent. Tokens are those that the LLM reported; the generator's are not included."""

    llm_calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    credits: float = 0
    grade_cache_hits: int = 0
    timeouts: int = 0
    """Calls that the deadline cut short."""


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float


@dataclass(frozen=True)
class Correction:
    """What was decided for one question, and why.

    `verdict` and `confidence` are about the retrieved nodes; `final_verdict` is about `nodes`, the evidence that the
    generator gets. `thresholds` are those of the grade that decided `verdict`, and `combine` says whether that was
    the best grade or the mean. `trusted_above` is the policy's retriever score, if one above it skipped the grading.
    """

    question: str
    verdict: Verdict
    final_verdict: Verdict
    confidence: float
    nodes: tuple[NodeWithScore, ...] = field(default=(), repr=False, hash=False)
    refused: bool = False
    ungraded: bool = False
    request: RequestKind = RequestKind.FACT
    thresholds: Thresholds | None = None
    grades: tuple[NodeGrade, ...] = ()
    hops: tuple[Hop, ...] = ()
    warnings: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()
    id: str = ""
    combine: str = "best"
    trusted_above: float | None = None
    stale: bool = False
    """Whether only out-of-date nodes answer the question."""
    tenant: str | None = None
    usage: Usage = Usage()
    unsupported: tuple[str, ...] = ()
    """With `check_answer`, the answer's sentences that the evidence does not support."""
    action: str = ""
    """What the policy chose in place of an answer or a plain refusal: "clarify" or "hand_over"."""
    message: str = ""
    """The clarifying question or the holding message, which is given in place of the refusal."""
    shadow: bool = False
    """Whether `nodes` are the given ones, untouched. The other fields then say what would have happened."""
    originals: tuple[Original, ...] = field(default=(), repr=False, compare=False)
    """One for each grade, the hops' included, in order."""
    seconds: float = field(default=0.0, repr=False, compare=False)

    @property
    def from_web(self) -> bool:
        """Whether the evidence holds a third party's text, so that the answer may rest on that."""
        return any(node.node.metadata[KEY].get("web") for node in self.nodes)

    @property
    def passed_through(self) -> bool:
        """Whether the request sought no fact, so that its nodes were neither graded nor trimmed."""
        return self.request in PASSED_THROUGH

    def explain(self) -> str:
        """A short trace for people, safe to print."""
        from llama_index_crag.correction.explain import explain

        return explain(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything as JSON-safe values. Each evidence node gives its text and its note."""
        nodes = [
            {"text": text_of(n), **to_plain({k: v for k, v in n.node.metadata[KEY].items() if k != "record"})}
            for n in self.nodes
        ]
        return {"format": FORMAT, **to_plain(self, skip=UNSTORED), "from_web": self.from_web, "nodes": nodes}
