"""A correction as a short trace."""

from collections.abc import Iterator, Sequence

from llama_index_crag.correction.record import Correction, Hop, NodeGrade, Outcome
from llama_index_crag.request import RequestKind
from llama_index_crag.verdict import Thresholds, Verdict

_LABELS = {Verdict.CORRECT: "answers", Verdict.AMBIGUOUS: "may help", Verdict.INCORRECT: "irrelevant"}
_REQUESTS = {
    RequestKind.BROAD: "broad, so graded on relevance and trimmed lightly",
    RequestKind.OVERVIEW: "about the documents as a whole, so passed on untouched",
    RequestKind.SMALL_TALK: "small talk, so passed on untouched",
    RequestKind.FOLLOW_UP: "a follow-up that means nothing alone, so passed on untouched",
}
_ACTIONS = {"clarify": "asked a clarifying question", "hand_over": "handed over to a person"}
_OUTCOMES = {
    Outcome.FOUND: "found evidence",
    Outcome.IRRELEVANT: "every result was irrelevant",
    Outcome.UNGRADED: "could not grade the results",
    Outcome.NOTHING: "search found nothing",
    Outcome.FAILED: "search failed",
    Outcome.STALE: "what it found is out of date",
    Outcome.VETOED: "not sent: the privacy settings vetoed the query",
}


def explain(correction: Correction) -> str:
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in _lines(correction))


def _lines(c: Correction) -> Iterator[str]:
    yield f"Question: {_short(c.question, 200)}"
    if c.shadow:
        yield "Shadow mode: the nodes were passed on untouched. This is what would have happened with no fallback."
    if c.request in _REQUESTS:
        withheld = c.passed_through and c.grades and not _kept(c)
        yield "Request:  " + _REQUESTS[c.request].replace("passed on untouched", "withheld", 1 if withheld else 0)
    if not c.passed_through and c.trusted_above is None:
        yield from _grades(c.grades)
    yield f"Verdict:  {c.verdict.title()} ({_why(c)})"
    for hop in c.hops:
        yield from _hop(hop)
    every = [*c.grades, *(grade for hop in c.hops for grade in hop.grades)]
    kept, size = sum(g.kept for g in every), sum(g.size for g in every)
    yield f"Kept:     {_kept(c)} of {len(every)} nodes, {kept:,} of {size:,} characters"
    yield f"Final:    {c.final_verdict.title()}{', refused' if c.refused else ', on web text' if c.from_web else ''}"
    for sentence in c.unsupported:
        yield f"Check:    not supported by the evidence: {_short(sentence, 300)}"
    if c.action:
        yield f"Action:   {_ACTIONS.get(c.action, c.action)}: {_short(c.message, 300)}"
    for warning in c.warnings:
        yield f"Warning:  {warning}"
    if c.stages:
        yield "Time:     " + ", ".join(f"{stage.name} {1000 * stage.seconds:.0f} ms" for stage in c.stages)


def _grades(grades: Sequence[NodeGrade]) -> Iterator[str]:
    for g in grades:
        label = f"{g.score:.2f} {_LABELS[g.verdict]}" if g.verdict else "could not grade"
        name = f"{_short(g.title, 50)} [{g.source_id[:8]}]" if g.title else f"[{_short(g.source_id, 40)}]"
        reason = f": {_short(g.reason, 200)}" if g.reason else ""
        reason += f"; stale: {g.stale}" if g.stale else ""
        reason += "; dropped text addressed to the model" if g.dropped else ""
        yield f"  {label:<15} {name}{reason}" + (f" (kept {g.kept:,} of {g.size:,} characters)" if g.kept else "")


def _why(c: Correction) -> str:
    if not c.grades and not c.ungraded:
        return "nothing was retrieved"
    if c.passed_through:
        return "not graded"
    if c.trusted_above is not None:
        return f"not graded: a retriever score is above {c.trusted_above:g}"
    if c.stale:
        return "stale: only out-of-date nodes answer"
    if c.ungraded or c.thresholds is None:
        return "could not grade, so nothing was searched"
    score, low, high = _rounded(c.confidence, c.thresholds)
    crossed = {
        Verdict.CORRECT: f"at least the threshold {high}",
        Verdict.AMBIGUOUS: f"between the thresholds {low} and {high}",
        Verdict.INCORRECT: f"below the threshold {low}",
    }
    return f"{'mean ' if c.combine == 'mean' else ''}score {score} is {crossed[c.verdict]}"


def _rounded(score: float, thresholds: Thresholds) -> tuple[str, str, str]:
    """The score and both thresholds, with as few digits as still give the same verdict."""
    for digits in range(2, 18):
        shown = f"{score:.{digits}f}"
        low, high = (f"{limit:.{digits + 1}g}" for limit in (thresholds.incorrect, thresholds.correct))
        if Thresholds(float(high), float(low)).verdict(float(shown)) is thresholds.verdict(score):
            break
    return shown, low, high


def _hop(hop: Hop) -> Iterator[str]:
    facts = [
        hop.error,
        "from the cache" if hop.cached else "",
        f"attempts: {hop.attempts}" if hop.attempts > 1 else "",
        f"credits: {hop.credits:g}" if hop.credits else "",
        f"duplicates: {hop.duplicates}" if hop.duplicates else "",
    ]
    detail = f" ({'; '.join(filter(None, facts))})" if any(facts) else ""
    asked = f' for "{hop.query}"' if hop.query else ""
    yield f"Search:   {hop.source}{asked}: {_OUTCOMES[hop.outcome]}{detail}"
    yield from _grades(hop.grades)


def _short(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _kept(c: Correction) -> int:
    return sum(grade.kept > 0 for grade in c.grades) if c.shadow else len(c.nodes)
