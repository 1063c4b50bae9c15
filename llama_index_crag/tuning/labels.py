"""Labels from people or an LLM: cases out of logged or handed-over questions, and their export for training a model."""

import hashlib
import heapq
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from llama_index.core.base.llms.base import BaseLLM

from llama_index_crag.correction.record import Correction
from llama_index_crag.errors import CragError, GradingError
from llama_index_crag.graders import Grade, Grader, LLMGrader
from llama_index_crag.graders.llm import TOGETHER
from llama_index_crag.graders.llm_prompt import Rubric, estimate_tokens, pack_into_calls
from llama_index_crag.monitoring.log import Record, WithoutRepeats, is_fully_graded
from llama_index_crag.runtime.calls import BLOCKING, run_blocking
from llama_index_crag.runtime.llm_caller import TIMEOUT, LLMCaller
from llama_index_crag.runtime.options import checked
from llama_index_crag.text.words import Span
from llama_index_crag.tuning.case_files import CaseSource, read_cases, write_cases, write_lines
from llama_index_crag.tuning.cases import Case, CasePassage, Sample
from llama_index_crag.tuning.identity import models_of

MARK = "answers_question"
"""The key in a passage's metadata that says that it was marked as answering the question."""
_AT_ONCE = 4
_GIVE_UP_AFTER = 12
"""Questions in a row to which the LLM gave no label."""
_logger = logging.getLogger(__name__)


class NoTextError(CragError):
    """A log holds no question together with its passages."""


class Labels:
    """A JSON Lines file of cases, saved at every change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.cases = read_cases(path) if path.exists() and path.read_bytes().strip() else []

    def put(self, *cases: Case) -> None:
        ids = {case.id for case in cases}
        self.save([*(other for other in self.cases if other.id not in ids), *cases])

    def remove(self, id_: str) -> None:
        self.save([case for case in self.cases if case.id != id_])

    def save(self, cases: list[Case]) -> None:
        write_cases(cases, self._path)
        self.cases = cases


@contextmanager
def open_labels(path: Path) -> Iterator[Labels]:
    """The file's cases, which no other command can change until the block ends."""
    with ExitStack() as holding:
        try:
            holding.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
        except Timeout:
            raise CragError(f"Another crag command is writing to {path}. Close it, or name another file.") from None
        yield Labels(path)


def queue(records: Iterable[Record], labelled: Iterable[Case], count: int, *, review: bool = False) -> list[Case]:
    """The next `count` cases to label, not yet answerable. The log is read once, and only these are held.

    The random order is a hash of each record's id, so it ignores the grades and is the same on every run. It includes
    cases labelled in review, with their label and `sample="review"`: without them the sample would be too easy.
    """
    known = {case.id: case for case in labelled}
    done = {id_ for id_, case in known.items() if review or case.sample == "random"}
    waiting = (record for record in _with_text(WithoutRepeats(records)) if str(record["id"]) not in done)
    chosen = heapq.nsmallest(
        count, waiting, key=lambda record: (_margin(record) if review else 0, _random_rank(record))
    )
    cases = {str(record["id"]): _logged_case(record, "review" if review else "random") for record in chosen}
    return [known.get(id_, case) for id_, case in cases.items()]


def labelled(case: Case, answerable: bool, marked: Collection[int] = ()) -> Case:
    """The case with its label, and with the passages at the `marked` positions noted as answering it."""
    passages = tuple(
        replace(passage, metadata={**passage.metadata, MARK: True}) if at in marked else passage
        for at, passage in enumerate(case.passages)
    )
    return replace(case, answerable=answerable, passages=passages)


@dataclass(frozen=True)
class Cost:
    """What labelling will take if no call is retried. The tokens are estimates."""

    calls: int
    prompt_tokens: int
    completion_tokens: int


class ModelLabelling:
    """Has an LLM label those cases of a sample that `labels` lacks. A label that is there already is never changed.

    The LLM is asked what `LLMGrader` asks it. Cases with the same question and passages share one label.
    """

    def __init__(self, llm: BaseLLM, sample: Sequence[Case], labels: Labels) -> None:
        self._caller = LLMCaller(llm, TIMEOUT)
        self._grader = LLMGrader(self._caller)
        (self.model,) = models_of(self._grader)
        self._sample = sample
        self._labels = labels
        self._saving = threading.Lock()
        self.problem = ""
        """Why the last question that got no label got none."""

    @property
    def unlabelled(self) -> list[Case]:
        """Those that no run has reached come first, so that questions which always fail cannot hold them up."""
        known = {case.id for case in self._labels.cases}
        reached = max((at for at, case in enumerate(self._sample) if case.id in known), default=0)
        return [case for case in (*self._sample[reached:], *self._sample[:reached]) if case.id not in known]

    def cost(self) -> Cost:
        limits = run_blocking(self._caller.limits(BLOCKING))
        rubric = Rubric()
        calls = []
        for case, *_ in self._groups_to_ask():
            with suppress(GradingError):  # A question that overflows the context is never sent.
                batches = pack_into_calls(case.question, case.nodes(), limits, rubric)
                calls += [estimate_tokens(case.question, batch, rubric) for batch in batches]
        return Cost(len(calls), sum(prompt for prompt, _ in calls), sum(reply for _, reply in calls))

    def run(self, progress: Callable[[int, int], None]) -> None:
        """Save each label as it arrives. `progress` is called while no call is under way, so it may raise to stop."""
        self._save_free_labels()
        groups = self._groups_to_ask()
        misses = 0
        for start in range(0, len(groups), _AT_ONCE):
            progress(start, len(groups))
            if misses >= _GIVE_UP_AFTER:
                raise CragError(
                    f"Stopped after {misses} questions in a row got no label: {self.problem.rstrip('.')}. "
                    "Mend that, and run the same command to go on."
                )
            works = [partial(self._ask, group) for group in groups[start : start + _AT_ONCE]]
            for saved in run_blocking(BLOCKING.gather(works, _AT_ONCE)):
                misses = 0 if saved else misses + 1

    def _labelled_before(self) -> dict[object, Case]:
        return {_content_of(case): case for case in self._labels.cases if _is_label_of(case, self.model)}

    def _groups_to_ask(self) -> list[list[Case]]:
        groups: dict[object, list[Case]] = {}
        for case in self.unlabelled:
            groups.setdefault(_content_of(case), []).append(case)
        before = self._labelled_before()
        return [group for content, group in groups.items() if content not in before]

    def _save_free_labels(self) -> None:
        """Repeats get the label that was paid for, and a reviewed case joins the random sample when it is drawn."""
        before = self._labelled_before()
        drawn = {case.id for case in self._sample if case.sample == "random"}
        free = [_copy_label(before[_content_of(case)], case) for case in self.unlabelled if _content_of(case) in before]
        reviewed = (case for case in self._labels.cases if case.sample == "review")
        free += [replace(case, sample="random") for case in reviewed if case.id in drawn]
        if free:
            self._labels.put(*free)

    async def _ask(self, alike: Sequence[Case]) -> bool:
        """Ask the LLM, and return whether the cases got a label. They get no "no" while any passage is ungraded."""
        case = alike[0]
        grades = self._grader.grade(case.question, case.nodes())
        answering = {
            at: grade for at, grade in enumerate(grades) if (grade.score or 0) >= self._grader.thresholds.correct
        }
        unread = [grade for grade in grades if grade.score is None]
        if unread and not answering:
            self.problem = unread[0].reason
            return False
        case = replace(_with_evidence(case, answering), labelled_by="model", recorded={self.model: bool(answering)})
        with self._saving:
            self._labels.put(*(_copy_label(case, each) for each in alike))
        return True


def warn_of_own_labels(cases: Sequence[Case], grader: Grader) -> None:
    """An LLM agrees with itself, so a grader that asks the LLM which gave the labels looks better than it is."""
    for model in dict.fromkeys(models_of(grader)):
        if count := sum(_is_label_of(case, model) for case in cases):
            _logger.warning(
                "%s labelled %d of these cases and also grades them, so its own mistakes do not show. "
                "Use the local grader (--grader local), or label with another model.",
                model,
                count,
            )


@checked
def reviewed_case(correction: Correction, *, answerable: bool, answers: str | Iterable[str] = ()) -> Case:
    """Turn a person's verdict on a handed-over question into a case, with the retrieved passages untrimmed.

    The case has `sample="review"`, because a handed-over question is not a random one. `calibrate` may refit weights on
    it, but rests no bound on it.

    Args:
        correction: The correction that your `hand_over` function was given, or that `correct` returned.
        answerable: Whether the retrieved passages answer the question, however old they are.
        answers: Accepted short answers, if the person gave any.

    Raises:
        ValueError: If the correction was read from a response, which does not carry the original passages.
    """
    if len(correction.originals) < len(correction.grades):
        raise ValueError(
            "This correction came out of a response, which does not carry the original passages. "
            "Keep the one that the hand_over function was given."
        )
    pairs = zip(correction.grades, correction.originals, strict=False)
    return Case(
        id=correction.id,
        question=correction.question,
        answerable=answerable,
        passages=tuple(CasePassage(grade.title, original.text) for grade, original in pairs),
        answers=(answers,) if isinstance(answers, str) else tuple(answers),
        metadata={"tenant": correction.tenant} if correction.tenant else {},
        labelled_by="user",
        sample="review",
    )


def export_pairs(cases: CaseSource, path: str | os.PathLike[str]) -> int:
    """Write training data for a cross-encoder of your own, and return the number of pairs.

    Each line is a JSON object with `query`, `passage` and `label`, as the `CrossEncoderTrainer` of
    sentence-transformers takes them. A passage is left out if its label does not follow from its case.

    Args:
        cases: Anything that `read_cases` takes. Each case must have its passages.
        path: The JSON Lines file to write. It is replaced if it exists, and a new one can be read only by its owner.

    Raises:
        ValueError: If no passage has a label of its own.
    """
    labels: dict[tuple[str, str], bool] = {}
    for case in read_cases(cases):
        for passage, answers in _passage_labels(case):
            # As LocalGrader shows a passage to its cross-encoder.
            pair = case.question, f"{passage.title}. {passage.text}" if passage.title else passage.text
            labels[pair] = labels.get(pair, False) or answers
    if not labels:
        raise ValueError("No passage has a label of its own. Mark the passages that answer, as crag label lets you.")
    write_lines(({"query": q, "passage": p, "label": float(label)} for (q, p), label in labels.items()), path)
    return len(labels)


def _with_text(records: Iterable[Record]) -> Iterator[Record]:
    """The records of finished, fully graded queries that hold a question and its passages. Raises if there is none."""
    total = failed = overloaded = usable = 0
    for record in records:
        total += 1
        if record.get("failure"):
            failed += 1
            continue
        if not is_fully_graded(record):
            overloaded += 1
            continue
        grades = record.get("grades") or ()
        whole = all(isinstance(grade.get("text"), str) for grade in grades) and any(g["text"] for g in grades)
        if whole and "id" in record and str(record.get("question") or "").strip():
            usable += 1
            yield record
    if failed and failed == total:
        raise NoTextError(f"All of the log's {total} queries failed or were abandoned. Log some that finish.")
    if overloaded and overloaded + failed == total:
        raise NoTextError(
            f"None of the log's {total} queries was fully graded: under load, {overloaded} were stepped down or shed. "
            "Log some at a quieter time, or with a longer Limits(deadline=...)."
        )
    if not usable:
        raise NoTextError(
            f"None of the log's {total} records holds a question with its passages. Text is logged only if you ask "
            "for it: pass monitor=Monitor(path, text=True), or use crag ask --log FILE --log-text."
        )


def _random_rank(record: Record) -> bytes:
    return hashlib.sha256(ascii(record["id"]).encode()).digest()


def _margin(record: Record) -> float:
    """How far the best grade is from the nearer threshold."""
    best = max(grade.get("score") or 0 for grade in record["grades"])
    return min(float(abs(best - threshold)) for threshold in (record.get("thresholds") or {"": 0.5}).values())


def _logged_case(record: Record, sample: Sample) -> Case:
    passages = tuple(
        CasePassage(grade.get("title") or "", grade["text"], kept=_kept_spans(grade)) for grade in record["grades"]
    )
    return Case(
        id=str(record["id"]),
        question=record["question"],
        answerable=False,
        passages=passages,
        metadata={"tenant": record["tenant"]} if record.get("tenant") else {},
        labelled_by="user",
        sample=sample,
    )


def _kept_spans(grade: Record) -> tuple[Span, ...]:
    """Empty for a log without them, or one whose text a sink has shortened or redacted since."""
    spans = grade.get("kept_spans") if grade.get("size") == len(grade["text"]) else None
    return tuple(sorted((start, end) for start, end in spans or ()))


def _content_of(case: Case) -> object:
    return case.question, tuple((passage.title, passage.text) for passage in case.passages)


def _is_label_of(case: Case, model: str) -> bool:
    return case.labelled_by == "model" and case.recorded.get(model) == case.answerable


def _copy_label(source: Case, target: Case) -> Case:
    return replace(source, id=target.id, metadata=target.metadata, sample=target.sample)


def _with_evidence(case: Case, answering: dict[int, Grade]) -> Case:
    """The case with the label that these grades give. The strips that the LLM needed become its evidence.

    Where several passages answer, those of the best one are enough. A bare yes names no strips, and so marks nothing.
    """
    if not answering or not all(grade.picks for grade in answering.values()):
        return labelled(case, bool(answering))
    together = [at for at, grade in answering.items() if TOGETHER in grade.signals]
    needed = together or [max(answering, key=lambda at: answering[at].score or 0)]
    passages = tuple(
        replace(passage, evidence=tuple(answering[at].picks or ())) if at in needed else passage
        for at, passage in enumerate(case.passages)
    )
    return labelled(replace(case, passages=passages), True, answering)


def _passage_labels(case: Case) -> Iterator[tuple[CasePassage, bool]]:
    if not case.answerable or len(case.passages) == 1:
        yield from ((passage, case.answerable) for passage in case.passages)
    elif any(map(_is_marked, case.passages)):
        for passage in case.passages:
            doubtful = any(answer.casefold() in passage.text.casefold() for answer in case.answers)
            if _is_marked(passage) or not doubtful:
                yield passage, _is_marked(passage)


def _is_marked(passage: CasePassage) -> bool:
    return bool(passage.evidence or passage.metadata.get(MARK))
