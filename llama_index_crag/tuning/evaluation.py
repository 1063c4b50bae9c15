"""Evaluating a grader or corrector on labelled cases, comparing several, and laying out the results."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
from llama_index.core.base.llms.base import BaseLLM
from pydantic import TypeAdapter

from llama_index_crag.errors import GradingError
from llama_index_crag.graders import CachedGrader, Grader
from llama_index_crag.graders.cascade import SECOND_FAILED
from llama_index_crag.monitoring.pages import LineChart, Section, Table, Text
from llama_index_crag.postprocessor import CorrectivePostprocessor
from llama_index_crag.runtime.options import checked
from llama_index_crag.tuning.cases import CaseSource, read_cases
from llama_index_crag.tuning.diagnostics import (
    AnswerQuality,
    Group,
    Stability,
    compare_answers,
    measure_groups,
    measure_stability,
)
from llama_index_crag.tuning.figures import (
    MEANINGS,
    CurvePoint,
    Figure,
    Mistake,
    confusion,
    measure_figures,
    trade_off,
    worst_mistakes,
)
from llama_index_crag.tuning.labels import warn_of_own_labels
from llama_index_crag.tuning.statistics import LEVEL, holm, mcnemar, paired_gains, paired_intervals
from llama_index_crag.tuning.trials import Trial, default_keep, keeping, progress, try_case
from llama_index_crag.verdict import Thresholds, Verdict

FORMAT = 1
Keep = str | os.PathLike[str] | Literal[False] | None
Contender = Grader | CorrectivePostprocessor


@dataclass(frozen=True)
class Evaluation:
    """How a grader did on labelled cases, as `evaluate` returns it.

    Attributes:
        grader: The name of the grader's class.
        cases: How many cases were evaluated.
        figures: Percentages with 95% intervals, or None where undefined. The manual's page on formats lists them.
        ms: The median time of one correction, in milliseconds.
        ungraded: How many cases could not be graded. They count as Ambiguous, as they would in use.
        passed_through: How many questions were read as seeking no fact. They count as Ambiguous too.
        reused: How many cases reused kept grades.
        model_labelled: How many cases a model labelled.
        warnings: The five most frequent warnings, each with the number of cases that had it.
        confusion: For "answerable" and "unanswerable", the number of cases with each verdict.
        mistakes: The worst wrong verdicts, and the cases that lost the most evidence in trimming.
        curve: The shares of answerable and unanswerable cases that each threshold would accept.
        groups: Every group of cases that was tested for being a blind spot.
        stability: A row for each change that was tried, if that was asked for.
        answers: With a generator, a row for each way of answering, on all cases and on those of each verdict.
        runs: Each case with its correction, in order.
    """

    grader: str
    cases: int
    figures: Mapping[str, Figure | None]
    ms: int
    ungraded: int
    passed_through: int
    reused: int
    model_labelled: int
    warnings: Mapping[str, int]
    confusion: Mapping[str, Mapping[str, int]]
    mistakes: tuple[Mistake, ...] = field(repr=False)
    curve: tuple[CurvePoint, ...] = field(repr=False)
    groups: tuple[Group, ...] = field(repr=False)
    stability: tuple[Stability, ...] = field(repr=False)
    answers: tuple[AnswerQuality, ...] = field(repr=False)
    runs: tuple[Trial, ...] = field(repr=False)

    @property
    def accuracy(self) -> float | None:
        """The balanced accuracy in percent, or None unless there are cases of both labels."""
        return self.value("accuracy")

    @property
    def auc(self) -> float | None:
        """The area under the ROC curve in percent, or None unless there are cases of both labels."""
        return self.value("auc")

    @property
    def blind_spots(self) -> tuple[Group, ...]:
        """The groups of cases, by length, metadata and the like, that have more wrong verdicts than chance explains."""
        return tuple(group for group in self.groups if group.flagged)

    def value(self, name: str) -> float | None:
        """Return the percentage with this name in `figures`, or None if the cases leave it undefined."""
        figure = self.figures[name]
        return None if figure is None else figure.value

    def to_dict(self) -> dict[str, Any]:
        """Return the results without `runs`, as values that JSON can hold. `crag eval --json` prints this."""
        stored = _EVALUATION_JSON.dump_python(self, mode="json", exclude={"figures", "runs"}, warnings=False)
        return {
            "format": FORMAT,
            "grader": self.grader,
            "cases": self.cases,
            **{name: self.value(name) for name in self.figures},
            "intervals": {name: [figure.low, figure.high] for name, figure in self.figures.items() if figure},
            **stored,
            "blind_spots": [group for group in stored["groups"] if group["flagged"]],
        }


_EVALUATION_JSON = TypeAdapter(Evaluation)


@checked
def evaluate(
    cases: CaseSource,
    *,
    grader: Grader | None = None,
    corrector: CorrectivePostprocessor | None = None,
    thresholds: Thresholds | None = None,
    generator: BaseLLM | None = None,
    stability: bool = False,
    paraphraser: BaseLLM | None = None,
    keep: Keep = None,
    mistakes: int = 10,
    seed: int = 0,
    show_progress: bool = False,
) -> Evaluation:
    """Put labelled cases through the correction, and measure the verdicts against the labels.

    Args:
        cases: Anything that `read_cases` takes. Each case must have its passages.
        grader: The grader to measure. None is `LocalGrader()`.
        corrector: A whole postprocessor to measure instead. Its fallback is really searched, unless a case has `web`.
        thresholds: Other thresholds by which to read the scores. A cascade's second grader keeps its own.
        generator: An LLM that answers each case with `answers`: plainly, with a search added, and after correction.
        stability: Whether to grade again with a typo, in lower and in upper case, and with the passages reversed.
        paraphraser: An LLM whose rewording of each question is graded too. Giving it turns on `stability`.
        keep: The SQLite file in which grades are kept, or False for none. None uses the cache folder, unless the grader
            holds a class of your own. To keep the grades of that, set its `version` whenever its code changes.
        mistakes: How many of the worst mistakes to list.
        seed: The seed for the typos.
        show_progress: Whether to show progress bars.

    Raises:
        GradingError: If no case could be graded, or most calls of a cascade's second grader failed.
    """
    if grader is not None and corrector is not None:
        raise ValueError("Pass grader= or corrector=, not both: a corrector has its own grader.")
    listed = read_cases(cases)
    if not listed:
        raise ValueError("There are no cases to evaluate.")
    if generator is not None and not any(case.answers for case in listed):
        raise ValueError("A generator is scored against accepted answers, and no case has any. Add `answers`.")
    corrector = corrector or CorrectivePostprocessor(grader)
    grader = corrector.grader
    warn_of_own_labels(listed, grader)
    if keep is None:
        keep = default_keep(grader)
    with keeping(grader, Path(keep) if keep else None) as kept:
        if thresholds is not None:
            # They are set on a wrapper, so that the user's grader is left unchanged.
            kept = CachedGrader(grader) if kept is grader else kept
            kept.thresholds = thresholds
        parts = replace(corrector.parts, grader=kept)
        trials = tuple(try_case(parts, case) for case in progress(listed, "Correcting", show_progress))
        _check_graded(trials)
        shaken: tuple[Stability, ...] = ()
        if stability or paraphraser is not None:
            shaken = measure_stability(parts, trials, paraphraser, seed=seed, show_progress=show_progress)
        answers = () if generator is None else compare_answers(parts, trials, generator, show_progress=show_progress)
    return Evaluation(
        grader=type(grader).__name__,
        cases=len(trials),
        figures=measure_figures(trials, has_fallback=bool(parts.sources)),
        ms=round(1000 * median(trial.seconds for trial in trials)),
        ungraded=sum(trial.correction.ungraded for trial in trials),
        passed_through=sum(trial.correction.passed_through for trial in trials),
        reused=sum(trial.correction.usage.grade_cache_hits > 0 for trial in trials),
        model_labelled=sum(case.labelled_by == "model" for case in listed),
        warnings=dict(Counter(warning for trial in trials for warning in trial.correction.warnings).most_common(5)),
        confusion=confusion(trials),
        mistakes=worst_mistakes(trials, max(mistakes, 0)),
        curve=trade_off(trials),
        groups=measure_groups(trials),
        stability=shaken,
        answers=answers,
        runs=trials,
    )


@dataclass(frozen=True)
class Difference:
    """How the grader `name` did against the `baseline`, on the same cases.

    Attributes:
        accuracy: Its gain in balanced accuracy, in percentage points. It is None unless there are cases of both labels.
        auc: Its gain in AUC, likewise.
        wins: How many cases only this grader got right. `losses` are those that only the baseline did.
        p_value: The probability of such a difference in accuracy by chance, adjusted for the number of graders.
        significant: Whether `p_value` is below 0.05.
    """

    name: str
    baseline: str
    accuracy: Figure | None
    auc: Figure | None
    wins: int
    losses: int
    p_value: float
    significant: bool = False


@dataclass(frozen=True)
class Comparison:
    """Several graders' results on the same cases, as `compare` returns them.

    Attributes:
        evaluations: Each grader's `Evaluation`, by name. The first is the baseline.
        differences: How each of the other graders did against the baseline.
    """

    evaluations: Mapping[str, Evaluation]
    differences: tuple[Difference, ...]

    @classmethod
    def of(cls, evaluations: Mapping[str, Evaluation], seed: int = 0) -> "Comparison":
        """Compare evaluations of the same cases with the first of them. `seed` is for the bootstrap intervals."""
        (baseline, first), *others = evaluations.items()
        rows = [_difference(name, baseline, first, other, seed) for name, other in others]
        adjusted = zip(rows, holm([row.p_value for row in rows]), strict=True)
        return cls(dict(evaluations), tuple(replace(r, p_value=p, significant=p < LEVEL) for r, p in adjusted))

    def to_dict(self) -> dict[str, Any]:
        """Return the evaluations and the differences as values that JSON can hold."""
        return {
            "format": FORMAT,
            "evaluations": {name: evaluation.to_dict() for name, evaluation in self.evaluations.items()},
            "differences": [asdict(difference) for difference in self.differences],
        }


@checked
def compare(
    cases: CaseSource,
    graders: Mapping[str, Contender] | Sequence[Contender],
    *,
    keep: Keep = None,
    seed: int = 0,
    show_progress: bool = False,
) -> Comparison:
    """Evaluate several graders on the same cases, and test whether each does better than the first.

    Args:
        cases: Anything that `read_cases` takes. Each case must have its passages.
        graders: Two or more graders or whole postprocessors, in a list or by name, as in `{"old": a, "new": b}`.
        keep: The SQLite file in which grades are kept, as for `evaluate`.
        seed: The seed for the bootstrap intervals.
        show_progress: Whether to show progress bars.
    """
    if not isinstance(graders, Mapping):
        graders = {f"{place}. {type(grader).__name__}": grader for place, grader in enumerate(graders, 1)}
    if len(graders) < 2:
        raise ValueError("compare needs two or more graders or correctors, as in {'old': grader, 'new': other}.")
    listed = read_cases(cases)
    evaluations = {}
    for name, given in graders.items():
        corrector = CorrectivePostprocessor(given) if isinstance(given, Grader) else given
        evaluations[name] = evaluate(listed, corrector=corrector, keep=keep, show_progress=show_progress)
    return Comparison.of(evaluations, seed)


def sections_of(result: Evaluation, comparison: Comparison | None = None) -> Iterator[Section]:
    """The results, for a page or a terminal."""
    yield Text(f"{result.cases} cases, {result.grader}, median {result.ms} ms. Kept grades reused for {result.reused}.")
    yield from (Text(caution, warning=True) for caution in cautions(result))
    figures = [(name, f.value, f"{f.low} to {f.high}", MEANINGS[name]) for name, f in result.figures.items() if f]
    yield Table(("figure", "percent", "95% interval", "meaning"), figures, "Figures")
    yield Table(("", *Verdict), [(label, *row.values()) for label, row in result.confusion.items()], "Verdicts")
    if comparison:
        shown = ("accuracy", "auc", "intact")
        graders = [
            (name, *(_cell(each.figures[figure]) for figure in shown), each.ungraded, each.ms)
            for name, each in comparison.evaluations.items()
        ]
        yield Table(("grader", *shown, "ungraded", "ms"), graders, "Graders")
        baseline = next(iter(comparison.evaluations))
        yield from _table(f"Points gained over {baseline}", comparison.differences, omit="baseline")
    if result.curve:
        yield _trade_off_chart(result, comparison)
    yield from _table("Answers (percent; costs per case)", result.answers)
    yield from _table("Blind spots (percent right, and expected)", result.blind_spots, omit="flagged")
    if not result.blind_spots:
        yield Text(f"None beyond chance, of {len(result.groups)} groups tested.", "Blind spots")
    yield from _table("Stability (percent that stay the same)", result.stability)
    yield from _table("Worst mistakes", result.mistakes, omit="passage")


def cautions(result: Evaluation) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if result.ungraded:
        yield f"Could not grade {result.ungraded} of {result.cases} cases. They count as Ambiguous."
    if result.passed_through:
        yield f"{result.passed_through} of {result.cases} questions seek no fact. They count as Ambiguous."
    if result.model_labelled:
        yield (
            f"{result.model_labelled} of {result.cases} cases are model-labelled: the figures hold for questions like "
            "these, against that model's labels, which may be wrong."
        )
    if result.accuracy is None:
        yield "Accuracy and AUC are undefined: they need both answerable and unanswerable cases."
    yield from (f"In {count} of {result.cases} cases: {warning}" for warning, count in result.warnings.items())


def _check_graded(trials: tuple[Trial, ...]) -> None:
    failed = [trial.correction for trial in trials if trial.correction.ungraded]
    if failed and all(grade.score is None for trial in trials for grade in trial.correction.grades):
        raise GradingError(f"No case could be graded, so there is nothing to measure. {' '.join(failed[0].warnings)}")
    # The figures would be the first grader's, under the cascade's name.
    stood = [w for trial in trials if not trial.settled for w in trial.correction.warnings if SECOND_FAILED in w]
    if len(stood) > sum(trial.settled for trial in trials):
        raise GradingError(f"Most calls of the second grader failed. Mend it and evaluate again. {stood[0]}")


def _difference(name: str, baseline: str, first: Evaluation, other: Evaluation, seed: int) -> Difference:
    if [trial.case for trial in first.runs] != [trial.case for trial in other.runs]:
        raise ValueError(f"{name} and {baseline} were evaluated on different cases, so they cannot be paired.")
    pairs = zip(first.runs, other.runs, strict=True)
    rows = np.array([(b.right - a.right, a.correction.confidence, b.correction.confidence) for a, b in pairs], float)
    answerable = np.array([trial.case.answerable for trial in first.runs])
    yes, no = rows[answerable], rows[~answerable]
    accuracy = auc = None
    if len(yes) and len(no):
        accuracy, auc = map(Figure.of, paired_gains(yes, no), paired_intervals(yes, no, seed))
    wins = int((rows[:, 0] > 0).sum())
    losses = int((rows[:, 0] < 0).sum())
    return Difference(name, baseline, accuracy, auc, wins, losses, p_value=mcnemar(yes[:, 0], no[:, 0]))


def _table(heading: str, records: Sequence[Any], omit: str = "") -> Iterator[Table]:
    """If there are any records, a table with a column for each field that one of them fills."""
    if records:
        filled = {name for record in records for name, value in vars(record).items() if value != ()}
        names = [name for name in vars(records[0]) if name in filled and name != omit]
        rows = [[_cell(getattr(record, name)) for name in names] for record in records]
        yield Table([name.replace("_", " ") for name in names], rows, heading)


def _cell(value: object) -> object:
    match value:
        case Figure():
            return f"{value.value} ({value.low} to {value.high})"
        case bool():
            return "yes" if value else "no"
        case float() if 0 < value < 1:
            return f"{value:.2g}"
        case tuple():
            return " … ".join(value)
    return "-" if value is None else value


def _trade_off_chart(result: Evaluation, comparison: Comparison | None) -> LineChart:
    evaluations = comparison.evaluations if comparison else {result.grader: result}
    series = {
        name: [(0.0, 0.0), *((p.unanswerable, p.answerable) for p in reversed(e.curve))]
        for name, e in evaluations.items()
    }
    judged_correct = {label: 100 * row["correct"] / sum(row.values()) for label, row in result.confusion.items()}
    series["as evaluated"] = [(judged_correct["unanswerable"], judged_correct["answerable"])]
    return LineChart("Unanswerable judged Correct, %", "Answerable judged Correct, %", series, "Trade-off")
