"""The content report: from a log to a page, and to a list of gaps for a spreadsheet."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, combinations, product
from pathlib import Path

from llama_index_crag.errors import import_extra
from llama_index_crag.monitoring.log import WithoutRepeats, read_log
from llama_index_crag.monitoring.pages import check_overwrite, check_page, share_chart, showable, write_template
from llama_index_crag.monitoring.tally import (
    GAP,
    KINDS,
    MOST_QUESTIONS,
    SPENDING,
    UNSURE,
    Tallies,
    Tally,
    Timeline,
    tally,
)
from llama_index_crag.monitoring.topics import Topic, TopicFinder
from llama_index_crag.monitoring.trends import rises
from llama_index_crag.runtime.files import replacing

HOW_TO_GET_TOPICS = "To get topics, log the questions: use Monitor(..., text=True), or crag ask --log-text."
_LONGEST_NAME = 100
_TENANTS_IN_AN_ERROR = 20
_GAP_COLUMNS = ("topic", "asked", "refused", "questions", "pages", "nearest_document")
_GAP_HEADERS = (",".join(_GAP_COLUMNS) + "\n", "topic,asked,refused,questions,pages\n")
"""Those of this release and of earlier ones."""
_QUESTIONS_IN_A_ROW = 10
# After a semicolon too: spreadsheets in much of Europe start a new cell there, whatever the quotes.
_FORMULA = re.compile(r"""(^|;)(?=[\s"\u200b-\u200f\ufeff]*+[=+\-@＝＋－＠])""")


@dataclass(frozen=True)
class Report:
    """What `write_report` found, over all the tenants that it covered.

    Attributes:
        requests: How many distinct records were read.
        topics: The topics of the gaps, which are the questions that the documents did not answer. The most asked topic
            comes first.
        warnings: A sentence for each kind of request whose share has lately risen beyond chance.
        without_text: How many gaps have no topic, because their question was not logged.
        skipped: How many lines were damaged, or held no record.
        counts: How many requests count as "covered", "unsure", "gap" and "stale".
        coverage: The share of requests that the documents cover, such as "76%". Unsure requests make it a range, such
            as "26% to 81%".
        unsure: The topics of the unsure requests.
        repeats: How many records were left out because they had been read before, as from a log and its copy.
        sampled_out: How many queries shadow mode did not draw for its sample. They are not among `requests`.
        dropped: How many queries shadow mode dropped because its queue was full. They are not among `requests`.
        stepped_down: How many requests got only a rough grade, because the local models were short of time.
        shed: How many requests got no grade for that reason.
    """

    requests: int
    topics: tuple[Topic, ...]
    warnings: tuple[str, ...]
    without_text: int
    skipped: int
    counts: Mapping[str, int] = field(default_factory=dict, hash=False)
    coverage: str = ""
    unsure: tuple[Topic, ...] = ()
    repeats: int = 0
    sampled_out: int = 0
    dropped: int = 0
    stepped_down: int = 0
    shed: int = 0


def write_report(
    log: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    csv: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    by_words: bool = False,
) -> Report:
    """Turn logs into one HTML page that shows the owner of the documents what they cover, and what to write next.

    The page loads nothing, so it opens offline and can be sent as an attachment. It needs the `cli` extra, which brings
    pygal (LGPL) for the charts. The returned `Report` holds the main results.

    Args:
        log: A log file or a list of them, as `read_log` takes them. A record that occurs twice counts once.
        out: The page to write. Its name ends in `.html` or `.htm`. An existing file is replaced only if it is empty, or
            a page that this package wrote.
        csv: A file for a spreadsheet. It lists every topic of the gaps, with up to ten of its questions, its web pages
            and its nearest document. Text that a spreadsheet could take for a formula gets a leading `'`. An existing
            file is replaced only if it is empty, or such a list. None writes no list.
        tenant: The only tenant to report on. Set it before you share a page: the page's own filter hides other tenants'
            questions, but they are still in the file. None reports on all.
        by_words: Whether to group questions by shared words, rather than by meaning with the English `LocalEmbedding`.
            That also happens if the model cannot be loaded.

    Raises:
        ValueError: If the logs hold no record to report on, or if an output would overwrite another kind of file.

    Each file is replaced whole or not at all. A new one can be read only by its owner, and an existing one keeps its
    permissions. Topics need the questions, which only `Monitor(..., text=True)` logs.

    **How requests are counted.** The generator reads the documents more closely than the grader does. So the outcome of
    a question decides where the log has one, and otherwise the verdict.

    | Request | Counts as |
    |---|---|
    | Answered from the documents, whatever its verdict | Covered |
    | Answered in part or from a fallback, or refused by the grader, the generator or the answer check | Gap |
    | Correct, with no outcome | Covered |
    | Ambiguous, with no outcome or refused by the policy | Unsure |
    | Incorrect, with no outcome or refused by the policy | Gap |
    | Only a stale node answers, and no deeper look found a fresh one | Stale |
    | Given only a rough grade under load, or given none and then neither answered nor refused | left out |
    | An overview, small talk, a follow-up, or a query that failed or was abandoned | left out |
    | Ungraded, with no outcome | left out |

    An unsure request may be covered or not, so the coverage is then a range. Expect a wide one from shadow mode and
    from a stock engine, where the outcome of an answer is not known. In older logs without outcomes, a refusal in spite
    of evidence counts as a gap. The documents may still hold the answer to a gap, if the retriever missed it or the
    generator refused wrongly. So read the nearest document before you write a new one.

    **Warnings.** The page warns if the share of gaps, of unsure or of stale requests has lately risen beyond chance. A
    rise of under two percentage points is ignored, and so is any rise while the covered share has not fallen. Each
    tenant is tested separately, so among many tenants expect an occasional false warning. A log of a few days, which
    has not yet seen a weekend, may give one too.

    **Load and sampling.** The page has a section on load only if some request queued behind another, waited 10 ms or
    more, was not fully graded, or had text that went unread. It gives the share of each, and the median, 95th
    percentile and maximum of the queue's depth and of the wait. If shadow mode left queries out, the page says what
    share of the traffic it saw. The other counts are not scaled up.

    **Long logs.** The logs are read once, in bounded memory. Finding repeats among millions of records takes a
    temporary file. The page says where its counts are estimates. Latencies are right to within 2%, and times are UTC.

    - Topics are formed from at most 1,500 distinct questions of the gaps and 500 unsure ones, and from 3,000 in all
      with the tenants' views. Beyond that, a weighted sample keeps the most asked. A topic's count stays right on
      average, but a rare topic may be missed. Questions are cut at 300 characters.
    - The page's filter lists the first 50 tenants in the log, and has one view for the rest.
    - The chart has at most 60 bars, whose periods widen from hours to days and weeks.
    - The page shows 25 topics of gaps, 25 stale documents and 10 unsure topics. The result holds all topics.
    """
    records = read_log(log)
    out, csv = Path(out).expanduser(), None if csv is None else Path(csv).expanduser()
    _check_paths(records.paths, [out] if csv is None else [out, csv])
    check_page(out)
    if csv is not None:
        check_overwrite(csv, _GAP_HEADERS, "a file that is no gap list")
    import_extra("pygal", "cli")
    distinct = WithoutRepeats(records)
    tallies = tally(distinct, tenant)
    everyone, skipped = tallies.everyone, tallies.unreadable + records.skipped
    if not everyone.requests:
        raise ValueError(_why_no_record(tenant, tallies.left_out))

    views = _views(tallies)
    questions = _sample_questions([view for _, view in views])
    finder = TopicFinder(questions, by_words=by_words)
    topics = [finder.topics_of(list(view.gaps.entries.values())) for _, view in views]
    unsure = [finder.topics_of(list(view.unsure.entries.values())) for _, view in views]
    title = "Content report" + (f" for {tenant}" if tenant else "")
    found: dict[str, object] = {"tallies": tallies, "views": views, "skipped": skipped, "repeats": distinct.repeats}
    found |= {"topics": topics, "unsure_topics": unsure, "by_words": finder.by_words}
    constants = {"GAP": GAP, "UNSURE": UNSURE, "SPENDING": SPENDING, "HOW_TO_GET_TOPICS": HOW_TO_GET_TOPICS}
    write_template(out, "report.html", title=title, rises=rises, coverage_chart=_coverage_chart, **found, **constants)
    if csv is not None:
        _write_gaps(csv, topics[0])
    warnings = tuple(map(str, rises(everyone.timeline)))
    counts = {name.lower(): count for name, count in zip(KINDS, everyone.kinds, strict=True)}
    return Report(
        requests=everyone.requests,
        topics=tuple(topics[0]),
        warnings=warnings,
        without_text=everyone.without_text,
        skipped=skipped,
        counts=counts,
        coverage=everyone.coverage,
        unsure=tuple(unsure[0]),
        repeats=distinct.repeats,
        sampled_out=everyone.sampled_out,
        dropped=everyone.dropped,
        stepped_down=everyone.load.stepped_down,
        shed=everyone.load.shed,
    )


def _check_paths(logs: list[Path], outputs: list[Path]) -> None:
    for one, other in [*product(logs, outputs), *combinations(outputs, 2)]:
        if one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other)):
            raise ValueError(f"Writing {other} would overwrite {one}. Choose another name.")


def _why_no_record(tenant: str | None, found: set[str]) -> str:
    if tenant is None or not found:
        return "The log holds no record. Give the JSON Lines log that a monitor wrote."
    names = [repr(name[:_LONGEST_NAME]) for name in sorted(found) if name]
    if not names:
        return f"The log holds no record of the tenant {tenant!r}, or of any other. Leave out --tenant."
    listed = ", ".join(names[:_TENANTS_IN_AN_ERROR]) + (" and more" if len(names) > _TENANTS_IN_AN_ERROR else "")
    return f"The log holds no record of the tenant {tenant!r}. Its tenants are {listed}."


def _views(tallies: Tallies) -> list[tuple[str, Tally]]:
    """The entries of the page's tenant filter."""
    views = [("All tenants", tallies.everyone)]
    if len(tallies.tenants) > 1:
        views += [(name[:_LONGEST_NAME] or "(no tenant)", own) for name, own in sorted(tallies.tenants.items())]
    if tallies.others.requests:
        views.append(("(other tenants)", tallies.others))
    return views


def _sample_questions(views: list[Tally]) -> list[str]:
    """List the views' questions, after shrinking them to twice MOST_QUESTIONS in all. The first view keeps most."""
    views[0].gaps.shrink(size := MOST_QUESTIONS)
    views[0].unsure.shrink(views[0].unsure.capacity)
    samples = [(view.gaps, view.unsure) for view in views]
    while True:
        questions = list(dict.fromkeys(entry.text for each in chain(*samples) for entry in each.entries.values()))
        if len(questions) <= 2 * MOST_QUESTIONS:
            return questions
        size = size * 3 // 4
        for sample in chain(*samples[1:]):
            sample.shrink(size)


def _coverage_chart(timeline: Timeline) -> str:
    periods = sorted(timeline.periods.items())
    shares = {name: [100 * counts[kind] / sum(counts) for _, counts in periods] for kind, name in enumerate(KINDS)}
    return share_chart([timeline.label(hour) for hour, _ in periods], shares)


def _write_gaps(path: Path, topics: Iterable[Topic]) -> None:
    with replacing(path, encoding="utf-8-sig") as file:  # Excel needs the BOM to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(_GAP_COLUMNS)
        for topic in topics:
            questions, pages = " | ".join(topic.questions[:_QUESTIONS_IN_A_ROW]), " ".join(topic.pages)
            cells = (topic.name, topic.count, topic.refused, questions, pages, topic.nearest_document)
            writer.writerow(map(_text_cell, cells))


def _text_cell(value: object) -> str:
    """The value, with an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", showable(str(value)))
