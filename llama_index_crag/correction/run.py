"""One request: the parts that serve it, its limits, and everything that is learnt while it runs.

The steps of the algorithm are functions that take a `Run` and write to it. `Run.record()` gives the `Correction`.
"""

import math
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar
from uuid import uuid4

from llama_index.core.callbacks import CallbackManager
from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.freshness import Freshness
from llama_index_crag.correction.notes import with_note
from llama_index_crag.correction.policy import Policy
from llama_index_crag.correction.privacy import Privacy
from llama_index_crag.correction.record import (
    LOCAL,
    PASSED_THROUGH,
    AnswerOutcome,
    Correction,
    Hop,
    Judgement,
    Load,
    NodeGrade,
    Original,
    Refuser,
    Skipped,
    Stage,
    Usage,
)
from llama_index_crag.errors import DeadlineError
from llama_index_crag.graders.base import DOUBTED, OFF_TOPIC, PARTLY_UNREAD, SEEN, STEPPED_DOWN, UNREAD, Grade, Grader
from llama_index_crag.runtime.calls import Calls, Work
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.runtime.nodes import file_name_of, is_media, origin_of, title_of
from llama_index_crag.runtime.scope import Ledger, Spending, counting, current_tenant, deadline, within_deadline
from llama_index_crag.runtime.secrets import describe_error
from llama_index_crag.runtime.tracing import Description, Tracer, span_name
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.own_index import OwnIndex
from llama_index_crag.strips import Kept, Passage, Refiner
from llama_index_crag.strips.screen import blanked
from llama_index_crag.text.clean import clean_question
from llama_index_crag.text.question import Request, RequestKind, read_request
from llama_index_crag.text.words import Span
from llama_index_crag.verdict import Thresholds, Verdict

P = ParamSpec("P")
T = TypeVar("T")
UNKNOWN_CONFIDENCE = 0.5


@dataclass(frozen=True)
class Limits:
    """Bounds on the time that one correction may take, and on the size of its input.

    A sync call that the deadline abandons runs on in the background until it ends. A request to an LLM or a source may
    therefore still be billed. While 32 abandoned searches of one source are running, further ones fail at once.

    **Under overload.** Each process has one queue for the local models. As many gradings run as it has cores, and at
    least two. The rest wait in order of arrival, and background grading in shadow mode comes last. Without a deadline,
    every query waits for a full grading. With a deadline, a query may get less, and `Correction.load` says so:

    - A query leaves the queue as soon as a running estimate shows that it cannot meet its deadline. It is then *stepped
      down*, as `LocalGrader.grade` describes, and its nodes are not trimmed. A cascade asks its second grader instead.
      A stepped-down search result is used only if it is Correct, and stepped-down grades are never cached.
    - A query is *shed*, and counts as "could not grade", if even that misses the deadline. It is also shed if
      `Policy.ungraded` is not `"pass"`, if the policy would refuse its stepped-down verdict, or if the grader is the
      first release's.

    Work whose caller has left, by its deadline or by cancellation, is dropped between model runs. An exiting process
    drops the queue, and waits at most 10 seconds for the model runs that are under way.

    Args:
        deadline: Seconds for the whole correction, after which it returns the best that it has. Retrieval and
            generation are not included. A later search, as after the generator's refusal, gets this time again. By
            default there is no deadline.
        max_question: The most characters that a question may have. A longer one raises ValueError at once.
        max_node: The most characters that a node may have. A longer one counts as "could not grade". If it also has
            over 100,000 characters, only its most promising parts are passed on.
        max_nodes: The most nodes of one retrieval or search that are graded. The rest count as "could not grade".

    Raises:
        ValueError: If a bound is not positive, or a count is not a whole number.
    """

    deadline: float | None = None
    max_question: int = 20_000
    max_node: int = 100_000
    max_nodes: int = 200

    def __post_init__(self) -> None:
        for name in ("max_question", "max_node", "max_nodes"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"Limits({name}={value!r}) must be a whole number of at least 1.")
        seconds = self.deadline
        if seconds is not None and (not isinstance(seconds, int | float) or not 0 < seconds < math.inf):
            raise ValueError(f"Limits(deadline={seconds!r}) must be a positive number of seconds, or None.")

    def check_question(self, question: str) -> None:
        if not isinstance(question, str):
            raise TypeError(f"The question must be a str, not {type(question).__name__}.")
        if not question.strip():
            raise ValueError("The question is blank, so there is nothing to retrieve or grade.")
        if len(question) > self.max_question:
            raise ValueError(
                f"The question has {len(question):,} characters, past Limits(max_question={self.max_question}). "
                "Shorten it, or raise the limit."
            )

    def excess(self, place: int, text: str) -> str:
        """Why the node at this place is not graded, or ""."""
        if place >= self.max_nodes:
            return f"there are more nodes than Limits(max_nodes={self.max_nodes})"
        return (
            f"the node has more characters than Limits(max_node={self.max_node})" if len(text) > self.max_node else ""
        )


@dataclass(frozen=True)
class Parts:
    """What a corrector is made of. Any number of runs share them, and none changes them."""

    grader: Grader
    sources: tuple[Source, ...] = ()
    stale_sources: tuple[Source, ...] = ()
    """Searched instead of `sources` when only out-of-date nodes answer."""
    llm: LLMCaller | None = None
    """Words search queries and clarifying questions."""
    refiner: Refiner = field(default_factory=Refiner)
    policy: Policy = field(default_factory=Policy)
    freshness: Freshness | None = None
    privacy: Privacy = field(default_factory=Privacy)
    limits: Limits = field(default_factory=Limits)
    max_hops: int = 1
    tracer: Tracer | None = None
    """Only in the parts of a run that began while a span handler was listening."""

    def __post_init__(self) -> None:
        if not self.policy.external:
            for name in ("sources", "stale_sources"):
                object.__setattr__(self, name, tuple(source for source in getattr(self, name) if not source.external))

    @property
    def answers_from_stale(self) -> bool:
        return self.freshness is not None and self.freshness.on_failure == "answer"


@dataclass(frozen=True, eq=False)
class Graded:
    """A private copy of a node, with its text and its grade. `source` is None for one from the user's own index."""

    node: NodeWithScore
    text: str
    grade: Grade
    thresholds: Thresholds
    source: Source | None = None
    stale: str = ""
    """Why the node is out of date, if it is."""
    gradable: bool = True
    misnamed: str = ""
    """The name of what the node is about, if the question must give it and does not."""
    is_trusted: bool = True
    """Whether its text reaches an LLM as written. Any other is screened."""
    dropped: tuple[Span, ...] = ()
    """The strips that screening took out, since they address the model."""

    @property
    def origin(self) -> str:
        return self.source.name if self.source else LOCAL

    @property
    def external(self) -> bool:
        return self.source is not None and self.source.external

    @property
    def missed(self) -> bool:
        """Whether it could not be graded. An image without a caption has nothing to grade."""
        return self.verdict is None and (bool(self.text.strip()) or not is_media(self.node))

    @property
    def is_irrelevant_image(self) -> bool:
        return SEEN in self.grade.signals and self.verdict is Verdict.INCORRECT

    @property
    def is_unpromising(self) -> bool:
        """Whether the local grader left it unread, in favour of other nodes."""
        return UNREAD in self.grade.signals and not self.grade.picks

    @property
    def was_read(self) -> bool:
        """Whether a model read all of it."""
        return not self.grade.is_makeshift and not self.grade.signals.get(PARTLY_UNREAD)

    @property
    def is_off_topic(self) -> bool:
        """Plainly so, by every local model."""
        signals = self.grade.signals
        return self.verdict is Verdict.INCORRECT and bool(signals.get(OFF_TOPIC)) and DOUBTED not in signals

    @property
    def usable(self) -> bool:
        return not self.stale and not self.misnamed

    @property
    def helps(self) -> bool:
        if self.source and STEPPED_DOWN in self.grade.signals:  # There, Ambiguous only means that no model read it.
            return self.verdict is Verdict.CORRECT
        return self.verdict in (Verdict.CORRECT, Verdict.AMBIGUOUS)

    @cached_property
    def verdict(self) -> Verdict | None:
        if self.misnamed:
            return Verdict.INCORRECT
        return None if self.grade.score is None else self.thresholds.verdict(self.grade.score)

    @cached_property
    def screened_text(self) -> str:
        """What graders read."""
        return blanked(self.text, self.dropped)

    @cached_property
    def passage(self) -> Passage:
        grade, title = self.grade, title_of(self.node)
        verdict = None if is_media(self.node) else self.verdict  # A caption is graded, but never trimmed.
        picked = grade.picks, grade.answer, grade.strip_scores
        return Passage(self.screened_text, title, grade.score, verdict, *picked, origin=origin_of(self.node))

    @property
    def original(self) -> Original:
        url = self.node.node.metadata.get("url")
        return Original(self.text, file_name_of(self.node), url if isinstance(url, str) else "")


UNGRADED = Judgement(Verdict.AMBIGUOUS, UNKNOWN_CONFIDENCE, ungraded=True)
NOTHING_RETRIEVED = Judgement(Verdict.INCORRECT, 0.0)


@dataclass(frozen=True)
class Evidence:
    """What the generator gets of one node."""

    spans: tuple[Span, ...] = ()
    dropped: tuple[Span, ...] = ()
    """Strips that were chosen, and then left out because they address the model."""
    condensed: str = ""


Need = Literal["documents", "nothing", "unknown"]


@dataclass(frozen=True)
class Conversation:
    """What a chat knows of the message that a run corrects for.

    Attributes:
        public: What the user has typed, and what third parties have given. Their words may go into a search.
        private: All else that was said, which may quote the documents.
        given: What an answer may rest on besides the evidence: the system prompt, the memory and the user's messages.
        is_small_talk: Whether the message is already known to seek nothing in the documents.
        read_need: Finds out what the message seeks. It may cost an LLM call, so it is asked only where that matters.
    """

    public: Sequence[str]
    private: Sequence[str]
    given: Sequence[str]
    is_small_talk: bool
    read_need: Work[Need]


Reader = Literal["our engine", "stock engine"]
Step = Callable[["Run"], Coroutine[Any, Any, None]]


class Shadowing(Protocol):
    """What takes over the reporting of a run under a `Shadow`, which may grade it later or never."""

    def after_grading(self, step: Step) -> None:
        """Put off a step of a skipped run until it has been graded."""

    def report(self, correction: Correction, answer: str | None, failure: str) -> None: ...


@dataclass(eq=False, repr=False)
class Run:
    """Private to one request. `calls` says whether its caller is sync or async."""

    parts: Parts
    calls: Calls
    callbacks: CallbackManager | None = None
    shadow: bool = False
    id: str = field(default_factory=lambda: uuid4().hex)
    tenant: str | None = field(default_factory=current_tenant)
    shadowing: Shadowing | None = None
    skipped: Skipped | None = None
    reader: Reader | None = None
    """Whose generator will read the evidence. With None the caller gets the correction, and nothing may follow."""
    index: OwnIndex | None = None
    """Where to look deeper."""
    conversation: Conversation | None = None

    # The question.
    asked: str = ""
    question: str = ""
    """`asked`, cleaned. Graders and sources get this one."""
    request: Request = field(default_factory=lambda: Request(RequestKind.FACT))

    # Grading and searching.
    local: list[Graded] = field(default_factory=list)
    batch_grades: Sequence[Grade] | None = None
    """The grades of `local`, where a batch got them ahead of the loop."""
    judgement: Judgement = NOTHING_RETRIEVED
    looks: list[tuple[Hop, list[Graded]]] = field(default_factory=list)
    searches: list[tuple[Hop, list[Graded]]] = field(default_factory=list)
    searched: list[Source] = field(default_factory=list)
    final_verdict: Verdict = Verdict.INCORRECT

    # The evidence: the strips that were chosen, what the token cap and screening left of them, and those as nodes.
    chosen: dict[Graded, Kept] = field(default_factory=dict)
    evidence: dict[Graded, Evidence] = field(default_factory=dict)
    nodes: list[NodeWithScore] = field(default_factory=list)

    # The answer.
    refused_by: Refuser | None = None
    answered_from: AnswerOutcome | None = None
    unsupported: tuple[str, ...] = ()
    action: str = ""
    message: str = ""

    # What went wrong, and what it all cost.
    warnings: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    seconds: float = 0.0
    """The time spent on correcting, which leaves out retrieval and the generator."""
    resumed: Correction | None = None
    """The correction that this run goes on from, if it was made elsewhere."""

    def read_question(self, asked: str) -> None:
        """Raises if the question is blank or past the limits."""
        self.parts.limits.check_question(asked)
        self.asked, self.question = asked, clean_question(asked)
        if not self.question.strip():
            raise ValueError("The question is blank, so there is nothing to grade the nodes against.")
        is_small_talk = self.conversation is not None and self.conversation.is_small_talk
        self.request = Request(RequestKind.SMALL_TALK) if is_small_talk else read_request(self.question)

    async def need(self) -> Need:
        """A query always seeks something in the documents, but a chat's message may not."""
        if self.conversation is None:
            return "documents"
        try:
            return await within_deadline(self.calls, self.conversation.read_need)
        except DeadlineError:
            return "documents"

    @property
    def refused(self) -> bool:
        return self.refused_by is not None

    @property
    def searched_after_gap(self) -> bool:
        return any(hop.after_refusal for hop, _ in self.searches)

    @property
    def passed_through(self) -> bool:
        return self.request.kind in PASSED_THROUGH

    @property
    def is_small_talk(self) -> bool:
        return self.request.kind is RequestKind.SMALL_TALK

    @property
    def graded(self) -> list[Graded]:
        """The retrieved nodes, and then the results of each deeper look and each search."""
        return [*self.local, *(result for _, results in (*self.looks, *self.searches) for result in results)]

    @property
    def known(self) -> list[Graded]:
        """What a search need not find again."""
        return [*self.local, *self.chosen, *(result for _, results in self.searches for result in results)]

    def only_suspects(self, graded: Graded) -> bool:
        """Whether the node may reach the generator despite its grade, since no LLM or choice of the user bars it."""
        may_doubt = self.reader is not None and self.parts.policy.accepts_ambiguous(self.judgement)
        return may_doubt and graded.usable and not self.parts.grader.decides(graded.grade)

    def counting(self) -> AbstractContextManager[Ledger]:
        """What the block spends counts towards this run, whose callbacks hear of its LLM calls."""
        return counting(self.ledger, self.callbacks)

    @contextmanager
    def correcting(self, seconds: float | None) -> Iterator[None]:
        """Like `counting`, but the block has a deadline, and its time counts too."""
        started = time.perf_counter()
        try:
            with self.counting(), deadline(seconds):
                yield
        finally:
            self.seconds += time.perf_counter() - started

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.stages.append(Stage(name, round(time.perf_counter() - started, 6)))

    def fail(self, asked: object, error: BaseException) -> None:
        """Make the record that of a correction which raised: refused, ungraded, and with the cause as its warning."""
        self.asked, self.request = asked if isinstance(asked, str) else "", Request(RequestKind.FACT)
        self.local, self.looks, self.searches, self.evidence, self.nodes = [], [], [], {}, []
        self.judgement, self.final_verdict, self.refused_by = UNGRADED, Verdict.AMBIGUOUS, "error"
        self.warnings = [f"Could not correct: {describe_error(error)}"]

    def resume(self, correction: Correction) -> None:
        """Go on from a finished correction, as `synthesize` does from that of `retrieve`."""
        correction = replace(correction, nodes=tuple(map(with_note, correction.nodes)))
        self.resumed, self.id, self.tenant = correction, correction.id, correction.tenant
        self.asked, self.question = correction.question, clean_question(correction.question)
        self.request = replace(read_request(self.question), kind=correction.request)
        self.judgement = Judgement(**{part.name: getattr(correction, part.name) for part in fields(Judgement)})
        self.nodes, self.warnings, self.stages = [*correction.nodes], [*correction.warnings], [*correction.stages]
        self.final_verdict, self.skipped = correction.final_verdict, correction.skipped
        self.refused_by = (correction.refused_by or "grader") if correction.refused else None
        self.action, self.message, self.seconds = correction.action, correction.message, correction.seconds
        self.ledger.total = Spending(**vars(correction.usage))

    def record(self) -> Correction:
        """What is known so far. This changes nothing."""
        grades, originals = self._grades_of(self.local), tuple(map(self._original_of, self.graded))
        looks, hops = (
            tuple(replace(hop, grades=self._grades_of(results)) for hop, results in group)
            for group in (self.looks, self.searches)
        )
        if earlier := self.resumed:  # Such a run has no index to look into.
            grades, looks = earlier.grades, earlier.looks
            hops, originals = earlier.hops + hops, earlier.originals + originals
        outcome = AnswerOutcome.REFUSED if self.refused else self.answered_from
        return Correction(
            **vars(self.judgement),
            question=self.asked,
            request=self.request.kind,
            final_verdict=self.final_verdict,
            nodes=tuple(self.nodes),
            grades=grades,
            looks=looks,
            hops=hops,
            originals=originals,
            refused=self.refused,
            refused_by=self.refused_by,
            outcome=None if self.shadow or self.is_small_talk else outcome,
            unsupported=self.unsupported,
            action=self.action,
            message=self.message,
            warnings=tuple(dict.fromkeys(self.warnings)),
            stages=tuple(self.stages),
            usage=Usage(**{part.name: getattr(self.ledger.total, part.name) for part in fields(Usage)}),
            load=self._load() or (earlier.load if earlier else None),
            seconds=round(self.seconds, 6),
            id=self.id,
            tenant=self.tenant,
            shadow=self.shadow,
            skipped=self.skipped,
        )

    def _load(self) -> Load | None:
        spent = self.ledger.total
        if spent.queue_depth is None:
            return None
        load = Load(spent.queue_depth, round(spent.waited, 6), "full", spent.unread_windows)
        if self.judgement.ungraded and (spent.out_of_time or spent.timeouts) and not any(g.verdict for g in self.local):
            return replace(load, service="shed")
        return replace(load, service="stepped_down") if spent.out_of_time else load

    def _original_of(self, graded: Graded) -> Original:
        return replace(graded.original, kept_spans=self.evidence.get(graded, Evidence()).spans)

    def _grades_of(self, group: Sequence[Graded]) -> tuple[NodeGrade, ...]:
        pairs = ((graded, self.evidence.get(graded, Evidence())) for graded in group)
        return tuple(
            NodeGrade(
                source_id=graded.node.node.node_id,
                title=title_of(graded.node),
                score=graded.grade.score,
                verdict=graded.verdict,
                reason=str(graded.grade.reason or ""),
                size=len(graded.text),
                kept=sum(end - start for start, end in evidence.spans),
                stale=graded.stale,
                misnamed=graded.misnamed,
                dropped=graded.dropped or evidence.dropped,
            )
            for graded, evidence in pairs
        )


AnyStep = Callable[Concatenate[Run, P], Coroutine[Any, Any, T]]


def traced(name: str, describe: Callable[..., Description]) -> Callable[[AnyStep[P, T]], AnyStep[P, T]]:
    """Make a step a span whenever its run is traced. `describe` gets the step's result, and then its arguments."""

    def decorate(step: AnyStep[P, T]) -> AnyStep[P, T]:
        @wraps(step)
        async def traced_step(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
            work = partial(step, run, *args, **kwargs)
            if run.parts.tracer is None:
                return await work()
            return await run.parts.tracer.span(
                span_name(name, run.calls), work, lambda result: describe(result, run, *args, **kwargs)
            )

        return traced_step

    return decorate
