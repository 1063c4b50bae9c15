"""The content report: from a log to a page, and to a list of gaps for a spreadsheet."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path

from llama_index_crag.errors import import_extra
from llama_index_crag.monitoring.log import WithoutRepeats, read_log
from llama_index_crag.monitoring.pages import check_overwrite, check_page, share_chart, showable, write_template
from llama_index_crag.monitoring.tally import GAP, KINDS, SPENDING, UNSURE, Tallies, Tally, Timeline, quantile, tally
from llama_index_crag.monitoring.topics import Counted, Topic, TopicFinder, sample
from llama_index_crag.monitoring.trends import rises
from llama_index_crag.runtime.files import replacing

HOW_TO_GET_TOPICS = "To get topics, log the questions: use Monitor(..., text=True), or crag ask --log-text."
# Distinct questions to group into topics. Embedding and clustering them all would take too long.
_MOST_GAPS = 1500
_MOST_UNSURE = 500
_MOST_IN_ALL_VIEWS = 3000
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
        topics: The topics of the questions that the documents did not answer, the most asked first.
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

    The page opens offline. It needs the `cli` extra, and its topics need a log that was written with `text=True`. The
    manual's guide to monitoring says how requests are counted.

    Args:
        log: A log file or a list of them, as `read_log` takes them. A record that occurs twice counts once.
        out: The page to write. Its name ends in `.html` or `.htm`.
        csv: A file for a spreadsheet, which lists every topic of the gaps. None writes no list.
        tenant: The only tenant to report on. Set it before you share a page: the page's own filter hides other tenants'
            questions, but they are still in the file. None reports on all.
        by_words: Whether to group questions by shared words, rather than by meaning with the English `LocalEmbedding`.
            That also happens if the model cannot be loaded.

    Raises:
        ValueError: If the logs hold no record to report on, or if an output would overwrite another kind of file.
    """
    records = read_log(log)
    out = Path(out).expanduser()
    csv = None if csv is None else Path(csv).expanduser()
    _check_paths(records.paths, [out] if csv is None else [out, csv])
    check_page(out)
    if csv is not None:
        check_overwrite(csv, _GAP_HEADERS, "a file that is no gap list")
    import_extra("pygal", "cli")
    distinct = WithoutRepeats(records)
    tallies = tally(distinct, tenant)
    everyone = tallies.everyone
    skipped = tallies.unreadable + records.skipped
    if not everyone.requests:
        raise ValueError(_why_no_record(tenant, tallies.left_out))

    views = _views(tallies)
    by_words = _find_topics(views, by_words=by_words)
    write_template(
        out,
        "report.html",
        title=f"Content report for {tenant}" if tenant else "Content report",
        tallies=tallies,
        views=views,
        skipped=skipped,
        repeats=distinct.repeats,
        by_words=by_words,
        **_TEMPLATE_NAMES,
    )
    if csv is not None:
        _write_gaps(csv, views[0].gap_topics)
    counts = {name.lower(): count for name, count in zip(KINDS, everyone.kinds, strict=True)}
    return Report(
        requests=everyone.requests,
        topics=tuple(views[0].gap_topics),
        warnings=tuple(map(str, rises(everyone.timeline))),
        without_text=everyone.without_text,
        skipped=skipped,
        counts=counts,
        coverage=everyone.coverage,
        unsure=tuple(views[0].unsure_topics),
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
    listed = ", ".join(names[:_TENANTS_IN_AN_ERROR])
    if len(names) > _TENANTS_IN_AN_ERROR:
        listed += " and more"
    return f"The log holds no record of the tenant {tenant!r}. Its tenants are {listed}."


@dataclass
class _View:
    """An entry of the page's tenant filter, with the questions that its topics are formed from."""

    name: str
    tally: Tally
    gaps: list[Counted] = field(default_factory=list)
    unsure: list[Counted] = field(default_factory=list)
    gap_topics: list[Topic] = field(default_factory=list)
    unsure_topics: list[Topic] = field(default_factory=list)


def _views(tallies: Tallies) -> list[_View]:
    views = [_View("All tenants", tallies.everyone)]
    if len(tallies.tenants) > 1:
        views += [_View(name[:_LONGEST_NAME] or "(no tenant)", own) for name, own in sorted(tallies.tenants.items())]
    if tallies.others.requests:
        views.append(_View("(other tenants)", tallies.others))
    return views


def _find_topics(views: list[_View], *, by_words: bool) -> bool:
    """Give each view its topics, and return whether they were grouped by words."""
    everyone, *tenants = views
    everyone.gaps = sample(everyone.tally.gaps, _MOST_GAPS)
    everyone.unsure = sample(everyone.tally.unsure, _MOST_UNSURE)
    size = _MOST_GAPS
    while True:  # The tenants' samples shrink until all fit.
        for view in tenants:
            view.gaps = sample(view.tally.gaps, size)
            view.unsure = sample(view.tally.unsure, size)
        texts = dict.fromkeys(question.text for view in views for question in view.gaps + view.unsure)
        if len(texts) <= _MOST_IN_ALL_VIEWS:
            break
        size = size * 3 // 4
    finder = TopicFinder(list(texts), by_words=by_words)
    for view in views:
        view.gap_topics = finder.topics_of(view.gaps)
        view.unsure_topics = finder.topics_of(view.unsure)
    return finder.by_words


def _coverage_chart(timeline: Timeline) -> str:
    periods = sorted(timeline.periods.items())
    shares = {name: [100 * counts[kind] / sum(counts) for _, counts in periods] for kind, name in enumerate(KINDS)}
    return share_chart([timeline.label(hour) for hour, _ in periods], shares)


_TEMPLATE_NAMES = {
    "GAP": GAP,
    "UNSURE": UNSURE,
    "SPENDING": SPENDING,
    "HOW_TO_GET_TOPICS": HOW_TO_GET_TOPICS,
    "rises": rises,
    "quantile": quantile,
    "coverage_chart": _coverage_chart,
}


def _write_gaps(path: Path, topics: Iterable[Topic]) -> None:
    with replacing(path, encoding="utf-8-sig") as file:  # Excel needs the BOM to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(_GAP_COLUMNS)
        for topic in topics:
            questions = " | ".join(topic.questions[:_QUESTIONS_IN_A_ROW])
            cells = (topic.name, topic.count, topic.refused, questions, " ".join(topic.pages), topic.nearest_document)
            writer.writerow(map(_text_cell, cells))


def _text_cell(value: object) -> str:
    """The value, with an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", showable(str(value)))
