"""Groups of cases on which verdicts are wrong more often than chance explains."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from urllib.parse import urlsplit

import numpy as np

from llama_index_crag.tuning.cases import Case
from llama_index_crag.tuning.evaluation import chance
from llama_index_crag.tuning.evaluation.figures import percent
from llama_index_crag.tuning.evaluation.runs import Run
from llama_index_crag.words import content_words

SMALLEST = 5
_FEW_VALUES = 6


@dataclass(frozen=True)
class Group:
    """`right` is the percentage of right verdicts; `expected` that of any cases with the same mix of labels."""

    by: str
    value: str
    cases: int
    right: float
    expected: float
    p_value: float
    """Adjusted for all the groups tested."""
    flagged: bool


def groups_of(runs: Sequence[Run]) -> tuple[Group, ...]:
    """Each group is tested within labels, so that one is not flagged only for holding more of the harder label."""
    totals, errors = _counts(runs), _counts([run for run in runs if not run.right])
    rows, p_values = [], []
    for by, value, members in _groups(runs):
        strata = [stratum for stratum in zip(totals, errors, _counts(members), strict=True) if stratum[0]]
        wrong = sum(not run.right for run in members)
        expected = sum(drawn * faults / total for total, faults, drawn in strata)
        rows.append((by, value, len(members), percent(1 - wrong / len(members)), percent(1 - expected / len(members))))
        p_values.append(chance.excess(strata, wrong))
    return tuple(Group(*row, p, p < chance.LEVEL) for row, p in zip(rows, chance.holm(p_values), strict=True))


def _counts(runs: Sequence[Run]) -> tuple[int, int]:
    answerable = sum(run.case.answerable for run in runs)
    return answerable, len(runs) - answerable


def _groups(runs: Sequence[Run]) -> Iterator[tuple[str, str, list[Run]]]:
    columns: dict[str, list[tuple[object, Run]]] = defaultdict(list)
    for run in runs:
        for by, value in _traits(run.case).items():
            for item in dict.fromkeys(map(str, value)) if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str | int | float) and item != "":
                    columns[by].append((item, run))
    for by, column in columns.items():
        groups: dict[str, list[Run]] = defaultdict(list)
        for name, (_, run) in zip(_names([value for value, _ in column]), column, strict=True):
            groups[name].append(run)
        yield from ((by, name, group) for name, group in sorted(groups.items()) if SMALLEST <= len(group) < len(runs))


def _names(values: Sequence[object]) -> list[str]:
    """Many different numbers go into thirds."""
    try:
        numbers = [float(str(value)) for value in values]
    except ValueError:
        numbers = []
    if len(set(numbers)) <= _FEW_VALUES or not all(map(math.isfinite, numbers)):
        return list(map(str, values))
    low, high = np.quantile(numbers, [1 / 3, 2 / 3], method="lower")
    names = f"low (to {low:g})", f"middle ({low:g} to {high:g})", f"high (over {high:g})"
    return [names[int(number > low) + int(number > high)] for number in numbers]


def _traits(case: Case) -> dict[str, object]:
    traits: dict[str, object] = {}
    if case.passages:
        asked, first = set(content_words(case.question)), case.passages[0].metadata
        shared = max(len(asked.intersection(content_words(passage.text))) for passage in case.passages)
        traits["passage length"] = round(fmean(len(passage.text) for passage in case.passages))
        traits["keyword overlap"] = round(shared / len(asked), 2) if asked else None
        traits["origin"] = first.get("origin") or first.get("file_name") or _host(first.get("url"))
        traits |= {key: value for key, value in first.items() if key not in ("origin", "file_name", "url")}
    # `pair` only ties a generated case to its twin.
    own = {key: value for key, value in case.metadata.items() if key != "pair"}
    return traits | {"labelled by": case.labelled_by} | own


def _host(url: object) -> str | None:
    try:
        return urlsplit(str(url or "")).hostname
    except ValueError:
        return None
