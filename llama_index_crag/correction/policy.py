"""What to do where the algorithm leaves a choice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Literal, Self, get_args, get_origin

from llama_index_crag.correction.record import Correction, Judgement
from llama_index_crag.runtime.options import check_seconds
from llama_index_crag.verdict import Verdict

Choice = Literal[
    "search", "refuse", "clarify", "hand_over", "search_then_refuse", "search_then_clarify", "search_then_hand_over"
]
_ANSWERS_FROM_AMBIGUOUS = ("search", "answer_then_search")
HandOver = Callable[[str, Correction], object]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """When to search the fallback, and what to do when a question cannot be answered.

    `ambiguous`, `incorrect` and `stale` each take one of these choices:

    - `"search"` looks deeper, searches the fallback, and answers from whatever may help. In an engine, that includes
      nodes that only the local models judged Incorrect. With nothing left, it refuses.
    - `"refuse"`, `"clarify"` and `"hand_over"` search nothing. They refuse, ask the user a question back, or pass the
      question to a person.
    - `"search_then_refuse"`, `"search_then_clarify"` and `"search_then_hand_over"` search first, and answer only if the
      search finds Correct evidence.

    Args:
        ambiguous: What to do when the retrieved nodes are Ambiguous. It also takes `"answer_then_search"`, which is
            described below. Unless it is that or `"search"`, Ambiguous evidence is never answered from, even if it came
            from the search after an Incorrect verdict.
        incorrect: What to do when the retrieved nodes are Incorrect, or nothing was retrieved.
        stale: What to do when only out-of-date nodes answer. This searches `Freshness.source`, not the fallback.
        ungraded: What to do when no node is Correct and some could not be graded. `"pass"` passes those nodes on
            untrimmed, `"raise"` raises `GradingError`, and the other choices leave them out. If the grader failed
            altogether, no fallback is searched before the answer, as its results could not be graded either. If the
            cause lies in single nodes, such as an oversized one, the others keep their grades and the fallback is
            searched as for any Ambiguous verdict. With any choice but `"pass"`, a query that the local models have no
            time for counts as ungraded, instead of getting a rough grade.
        vague: What to do with a request that cannot be graded, such as "Summarise this" or "Tell me more". `"pass"`
            passes the nodes on untouched. With any other choice, small talk gets no nodes either, but it is not
            refused.
        hand_over: A sync or async `function(question, correction)` that tells a person. Give it if, and only if, one of
            the choices hands over. If it returns a string, that replaces `holding_message`.
        holding_message: What the user is told once `hand_over` has returned.
        hand_over_timeout: The seconds to wait for `hand_over`, or None to wait as long as it takes. `"auto"` is a fresh
            `Limits.deadline` if that is set. Otherwise it is 30 seconds for an async query, and None for a sync one.
            With a timeout, a sync query calls the function on a new thread. Pass None if the function uses something
            that is tied to the caller's thread, such as a SQLite connection.
        external: Whether sources that a third party runs may be searched, `Freshness.source` included. A plain function
            counts as a third party, unless you wrap it in `FunctionSource(..., external=False)`.
        must_name: A metadata key such as `"product"`, or a list of keys. A node is then Incorrect unless the question
            gives the node's value for that key in full. By default no names are compared.
        combine: Whether the verdict on the retrieved nodes follows their `"best"` grade or their `"mean"`. The mean
            loses a single answer among many weak nodes. Search results, and a cascade's choice to ask its second
            grader, always follow the best grade.
        trust_above: A retriever score. If any retrieved node scores above it, nothing is graded or trimmed, and the
            verdict is Correct with a confidence of 1. Search results are still graded. Do not use it with scores that
            are normalised for each query, such as Qdrant's hybrid ones, whose best is always high. None always grades.
        search_on_refusal: Whether this package's engines look deeper and search the sources that are left after a gap
            line or a refusal, and then answer again. After a Correct verdict, the choice for `incorrect` says whether
            to search, and whether Ambiguous results will do.
        screen_local: Whether to screen your own text as a third party's is, for an index of untrusted uploads. That can
            drop an honest sentence and so change what the rest means. If a retrieved node loses text, a policy that
            never answers from Ambiguous evidence, such as `Policy.strict`, therefore refuses.

    **Asking the generator first.** With `ambiguous="answer_then_search"` the generator gets the Ambiguous nodes first,
    and only a gap leads to the fallback. Choose it if your generator admits gaps reliably, and searches cost money or
    questions should stay private. A question that needs the fallback then costs a second call. The postprocessor never
    sees the answer, so in a stock engine this choice raises `ValueError` at the first query. `correct` and `retrieve`
    leave an Ambiguous verdict unsearched.

    **Clarifying and handing over.** Both set `refused`, `action` and `message` on the `Correction`. This package's
    engines give the message without calling the generator. In a stock engine, the postprocessor returns a notice node
    that asks the generator to repeat it. Neither happens in shadow mode, in an evaluation or for small talk.

    - The postprocessor's `llm` writes the clarifying question in one call. It sees the question, and the titles of up
      to three nodes that came close. Without an LLM or a usable reply, an English sentence offers those titles.
    - `hand_over` is called once. If it raises or times out, the user gets the plain refusal, `action` is empty, and
      `warnings` says why. At the timeout an async function is cancelled under `aquery`. Any other runs on, and may
      still reach a person.
    - If `ambiguous` or `incorrect` hands over, the engines also hand over a later refusal by the generator or the
      answer check. The function then gets the evidence and any `unsupported` sentences. A stream has already shown the
      refusal, so the holding message follows it. `synthesize` and a stock engine do not hand over such a refusal, and
      it never becomes a clarifying question. A query that raises is not handed over.

    **Similar names.** To a grader, a page on the coconut lentil dahl may well answer a question on the lentil dahl.
    `must_name` prevents that. Its rules know English, and in doubt they reject the node.

    - Letter case, accents, hyphens and plurals are ignored. `+`, `#` and other endings count, so "C++" does not name
      "C#", and "Plane" does not name "Plan".
    - A word before the name makes it another name: "the coconut lentil dahl" does not name "lentil dahl".
    - So does a word after it, unless the node's text has that word and no retrieved node has the longer name. "Does the
      dahl include nuts?" therefore rejects a page that never says "include".
    - A list in the metadata holds alternative names, such as `["dahl", "dal"]`.
    - A node without the key always passes, so set the key on every page.
    """

    ambiguous: Literal[Choice, "answer_then_search"] = "search"
    incorrect: Choice = "search"
    stale: Choice = "search"
    ungraded: Literal["pass", "refuse", "clarify", "hand_over", "raise"] = "pass"
    vague: Literal["pass", "refuse", "clarify", "hand_over"] = "pass"
    hand_over: HandOver | None = field(default=None, repr=False, hash=False)
    holding_message: str = "I cannot answer this reliably, so I have passed it to a person, who will follow up."
    hand_over_timeout: float | Literal["auto"] | None = "auto"
    external: bool = True
    must_name: str | Sequence[str] = ()
    combine: Literal["best", "mean"] = "best"
    trust_above: float | None = None
    search_on_refusal: bool = True
    screen_local: bool = False

    def __post_init__(self) -> None:
        for option in fields(self):
            value, allowed = getattr(self, option.name), get_args(option.type)
            if get_origin(option.type) is not Literal:
                continue
            if value not in allowed:
                raise ValueError(f"Policy({option.name}={value!r}) is not known; choose one of {allowed}.")
            if value.endswith("hand_over") and self.hand_over is None:
                raise ValueError(f"Policy({option.name}={value!r}) needs hand_over=, the function that tells a person.")
        if self.hand_over is not None and not callable(self.hand_over):
            raise TypeError("hand_over= takes a function of the question and the Correction.")
        if self.hand_over is not None and not any(choice.endswith("hand_over") for choice in self._choices):
            raise ValueError("hand_over= would never be called: choose it too, as in Policy(incorrect='hand_over').")
        if not isinstance(self.holding_message, str) or not self.holding_message.strip():
            raise ValueError("holding_message= must be the text to give after a hand-over.")
        if self.hand_over_timeout is not None and self.hand_over_timeout != "auto":
            check_seconds("hand_over_timeout", self.hand_over_timeout)
        for name in ("external", "search_on_refusal", "screen_local"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"Policy({name}={getattr(self, name)!r}) must be True or False.")
        if self.answers_first and not self.search_on_refusal:
            raise ValueError("ambiguous='answer_then_search' searches on a refusal, so leave search_on_refusal=True.")
        keys = tuple(self.must_name) if isinstance(self.must_name, list | tuple) else (self.must_name,)
        if not all(isinstance(key, str) and key for key in keys):
            raise ValueError(f"must_name= takes a metadata key, or a list of them; got {self.must_name!r}.")
        object.__setattr__(self, "must_name", keys)
        limit: object = self.trust_above
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit)):
            raise ValueError(f"Policy(trust_above={limit!r}) must be a retriever score, such as 0.9, or None.")

    @classmethod
    def strict(cls, hand_over: HandOver | None = None, **options: Any) -> Self:
        """Return a policy that answers only from evidence that was graded Correct.

        It searches your own sources, and none that a third party runs. Ambiguous, Incorrect, stale and ungraded nodes
        give no answer, even with `Freshness(on_failure="answer")`. A request for an overview, or a follow-up that means
        nothing alone, gets a clarifying question. A broad request, such as "Tell me about the dahl", is answered if a
        node is relevant to it. Correct is still a grader's opinion, so calibrate the grader on your own cases.

        Args:
            hand_over: The function that is given each unanswered question. Without it, such a question is refused.
            **options: `must_name`, `holding_message`, `hand_over_timeout`, `combine` and `screen_local`, as for
                `Policy`. Any other option raises `TypeError`.
        """
        allowed = {"must_name", "holding_message", "hand_over_timeout", "combine", "screen_local"}
        if loose := sorted(set(options) - allowed):
            raise TypeError(f"Policy.strict does not take {', '.join(loose)}; build a Policy(...) of your own instead.")
        end = "refuse" if hand_over is None else "hand_over"
        options |= dict.fromkeys(("ambiguous", "incorrect", "stale"), f"search_then_{end}") | {"ungraded": end}
        return cls(vague="clarify", hand_over=hand_over, external=False, **options)

    def searches(self, judgement: Judgement) -> bool:
        """Internal: whether a retrieval that is not Correct gets a search before any answer."""
        return self._choice(judgement).startswith("search")

    @property
    def answers_first(self) -> bool:
        """Internal: whether the generator gets Ambiguous nodes before anything is searched."""
        return self.ambiguous == "answer_then_search"

    def may_search_late(self, judgement: Judgement) -> bool:
        """Internal: whether the fallback may be searched once an answer shows the evidence to fail."""
        return "search" in self._choice(judgement)

    def accepts_ambiguous(self, judgement: Judgement) -> bool:
        """Internal: whether evidence that is still Ambiguous after the search may be answered from."""
        return self._choice(judgement) in _ANSWERS_FROM_AMBIGUOUS and not self.wants_certainty

    @property
    def wants_certainty(self) -> bool:
        """Internal: whether Ambiguous evidence is never answered from."""
        return self.ambiguous not in _ANSWERS_FROM_AMBIGUOUS

    def action(self, refused: Correction) -> str:
        """Internal: what takes the place of a refusal, which is "clarify", "hand_over", or "" for nothing."""
        choice = self.vague if refused.passed_through else self.ungraded if refused.ungraded else self._choice(refused)
        if choice == "search" and refused.final_verdict is Verdict.AMBIGUOUS:
            choice = self.ambiguous
        return next((action for action in ("clarify", "hand_over") if choice.endswith(action)), "")

    @property
    def hands_over_late(self) -> bool:
        """Internal: whether a refusal by the generator or the answer check goes to a person."""
        return self.ambiguous.endswith("hand_over") or self.incorrect.endswith("hand_over")

    def _choice(self, judged: Judgement | Correction) -> str:
        """A Correct retrieval needs a choice only once the generator has refused it, which makes it Incorrect."""
        return self.stale if judged.stale else self.ambiguous if judged.verdict is Verdict.AMBIGUOUS else self.incorrect

    @property
    def _choices(self) -> tuple[str, ...]:
        return self.ambiguous, self.incorrect, self.stale, self.ungraded, self.vague
