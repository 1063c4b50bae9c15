"""Measuring trials: the headline figures, the confusion table, the worst mistakes and the trade-off curve."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean

import numpy as np

from llama_index_crag.correction.record import KEY, LOCAL
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.tuning.statistics import Interval, auc, auc_interval, mean_of_shares, ratio_interval, wilson
from llama_index_crag.tuning.trials import Trial
from llama_index_crag.verdict import Verdict

MEANINGS = {
    "accuracy": "balanced accuracy of 'the verdict is Correct'",
    "auc": "how well confidence ranks answerable cases first",
    "false_correct": "unanswerable cases judged Correct",
    "discarded": "answerable cases judged Incorrect",
    "caught": "unanswerable cases judged Incorrect",
    "evidence": "marked spans that reach the generator",
    "intact": "answerable cases that keep all their marked spans",
    "size": "characters passed on",
    "found": "an accepted answer is in the final context",
    "searched": "cases that went to a fallback",
}
_EXCERPT = 300
_POINTS = 101


@dataclass(frozen=True)
class Figure:
    """A percentage, `value`, with its 95% interval from `low` to `high`."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, share: float, interval: Interval) -> "Figure":
        """Internal: the figure for a share from 0 to 1 and its interval."""
        return cls(percent(share), percent(interval[0]), percent(interval[1]))


@dataclass(frozen=True)
class Mistake:
    """A case that got the wrong `verdict`, or lost evidence in trimming.

    Attributes:
        reason: The grader's reason for the passage with the best grade.
        passage: The first 300 characters of that passage.
        lost_evidence: The start of each span of `evidence` that did not reach the generator, whatever the verdict.
    """

    id: str
    question: str
    answerable: bool
    verdict: Verdict
    confidence: float
    reason: str
    passage: str
    lost_evidence: tuple[str, ...] = ()


@dataclass(frozen=True)
class CurvePoint:
    """The percentages of `answerable` and `unanswerable` cases whose confidence is at least `threshold`."""

    threshold: float
    answerable: float
    unanswerable: float


def percent(share: float) -> float:
    return round(100 * share, 1)


def share(flags: Iterable[bool]) -> Figure | None:
    hits = list(flags)
    return Figure.of(fmean(hits), wilson(sum(hits), len(hits))) if hits else None


def has_answer(text: str, answers: Iterable[str]) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text, re.IGNORECASE) for answer in answers if answer)


def measure_figures(trials: Sequence[Trial], *, has_fallback: bool) -> dict[str, Figure | None]:
    """Each figure of `MEANINGS`; None where the cases leave it undefined."""
    yes, no = _by_label(trials)
    figures: dict[str, Figure | None] = dict.fromkeys(MEANINGS)
    if yes and no:
        rights = [[trial.right for trial in group] for group in (yes, no)]
        # The mean of the two rounded shares, so that it can be checked against them.
        accuracy = round(sum(percent(fmean(flags)) for flags in rights) / 2, 1)
        figures["accuracy"] = Figure(accuracy, *map(percent, mean_of_shares(*rights)))
        area = auc([trial.correction.confidence for trial in yes], [trial.correction.confidence for trial in no])
        figures["auc"] = Figure.of(area, auc_interval(area, len(yes), len(no)))
    figures["false_correct"] = share(trial.verdict is Verdict.CORRECT for trial in no)
    figures["discarded"] = share(trial.verdict is Verdict.INCORRECT for trial in yes)
    figures["caught"] = share(trial.verdict is Verdict.INCORRECT for trial in no)
    with_spans = [trial for trial in yes if any(passage.evidence for passage in trial.case.passages)]
    marked = [trial for trial in with_spans if trial.verdict is not Verdict.INCORRECT]
    figures["evidence"] = _ratio([(fmean(_evidence_kept(trial)), 1) for trial in marked])
    figures["intact"] = share(
        trial.verdict is not Verdict.INCORRECT and all(_evidence_kept(trial)) for trial in with_spans
    )
    recorded = any(trial.case.web is not None for trial in trials)
    figures["size"] = _ratio([_sizes(trial) for trial in (trials if recorded else marked)])
    if recorded or has_fallback:
        figures["searched"] = share(bool(trial.correction.hops) for trial in trials)
        contexts = [(" ".join(map(text_of, trial.correction.nodes)), trial.case.answers) for trial in trials]
        figures["found"] = share(has_answer(context, answers) for context, answers in contexts if answers)
    return figures


def confusion(trials: Sequence[Trial]) -> dict[str, dict[str, int]]:
    return {
        label: {verdict.value: sum(trial.verdict is verdict for trial in group) for verdict in Verdict}
        for label, group in zip(("answerable", "unanswerable"), _by_label(trials), strict=True)
    }


def worst_mistakes(trials: Sequence[Trial], count: int) -> tuple[Mistake, ...]:
    """In turns, the wrong verdicts furthest from their label, and the cases that lost the most evidence in trimming."""
    wrong = [trial for trial in trials if not trial.right]
    wrong.sort(key=lambda trial: -abs(trial.case.answerable - trial.correction.confidence))
    trimmed = [trial for trial in trials if trial.verdict is not Verdict.INCORRECT and _lost_evidence(trial)]
    trimmed.sort(key=lambda trial: fmean(_evidence_kept(trial)))
    in_turns = {id(trial): trial for trial in chain.from_iterable(zip_longest(wrong, trimmed)) if trial}
    return tuple(map(_mistake, list(in_turns.values())[:count]))


def trade_off(trials: Sequence[Trial]) -> tuple[CurvePoint, ...]:
    yes, no = (np.array([trial.correction.confidence for trial in group]) for group in _by_label(trials))
    if not len(yes) or not len(no):
        return ()
    cuts = np.unique(np.concatenate([yes, no]))
    cuts = cuts[np.linspace(0, len(cuts) - 1, min(len(cuts), _POINTS)).round().astype(int)]
    return tuple(CurvePoint(cut, percent(fmean(yes >= cut)), percent(fmean(no >= cut))) for cut in cuts.tolist())


def _by_label(trials: Sequence[Trial]) -> tuple[list[Trial], list[Trial]]:
    """The answerable trials, and the others."""
    yes = [trial for trial in trials if trial.case.answerable]
    no = [trial for trial in trials if not trial.case.answerable]
    return yes, no


def _ratio(pairs: Sequence[tuple[float, float]]) -> Figure | None:
    parts, wholes = [part for part, _ in pairs], [whole for _, whole in pairs]
    return Figure.of(sum(parts) / sum(wholes), ratio_interval(parts, wholes)) if sum(wholes) else None


def _sizes(trial: Trial) -> tuple[int, int]:
    """The characters passed on, and those on offer. A live search has no known size, so it counts in neither."""
    nodes = [n for n in trial.correction.nodes if trial.case.web is not None or n.metadata[KEY]["origin"] == LOCAL]
    on_offer = (*trial.case.passages, *(trial.case.web or ()))
    return sum(len(text_of(node)) for node in nodes), sum(len(passage.text) for passage in on_offer)


def _evidence_kept(trial: Trial) -> list[bool]:
    """For each marked span, whether at least half of it was passed on."""
    kept: dict[str, set[int]] = {}
    for node in trial.correction.nodes:
        if (note := node.metadata[KEY])["origin"] == LOCAL:
            kept[note["source_id"]] = {at for start, end in note["spans"] for at in range(start, end)}
    return [
        2 * sum(at in kept.get(node.node_id, ()) for at in range(start, end)) >= end - start
        for node, passage in zip(trial.case.nodes(), trial.case.passages, strict=True)
        for start, end in passage.evidence
    ]


def _lost_evidence(trial: Trial) -> tuple[str, ...]:
    if not trial.case.answerable:
        return ()
    texts = [passage.text[start:end][:_EXCERPT] for passage in trial.case.passages for start, end in passage.evidence]
    return tuple(text for text, kept in zip(texts, _evidence_kept(trial), strict=True) if not kept)


def _mistake(trial: Trial) -> Mistake:
    case, correction = trial.case, trial.correction
    best = max(correction.grades, key=lambda grade: grade.score or 0, default=None)
    texts = {node.node_id: node.text for node in case.nodes()}
    reason = best.reason if best else "nothing was retrieved"
    if correction.passed_through:
        reason = "the question was read as seeking no fact"
    return Mistake(
        id=case.id,
        question=case.question,
        answerable=case.answerable,
        verdict=trial.verdict,
        confidence=correction.confidence,
        reason=reason,
        passage=texts[best.source_id][:_EXCERPT] if best else "",
        lost_evidence=_lost_evidence(trial),
    )
