"""The sections that one tenant's view of the report, or everyone's, consists of."""

from collections.abc import Iterator, Sequence
from datetime import date

from llama_index_crag.monitoring.report.drift import rises
from llama_index_crag.monitoring.report.queries import CORRECT, KINDS, SPENDING
from llama_index_crag.monitoring.report.sections import Figures, Link, Section, ShareChart, Table, Text
from llama_index_crag.monitoring.report.tally import Tally
from llama_index_crag.monitoring.report.topics import Topic

_ROWS, _EXAMPLES, _BARS = 25, 3, 60
HOW_TO_GET_TOPICS = "To get topics, log the questions: use Monitor(..., text=True), or crag ask --log-text."


def view(tally: Tally, topics: Sequence[Topic], by_words: bool) -> Iterator[Section]:
    yield from _headline(tally)
    yield from _verdicts(tally)
    yield from _gaps(tally, topics, by_words)
    yield from _stale(tally)
    yield from _costs(tally)


def warnings_of(tally: Tally) -> list[str]:
    return [
        f"{rise.kind} has risen beyond chance: {rise.now:.0%} of the {rise.requests:,} graded requests since "
        f"{rise.since} UTC, against {rise.before:.0%} before."
        for rise in rises(tally.timeline)
    ]


def _headline(tally: Tally) -> Iterator[Section]:
    graded = sum(tally.kinds)
    notes = [f"{date.fromordinal(tally.first)} to {date.fromordinal(tally.last)}."]
    if graded < tally.requests:
        notes.append(
            f"Not graded: {tally.requests - graded:,}, such as summaries, small talk and failed queries. They are no "
            "gaps, and count in no verdict's share."
        )
    if tally.shadow:
        notes.append(f"In shadow mode: {tally.shadow:,}. For those, the page shows what would have happened.")
    yield Text(" ".join(notes))
    yield Figures(
        {
            "Requests": f"{tally.requests:,}",
            "Covered by documents": f"{tally.kinds[CORRECT] / graded:.0%}" if graded else "–",
            "Refused": f"{tally.refused / tally.requests:.0%}",
            "Fallback searches": f"{tally.searches:,}",
            "Median time added": f"{tally.seconds('', 0.5) * 1000:,.0f} ms",
        }
    )
    for warning in warnings_of(tally):
        yield Text(warning, warning=True)


def _verdicts(tally: Tally) -> Iterator[Section]:
    timeline = tally.timeline.within(_BARS)
    if periods := sorted(timeline.periods.items()):
        yield Text(
            "Correct: your documents answer. Ambiguous: they come close. Incorrect: they do not. Stale: only an "
            f"out-of-date one does. One bar for each {timeline.unit} that had requests.",
            "Verdicts over time",
        )
        yield ShareChart(
            [timeline.label(hour) for hour, _ in periods],
            {name: [100 * counts[kind] / sum(counts) for _, counts in periods] for kind, name in enumerate(KINDS)},
        )


def _gaps(tally: Tally, topics: Sequence[Topic], by_words: bool) -> Iterator[Section]:
    notes = []
    if topics:
        notes.append(f"Questions that your documents did not answer, grouped by {'words' if by_words else 'meaning'}.")
    if tally.gaps.sampled:
        notes.append(
            f"Counts are estimates, from a sample of {len(tally.gaps.entries):,} distinct questions that keeps the "
            "most asked."
        )
    if len(topics) > _ROWS:
        notes.append(f"These are the first {_ROWS} of {len(topics):,} topics; crag report --csv lists all.")
    if tally.without_text:
        notes.append(f"Unanswered, but logged without their text: {tally.without_text:,}. {HOW_TO_GET_TOPICS}")
    yield Text(" ".join(notes) or "No question went unanswered.", "What to write next")
    if topics:
        yield Table(
            ("Topic", "Asked", "Refused", "Most asked", "Web pages that answered"),
            [(t.name, t.count, t.refused, t.questions[:_EXAMPLES], [*map(Link, t.pages)]) for t in topics[:_ROWS]],
        )


def _stale(tally: Tally) -> Iterator[Section]:
    documents = sorted(tally.stale.entries.values(), key=lambda d: (-d.marked_weight, -d.weight, d.text))
    if not documents:
        yield Text("None was retrieved. Documents are checked only if a freshness rule is set.", "Stale documents")
        return
    yield Table(
        ("Document", "Retrieved", "With no fresh answer", "Why"),
        [(d.text, d.weight, round(d.marked_weight), list(d.details)[-1]) for d in documents[:_ROWS]],
        "Stale documents",
    )
    if len(documents) > _ROWS:
        yield Text(f"These are the first {_ROWS}." + (" Counts are estimates." if tally.stale.sampled else ""))


def _costs(tally: Tally) -> Iterator[Section]:
    yield Text("What correcting took. Retrieval and writing the answer are not included.", "Cost and latency")
    yield Table(
        ("Spent", "In all", "Per request"),
        [(name, total, total / tally.requests) for name, total in zip(SPENDING.values(), tally.spending, strict=True)],
    )
    yield Table(
        ("Stage", "Requests", "Median, ms", "95th percentile, ms"),
        [
            (name or "whole correction", steps.total(), *(round(tally.seconds(name, q) * 1000) for q in (0.5, 0.95)))
            for name, steps in tally.timings.items()
        ],
    )
