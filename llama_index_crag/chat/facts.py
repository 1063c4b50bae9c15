"""What a conversation has been told and by whom, and keeping those facts in a store."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial

from pydantic import PositiveInt, TypeAdapter

from llama_index_crag.chat.claims import claim_of
from llama_index_crag.correction.run import Graded, Run
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import title_of
from llama_index_crag.runtime.options import Seconds, checked
from llama_index_crag.runtime.scope import current_tenant
from llama_index_crag.stores.base import Clock, Store, digest, use_store
from llama_index_crag.stores.memory import MemoryStore
from llama_index_crag.strips import Passage, Refiner, score_by_overlap
from llama_index_crag.strips.passage import Kind, strips_touched
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Verdict

FORMAT = 1
_WAIT = 2.0
"""Seconds that a turn waits for its store."""
ANSWER = "the assistant"
"""The source of a claim that an answer made without evidence."""
LONGEST = 1000
"""Characters, of a fact or of its source's name."""


class State(StrEnum):
    """How far a conversation trusts a fact.

    Attributes:
        VERIFIED: It is a strip of a passage of your own that was current and graded Correct.
        UNVERIFIED: It is other evidence, such as a web page, an expired fact, or an answer's unsupported sentence.
        CONFLICTED: Another of your documents contradicts it.
    """

    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    CONFLICTED = "conflicted"


@dataclass(frozen=True)
class Fact:
    """A strip of evidence that a conversation keeps, to compare later evidence with.

    Attributes:
        text: The strip, word for word. It has at most 1,000 characters.
        source: The URL, file name, title or id of its node, or "the assistant" for an answer's unsupported sentence.
        time: When evidence last held it, in seconds since the epoch.
        confidence: The grade of its passage, from 0 to 1.
        state: How far it is trusted.
        about: Words that tell one product's "Price: 5" from another's.
    """

    text: str
    source: str
    time: float
    confidence: float
    state: State
    about: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[str, str]:
        return self.text, self.source


_FACTS_JSON = TypeAdapter(list[Fact])


def facts_in(run: Run, now: float) -> list[Fact]:
    """The evidence's strips that bear on the question. Only those of own, current, Correct text are verified."""
    facts = {}
    for graded in run.evidence.shown:
        if graded.verdict is Verdict.INCORRECT and run.final_verdict is not Verdict.INCORRECT:
            continue  # Trimming spared it, but the answer has better evidence to rest on.
        is_verified = graded.verdict is Verdict.CORRECT and not graded.stale and not graded.external
        about = _topic_of(graded, run.asked)
        for text in _strips_to_keep(run, graded):
            fact = Fact(
                text=text,
                source=source_of(graded),
                time=now,
                confidence=graded.grade.score or 0.0,
                state=State.VERIFIED if is_verified else State.UNVERIFIED,
                about=about,
            )
            facts[fact.key] = fact
    return list(facts.values())


def source_of(graded: Graded) -> str:
    original = graded.original
    return (original.url or original.file_name or title_of(graded.node) or graded.node.node_id)[:LONGEST]


def _topic_of(graded: Graded, question: str) -> tuple[str, ...]:
    """The question's words that a passage holds, and those of its title that it repeats."""
    titled = set(content_words(title_of(graded.node)))
    counts = Counter(content_words(graded.text))
    asked = {word for word in content_words(question) if word in titled or word in counts}
    return tuple(sorted(asked | {word for word in titled if counts[word] > 1}))


def _strips_to_keep(run: Run, graded: Graded) -> Iterator[str]:
    """Evidence comes in whole blocks, and a difference in what merely stands nearby is no conflict to report."""
    passage = Passage(graded.text, title_of(graded.node), verdict=Verdict.AMBIGUOUS)
    [bearing] = Refiner(unit="sentence").choose([passage], partial(score_by_overlap, run.asked))
    given = run.evidence.spans_of(graded)
    for at in sorted(strips_touched(passage, bearing.spans)):
        start, end = passage.strips[at]
        was_given = any(first <= start and end <= last for first, last in given)
        if was_given and end - start <= LONGEST and not _is_only_a_heading(passage, at):
            yield passage.body(at)


def _is_only_a_heading(passage: Passage, at: int) -> bool:
    """A marked heading or the title, unless it gives a value. Other short lines ("Contains sesame") may be facts."""
    body = passage.body(at)
    is_heading = passage.layout[at].kind is Kind.HEADING and (at == 0 or body[0] == "#" or body[-1] in "=-")
    return is_heading and not (claim_of(body).values or claim_of(body).negated)


@checked
@dataclass(frozen=True)
class FactKeeper:
    """Where conversations keep their facts, and for how long. One keeper may serve any number of conversations.

    If the store fails, or takes over 2 seconds, the turn is answered without the kept facts.

    Args:
        store: Any `Store`, such as `SQLiteStore(path)`. By default the facts are kept in this process.
        ttl: A fact becomes unverified this many seconds after evidence last held it.
        max_facts: How many facts a conversation keeps. The oldest go first.
        forget_after: A conversation's facts are deleted this many seconds after the last turn that saved them.
        clock: Gives the time in seconds since the epoch.
    """

    store: Store = field(default_factory=MemoryStore)
    ttl: Seconds = 3600
    max_facts: PositiveInt = 100
    forget_after: Seconds = 7 * 86400
    clock: Clock = field(default=time.time, repr=False)

    def key(self, conversation: str) -> str:
        """For the current tenant."""
        return f"facts:{FORMAT}:{digest(current_tenant(), conversation)}"

    async def load(self, calls: Calls, key: str) -> list[Fact]:
        facts = decode_facts(await use_store(calls, self.store, lambda: self.store.get(key), _WAIT))
        oldest = self.clock() - self.ttl
        return [fact if fact.time > oldest else replace(fact, state=State.UNVERIFIED) for fact in facts]

    async def save(self, calls: Calls, key: str, facts: Sequence[Fact]) -> None:
        entry = encode_facts(sorted(facts, key=lambda fact: fact.time)[-self.max_facts :])
        await use_store(calls, self.store, lambda: self.store.set(key, entry, self.forget_after, evictable=True), _WAIT)


def encode_facts(facts: Sequence[Fact]) -> str:
    return json.dumps({"format": FORMAT, "facts": _FACTS_JSON.dump_python(list(facts))})


def decode_facts(entry: str | None) -> list[Fact]:
    """A damaged entry, or one of another format, holds no facts."""
    try:
        data = json.loads(entry or "")
        return _FACTS_JSON.validate_python(data["facts"]) if data["format"] == FORMAT else []
    except (ValueError, TypeError, KeyError):
        return []
