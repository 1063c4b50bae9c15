"""Labels from people or an LLM: cases out of logged or handed-over questions, and their export for training a model."""

import hashlib
import heapq
import logging
import os
import threading
from collections import Counter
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
from llama_index_crag.tuning.cases import Case, CasePassage, CaseSource, Sample, read_cases, write_cases, write_lines
from llama_index_crag.tuning.identity import models_of

MARK = "answers_question"  # the key in the metadata of a passage that was marked as answering
_AT_ONCE = 4
_GIVE_UP_AFTER = 12  # questions in a row that got no label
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
    """The next `count` cases to label, in a random order that is the same on every run.

    A random draw includes cases that were labelled in review, with their label: without them it would be too easy.
    """
    known = {case.id: case for case in labelled}
    done = {id_ for id_, case in known.items() if review or case.sample == "random"}
    waiting = (record for record in _with_text(WithoutRepeats(records)) if str(record["id"]) not in done)
    chosen = heapq.nsmallest(count, waiting, key=partial(_rank, review=review))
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
    """Has an `LLMGrader` label those cases of a sample that `labels` lacks. Cases that are alike share one label."""

    def __init__(self, llm: BaseLLM, sample: Sequence[Case], labels: Labels) -> None:
        self._caller = LLMCaller(llm, TIMEOUT)
        self._grader = LLMGrader(self._caller)
        (self.model,) = models_of(self._grader)
        self._sample = sample
        self._labels = labels
        self._saving = threading.Lock()
        self.problem = ""  # why the last question that got no label got none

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
        least = self._grader.thresholds.correct
        answering = {at: grade for at, grade in enumerate(grades) if (grade.score or 0) >= least}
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
    advice = "Use the local grader (--grader local), or label with another model."
    for model in dict.fromkeys(models_of(grader)):
        if count := sum(_is_label_of(case, model) for case in cases):
            problem = f"{model} labelled {count} of these cases and also grades them, so its own mistakes do not show."
            _logger.warning("%s %s", problem, advice)


@checked
def reviewed_case(correction: Correction, *, answerable: bool, answers: str | Iterable[str] = ()) -> Case:
    """Turn a person's verdict on a handed-over question into a case, with the retrieved passages untrimmed.

    The case has `sample="review"`, since it is not a random one, so `calibrate` rests no bound on it.

    Args:
        correction: What your `hand_over` function was given, or `correct` returned. One from a response will not do.
        answerable: Whether the retrieved passages answer the question, however old they are.
        answers: Accepted short answers, if the person gave any.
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

    Args:
        cases: Anything that `read_cases` takes. A passage is left out if its label does not follow from its case.
        path: The JSON Lines file to write, with `query`, `passage` and `label` for sentence-transformers.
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
    counts = Counter[str]()
    for record in records:
        texts = [grade.get("text") for grade in record.get("grades") or ()]
        if record.get("failure"):
            counts["failed or were abandoned"] += 1
        elif not is_fully_graded(record):
            counts["were stepped down or shed under load"] += 1
        elif None in texts or not any(texts) or not record.get("question") or "id" not in record:
            counts["lack text: pass monitor=Monitor(path, text=True), or use crag ask --log FILE --log-text"] += 1
        else:
            counts["usable"] += 1
            yield record
    if not counts["usable"]:
        reasons = "; ".join(f"{count} {reason}" for reason, count in counts.items())
        raise NoTextError(f"None of the log's queries can be labelled: {reasons or 'it is empty'}.")


def _rank(record: Record, review: bool) -> tuple[float, bytes]:
    """At random; but for a review, first by how far the best grade is from the nearer threshold."""
    best = max(grade.get("score") or 0 for grade in record["grades"])
    margin = min(abs(best - threshold) for threshold in (record.get("thresholds") or {"": 0.5}).values())
    return margin if review else 0, hashlib.sha256(ascii(record["id"]).encode()).digest()


def _logged_case(record: Record, sample: Sample) -> Case:
    passages = []
    for grade in record["grades"]:
        # The spans do not fit a text that a sink has shortened or redacted.
        spans = grade.get("kept_spans") if grade.get("size") == len(grade["text"]) else None
        kept = tuple(sorted((start, end) for start, end in spans or ()))
        passages.append(CasePassage(grade.get("title") or "", grade["text"], kept=kept))
    return Case(
        id=str(record["id"]),
        question=record["question"],
        answerable=False,
        passages=tuple(passages),
        metadata={"tenant": record["tenant"]} if record.get("tenant") else {},
        labelled_by="user",
        sample=sample,
    )


def _content_of(case: Case) -> object:
    return case.question, tuple((passage.title, passage.text) for passage in case.passages)


def _is_label_of(case: Case, model: str) -> bool:
    return case.labelled_by == "model" and case.recorded.get(model) == case.answerable


def _copy_label(source: Case, target: Case) -> Case:
    return replace(source, id=target.id, metadata=target.metadata, sample=target.sample)


def _with_evidence(case: Case, answering: dict[int, Grade]) -> Case:
    """The labelled case, with the strips that the LLM needed as its evidence. A bare yes marks nothing."""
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
    marks = [bool(passage.evidence or passage.metadata.get(MARK)) for passage in case.passages]
    for passage, is_marked in zip(case.passages, marks, strict=True):
        if not case.answerable or len(marks) == 1 or is_marked:
            yield passage, case.answerable
        elif any(marks) and not any(answer.casefold() in passage.text.casefold() for answer in case.answers):
            yield passage, False
