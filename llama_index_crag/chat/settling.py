"""Setting a turn's evidence against the kept facts, and saying what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index_crag.calls import Calls
from llama_index_crag.chat.contradictions import Clash, candidates, confirmed
from llama_index_crag.chat.facts import ANSWER, Fact, State, facts_in, without
from llama_index_crag.chat.witnesses import Witness, break_ties
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.record import Correction
from llama_index_crag.llm import LLMCaller

UNSETTLED = "The sources contradict each other, and no fallback broke the tie."


@dataclass(frozen=True)
class Settled:
    correction: Correction
    """Its evidence holds no strip that lost."""
    facts: tuple[Fact, ...]
    notices: tuple[str, ...]
    """What the answer must say, whatever the generator writes."""


async def settle(
    calls: Calls, loop: Loop, llm: LLMCaller | None, correction: Correction, kept: Sequence[Fact], now: float
) -> Settled:
    fresh = await calls.compute(facts_in, correction, now)
    clashes = await confirmed(calls, await calls.compute(candidates, kept, fresh, correction), llm)
    witnesses: dict[Clash, Witness] = {}
    if ties := [clash for clash in clashes if clash.old.state is not State.UNVERIFIED]:
        witnesses, correction = await break_ties(calls, loop, correction, ties)

    facts = {fact.key: fact for fact in kept}
    for fact in fresh:
        before = facts.get(fact.key)
        if before is None or before.state is State.UNVERIFIED or fact.state is before.state:
            facts[fact.key] = fact
        elif fact.state is State.VERIFIED:
            facts[fact.key] = replace(fact, state=before.state)

    notices, wrong = [], set()
    conflicted = {fact.key for fact in kept if fact.state is State.CONFLICTED}
    for clash in clashes:
        witness = witnesses.get(clash)
        if witness is None and clash in ties:
            facts |= {fact.key: replace(fact, state=State.CONFLICTED) for fact in (clash.old, clash.new)}
            notices.append(f"The sources disagree, and I could not settle it: {_says(clash.old)}; {_says(clash.new)}.")
            correction = replace(correction, warnings=tuple(dict.fromkeys((*correction.warnings, UNSETTLED))))
            continue
        winner, loser = (clash.old, clash.new) if witness and witness.winner == clash.old else (clash.new, clash.old)
        facts[winner.key] = replace(winner, state=State.VERIFIED, time=now)
        wrong.add(loser.key)
        told = loser is clash.old and clash.earlier and loser.key not in conflicted
        notices.append(_outcome(winner, loser, witness, told=told))
    remaining = tuple(fact for key, fact in facts.items() if key not in wrong)
    return Settled(without(correction, wrong) if wrong else correction, remaining, tuple(dict.fromkeys(notices)))


def _outcome(winner: Fact, loser: Fact, witness: Witness | None, *, told: bool) -> str:
    right = _says(winner) + (f", and {_line(witness.source)} confirms it." if witness else ".")
    if not told:
        return f"Although {_says(loser)}, {right}"
    if loser.source == ANSWER:
        return f"Correction: my earlier answer was wrong to say “{_line(loser.text)}”: {right}"
    fault = "was wrong" if witness else "was wrong or is out of date"
    basis = f"“{_line(loser.text)}” ({_line(loser.source)})"
    return f"Correction: my earlier answer {fault}. It rested on {basis}, but {right}"


def _says(fact: Fact) -> str:
    return f"{_line(fact.source)} says “{_line(fact.text)}”"


def _line(text: str) -> str:
    return " ".join(text.split())
