"""What to do where the algorithm leaves a choice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from llama_index_crag.correction.record import Correction, Ruling
from llama_index_crag.runtime.options import NotBlank, Seconds, checked
from llama_index_crag.verdict import Verdict

Choice = Literal[
    "search", "refuse", "clarify", "hand_over", "search_then_refuse", "search_then_clarify", "search_then_hand_over"
]
HandOver = Callable[[str, Correction], object]


class _Meaning(NamedTuple):
    searches: Literal["first", "after a gap", "never"] = "never"
    accepts_ambiguous: bool = False
    action: str = ""
    """What takes the place of a refusal."""


_MEANINGS = {
    "search": _Meaning("first", accepts_ambiguous=True),
    "answer_then_search": _Meaning("after a gap", accepts_ambiguous=True),
    "search_then_refuse": _Meaning("first"),
    "search_then_clarify": _Meaning("first", action="clarify"),
    "search_then_hand_over": _Meaning("first", action="hand_over"),
    "clarify": _Meaning(action="clarify"),
    "hand_over": _Meaning(action="hand_over"),
    "refuse": _Meaning(),
    "pass": _Meaning(),
    "raise": _Meaning(),
}


@checked
@dataclass(frozen=True, kw_only=True)
class Policy:
    """When to search the fallback, and what to do when a question cannot be answered.

    `ambiguous`, `incorrect` and `stale` each take one of these choices:

    - `"search"` looks deeper, searches the fallback, and answers from whatever may help. With nothing, it refuses.
    - `"refuse"`, `"clarify"` and `"hand_over"` search nothing. They refuse, ask the user a question back, or pass the
      question to a person. The last two set `action` and `message` on the `Correction`, which is refused too.
    - `"search_then_refuse"`, `"search_then_clarify"` and `"search_then_hand_over"` search first, and answer only if the
      search finds Correct evidence.

    Args:
        ambiguous: What to do when the retrieved nodes are Ambiguous. This package's engines also take
            `"answer_then_search"`, with which only a gap in the answer leads to the fallback. With any choice but that
            and `"search"`, Ambiguous evidence is never answered from, whatever found it.
        incorrect: What to do when the retrieved nodes are Incorrect, or nothing was retrieved. It also decides what
            follows a gap in an answer from Correct nodes.
        stale: What to do when only out-of-date nodes answer. This searches `Freshness.source`, not the fallback.
        ungraded: What to do when no node is Correct and some could not be graded. `"pass"` passes those nodes on
            untrimmed, `"raise"` raises `GradingError`, and the other choices leave them out. With any choice but
            `"pass"`, a query that the local models have no time for counts as ungraded.
        vague: What to do with a request that cannot be graded, such as "Summarise this" or "Tell me more". `"pass"`
            passes the nodes on untouched. Small talk is never refused.
        hand_over: A sync or async `function(question, correction)` that tells a person. Give it if, and only if, one of
            the choices hands over. If it returns a string, that replaces `holding_message`. If it raises or times out,
            the user gets the plain refusal, and `warnings` says why.
        holding_message: What the user is told once `hand_over` has returned.
        hand_over_timeout: The seconds to wait for `hand_over`. `"auto"` is `Limits.deadline`, or else 30 seconds for an
            async query and None for a sync one. None waits as long as it takes, and keeps a sync call on the caller's
            thread, as a SQLite connection needs. A function that has timed out may still run on.
        external: Whether sources that a third party runs may be searched, `Freshness.source` included.
        must_name: A metadata key such as `"product"`, or a list of keys. A node that has the key is Incorrect unless
            the question gives its value in full, or one of them if it is a list.
        combine: Whether the verdict on the retrieved nodes follows their `"best"` grade or their `"mean"`. The mean
            loses a single answer among many weak nodes.
        trust_above: A retriever score above which a retrieval is Correct, and neither graded nor trimmed. Do not use it
            with scores that are normalised for each query, such as Qdrant's hybrid ones, whose best is always high.
        search_on_refusal: Whether this package's engines search again after a gap line or a refusal.
        screen_local: Whether to screen your own text as a third party's is, for an index of untrusted uploads. If a
            retrieved node loses text, a policy that never answers from Ambiguous evidence refuses.
    """

    ambiguous: Literal[Choice, "answer_then_search"] = "search"
    incorrect: Choice = "search"
    stale: Choice = "search"
    ungraded: Literal["pass", "refuse", "clarify", "hand_over", "raise"] = "pass"
    vague: Literal["pass", "refuse", "clarify", "hand_over"] = "pass"
    hand_over: HandOver | None = field(default=None, repr=False, hash=False)
    holding_message: NotBlank = "I cannot answer this reliably, so I have passed it to a person, who will follow up."
    hand_over_timeout: Seconds | Literal["auto"] | None = "auto"
    external: bool = True
    must_name: NotBlank | Sequence[NotBlank] = ()
    combine: Literal["best", "mean"] = "best"
    trust_above: Annotated[float, Field(ge=float("-inf"))] | None = None  # The bound keeps NaN out.
    search_on_refusal: bool = True
    screen_local: bool = False

    def __post_init__(self) -> None:
        choices = ("ambiguous", "incorrect", "stale", "ungraded", "vague")
        handing_over = [name for name in choices if _MEANINGS[getattr(self, name)].action == "hand_over"]
        if handing_over and self.hand_over is None:
            raise ValueError(f"Policy({handing_over[0]}=...) needs hand_over=, the function that tells a person.")
        if self.hand_over is not None and not handing_over:
            raise ValueError("hand_over= would never be called: choose it too, as in Policy(incorrect='hand_over').")
        if self.answers_first and not self.search_on_refusal:
            raise ValueError("ambiguous='answer_then_search' searches on a refusal, so leave search_on_refusal=True.")
        keys = (self.must_name,) if isinstance(self.must_name, str) else tuple(self.must_name)
        object.__setattr__(self, "must_name", keys)

    @classmethod
    def strict(cls, hand_over: HandOver | None = None, **options: Any) -> Self:
        """Return a policy that answers only from evidence that was graded Correct, and searches no third party.

        A request for an overview, or a follow-up that means nothing alone, gets a clarifying question. Correct is still
        a grader's opinion, so calibrate the grader on your own cases.

        Args:
            hand_over: The function that is given each unanswered question. Without it, such a question is refused.
            **options: `must_name`, `holding_message`, `hand_over_timeout`, `combine` and `screen_local`.
        """
        allowed = {"must_name", "holding_message", "hand_over_timeout", "combine", "screen_local"}
        if loose := sorted(set(options) - allowed):
            raise TypeError(f"Policy.strict does not take {', '.join(loose)}; build a Policy(...) of your own instead.")
        choice: Choice = "search_then_refuse" if hand_over is None else "search_then_hand_over"
        return cls(
            ambiguous=choice,
            incorrect=choice,
            stale=choice,
            ungraded="refuse" if hand_over is None else "hand_over",
            vague="clarify",
            hand_over=hand_over,
            external=False,
            **options,
        )

    def searches(self, ruling: Ruling) -> bool:
        """Internal: whether a retrieval that is not Correct gets a search before any answer."""
        return _MEANINGS[self._choice(ruling)].searches == "first"

    def may_search_late(self, ruling: Ruling) -> bool:
        """Internal: whether anything may be searched once an answer shows the evidence to fail."""
        return _MEANINGS[self._choice(ruling)].searches != "never"

    @property
    def searches_for_stale(self) -> bool:
        """Internal: whether a current version of an out-of-date node may be searched for."""
        return _MEANINGS[self.stale].searches != "never"

    @property
    def answers_first(self) -> bool:
        """Internal: whether the generator gets Ambiguous nodes before anything is searched."""
        return self.ambiguous == "answer_then_search"

    def accepts_ambiguous(self, ruling: Ruling) -> bool:
        """Internal: whether evidence that is still Ambiguous after the search may be answered from."""
        return _MEANINGS[self._choice(ruling)].accepts_ambiguous and not self.wants_certainty

    @property
    def wants_certainty(self) -> bool:
        """Internal: whether Ambiguous evidence is never answered from."""
        return not _MEANINGS[self.ambiguous].accepts_ambiguous

    def action(self, refused: Correction) -> str:
        """Internal: what takes the place of a refusal, which is "clarify", "hand_over", or "" for nothing."""
        choice = self._choice(refused)
        if refused.passed_through:
            choice = self.vague
        elif refused.ungraded:
            choice = self.ungraded
        elif choice == "search" and refused.final_verdict is Verdict.AMBIGUOUS:
            choice = self.ambiguous
        return _MEANINGS[choice].action

    @property
    def hands_over_late(self) -> bool:
        """Internal: whether a refusal by the generator or the answer check goes to a person."""
        return "hand_over" in (_MEANINGS[self.ambiguous].action, _MEANINGS[self.incorrect].action)

    def _choice(self, ruled: Ruling | Correction) -> str:
        """A Correct retrieval needs a choice only once the generator has refused it, which makes it Incorrect."""
        if ruled.stale:
            return self.stale
        return self.ambiguous if ruled.verdict is Verdict.AMBIGUOUS else self.incorrect
