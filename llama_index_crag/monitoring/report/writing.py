"""From a log to the report's files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

from llama_index_crag.extras import require
from llama_index_crag.monitoring.log import read_log
from llama_index_crag.monitoring.report.page import check_page, write_views
from llama_index_crag.monitoring.report.sections import Section, Text
from llama_index_crag.monitoring.report.spreadsheet import check_gaps, write_gaps
from llama_index_crag.monitoring.report.tally import MOST_QUESTIONS, MOST_TENANTS, Tallies, Tally, tally
from llama_index_crag.monitoring.report.topics import Topic, Topics
from llama_index_crag.monitoring.report.view import view, warnings_of

_LONGEST_NAME = 100
_NAMED = 20
"""Tenants that an error lists."""


@dataclass(frozen=True)
class Report:
    requests: int
    topics: tuple[Topic, ...]
    warnings: tuple[str, ...]
    without_text: int
    """Unanswered requests whose question was not logged."""
    skipped: int
    """Lines that were torn, or no record."""


def write_report(
    log: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    csv: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    by_words: bool = False,
) -> Report:
    """Write the page to `out`, and the gap list to `csv`. With `tenant`, the files hold nothing of any other."""
    records = read_log(log)
    out, csv = Path(out).expanduser(), None if csv is None else Path(csv).expanduser()
    _check_paths(records.paths, [out] if csv is None else [out, csv])
    check_page(out)
    if csv is not None:
        check_gaps(csv)
    require("pygal", "cli")
    tallies = tally(records, tenant)
    everyone, skipped = tallies.everyone, tallies.unreadable + records.skipped
    if not everyone.requests:
        raise ValueError(_no_record(tenant, tallies.left_out))

    views = _views(tallies)
    _limit_questions([own for _, own in views])
    grouping = Topics(_questions([own for _, own in views]), by_words=by_words)
    topics = [grouping.of(list(own.gaps.entries.values())) for _, own in views]
    pages: list[tuple[str, list[Section]]] = [
        (name, [*view(own, found, grouping.by_words)]) for (name, own), found in zip(views, topics, strict=True)
    ]
    if tallies.others.requests:
        note = f"The filter names the log's first {MOST_TENANTS} tenants. For another, use crag report --tenant."
        pages[-1][1].insert(0, Text(note))
    if skipped:
        pages[0][1].append(Text(f"Lines of the log that could not be read: {skipped:,}."))
    write_views(out, "Content report" + (f" for {tenant}" if tenant else ""), "Tenant", pages)
    if csv is not None:
        write_gaps(csv, topics[0])
    return Report(everyone.requests, tuple(topics[0]), tuple(warnings_of(everyone)), everyone.without_text, skipped)


def _check_paths(logs: list[Path], outputs: list[Path]) -> None:
    for one, other in [*product(logs, outputs), *combinations(outputs, 2)]:
        if one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other)):
            raise ValueError(f"Writing {other} would overwrite {one}. Choose another name.")


def _no_record(tenant: str | None, found: set[str]) -> str:
    if tenant is None or not found:
        return "The log holds no record. Give the JSON Lines log that a monitor wrote."
    names = [repr(name[:_LONGEST_NAME]) for name in sorted(found) if name]
    if not names:
        return f"The log holds no record of the tenant {tenant!r}, or of any other. Leave out --tenant."
    more = " and more" if len(names) > _NAMED else ""
    return f"The log holds no record of the tenant {tenant!r}. Its tenants are {', '.join(names[:_NAMED])}{more}."


def _views(tallies: Tallies) -> list[tuple[str, Tally]]:
    views = [("All tenants", tallies.everyone)]
    if len(tallies.tenants) > 1:
        views += [(name[:_LONGEST_NAME] or "(no tenant)", own) for name, own in sorted(tallies.tenants.items())]
    if tallies.others.requests:
        views.append(("(other tenants)", tallies.others))
    return views


def _questions(tallies: list[Tally]) -> list[str]:
    return list(dict.fromkeys(entry.text for own in tallies for entry in own.gaps.entries.values()))


def _limit_questions(tallies: list[Tally]) -> None:
    """Leave at most twice MOST_QUESTIONS to embed: the first view's share, and as much for the tenants together."""
    tallies[0].gaps.shrink(size := MOST_QUESTIONS)
    while len(_questions(tallies)) > 2 * MOST_QUESTIONS:
        size = size * 3 // 4
        for own in tallies[1:]:
            own.gaps.shrink(size)
