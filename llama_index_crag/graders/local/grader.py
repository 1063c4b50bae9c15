"""`LocalGrader`, and how it grades with a judge. This module's name is part of the version that calibrations hold."""

import os
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, Protocol, Self

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.scheduler import OutOfTimeError, scheduler, usable_cores
from llama_index_crag.encoder.spec import (
    CROSS_ENCODER,
    EMBEDDER,
    JUDGE,
    MULTILINGUAL_CROSS_ENCODER,
    READER,
    Head,
    ModelSpec,
    Precision,
    Provider,
)
from llama_index_crag.errors import ModelError
from llama_index_crag.graders.base import AT_ONCE, DOUBTED, Grade, Grader, Pair, ask_each, graders_within
from llama_index_crag.graders.echo import is_echo
from llama_index_crag.graders.local.makeshift import MOST_CHARACTERS, leave_unread, step_down, unread_grade
from llama_index_crag.graders.local.score import (
    NODE_NOT_ENGLISH,
    NOT_ENGLISH,
    Signals,
    Weights,
    adds_little,
    answer_span,
    is_beyond_the_models,
    is_rival,
    missing_names,
    reason_for,
    shipped_weights,
    strip_scores,
)
from llama_index_crag.graders.local.windows import (
    CutText,
    Funnel,
    Window,
    WindowScores,
    cut_into_windows,
    estimate_work,
    fold,
    was_cut_before,
)
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import metadata_lines, origin_of, text_of, title_of
from llama_index_crag.runtime.scope import Spending, current_scope, spend
from llama_index_crag.strips import Passage
from llama_index_crag.text.language import find_foreign, is_english_question
from llama_index_crag.text.question import parts_of, read_request
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Thresholds, Verdict

ModelName = str | os.PathLike[str]
OptionalModel = ModelName | Literal["auto"] | None
_Models = tuple[Model, Model | None, Model | None]
"""The cross-encoder, the embedder and the judge."""


class _Grading(Protocol):
    """A way to grade with local models, and the numbers that were fitted for it."""

    @property
    def weights(self) -> Weights: ...
    def load(self) -> object: ...
    def grade(self, question: str, nodes: Sequence[NodeWithScore], weights: Weights) -> list[Grade]: ...


class LocalGrader(Grader):
    """The default grader. It runs three small English models on the CPU, and needs no key, no LLM and no PyTorch.

    Each node is cut into *windows* of about 160 tokens. An *embedder* finds the windows that are about the same thing
    as the question. A *cross-encoder* scores how relevant those are. A *judge* then says whether the best two hold the
    answer. A node takes the score of its best window.

    By default a score of 0.4 is Correct, and one below 0.13 is Incorrect. Incorrect means "surely not here", so most
    nodes on the right subject are Ambiguous. The thresholds fit the default models only. With others, calibrate or pass
    `thresholds`.

    Args:
        cross_encoder: The model that scores relevance. The default is `cross-encoder/ms-marco-MiniLM-L6-v2`.
        reader: Leave this at `"auto"` for today's grader. Any other value, even None, selects the grader of the first
            release, which is described below. It cannot be combined with a judge.
        judge: A Flan-T5 of any size. `"auto"` is `google/flan-t5-base`, a download of 993 MB, and
            `google/flan-t5-small` has 310 MB. None uses no judge, which suits small machines, but is more easily fooled
            by a passage that is on the topic and lacks the answer.
        embedder: A sentence embedder that uses mean pooling and no prompt prefix. `"auto"` is
            `sentence-transformers/all-MiniLM-L6-v2`. With None, the cross-encoder reads every window.
        precision: Whether the weights are converted to `"int8"`, which is smaller and faster, or to `"float32"`.
        providers: ONNX Runtime's execution providers, each a name or `(name, options)`, such as
            `[("CUDAExecutionProvider", {"device_id": 0})]`. None uses the CPU. With another provider first, the weights
            are float32, and inputs still run one at a time. One that the installed runtime lacks raises `ValueError`,
            and if none starts, loading raises `ModelError`. Options may hold a key, so a pickle loses them; build the
            grader in each worker instead.
        thresholds: The scores at which the verdicts change. None uses those that were fitted for the chosen combination
            of models.

    **Rules.** A few rules overrule the models' score.

    - A node is never Correct if it has another year or labelled number ("season 9") in place of the question's, or if
      it has only headings. Nor is it if the judge says a clear no, did not read it, or is unsure of a node that repeats
      the question.
    - A node is never Incorrect if the cross-encoder finds it on the topic, or if the models cannot rule it out. They
      cannot do so for a request such as "extract all the dates", or for a node of a few foreign words. Nor can they for
      a question of up to three content words that counts records, points at "this contract", or has an acronym that the
      node spells out.
    - Otherwise, a node is always Incorrect if it only repeats the question, or is plainly off topic. That means a
      similarity below 0.2 and a relevance below -10.
    - A question of two to five parts, and at most 400 characters, is graded part by part. It is Correct only if every
      part is answered, and each part costs two more runs of the judge.
    - A broad request, such as "Compare A with B", is graded in the same way on its first eight subjects. The models
      know few categories: "contains mustard" does not match "allergens".

    **Signals.** `Grade.signals` holds the numbers behind a score. `similarity` is the embedder's cosine, and
    `relevance` and `judge` are the other two models' logits. `missing_names` is the share of the question's capitalised
    words that the node lacks. `words` counts the question's content words; above six, `judge` and `missing_names` count
    for proportionally less.

    **Large inputs.** One grading cuts at most 300,000 characters into windows, and embeds at most 100,000. Beyond that,
    the text that shares the fewest words with the question goes unread, and `Correction.load` counts it. A node with
    unread text is never Incorrect. That text is not passed on, unless the request is broad or the models could not have
    ruled it out. Of a very long question, the models read only the start and the end. Work that depends only on a
    node's text is remembered in at most 120 MB for each process, which all tenants share.

    **Other languages.** English models give meaningless scores on other languages. So unless the cross-encoder is
    multilingual, a question or node in another language is "could not grade". The test looks at the script, and at the
    function words of about twenty languages, in 600 characters of each text. Names, quoted titles, keywords, code and
    numbers count as English, and so may a short text in Latin letters. Use `LocalGrader.multilingual()` or an
    `LLMGrader` for other languages.

    **Other models.** Each model is downloaded and converted at first use, and loaded once for the whole process. All
    queries share one pool of threads, as many as the cores that the process may use, even in a container. The defaults
    are pinned to a revision. Name a model in one of these ways:

    - A Hugging Face name, `name@revision` or a folder, with `config.json`, `tokenizer.json` and one `model.safetensors`
      in float32, float16 or bfloat16. The architecture is BERT, RoBERTa, XLM-RoBERTa or ELECTRA, or Flan-T5 for the
      judge. Any other raises `ModelError` when it is loaded.
    - For all but the judge, an ONNX export of any architecture. That is a name or folder with `tokenizer.json` and
      `model.onnx` or `onnx/model.onnx`, or the path of an `.onnx` file with `tokenizer.json` beside it or one folder
      up. An export runs as it is, whatever `precision` says. It takes `input_ids`, and optionally `attention_mask` and
      `token_type_ids`. A cross-encoder gives `logits`, a reader `start_logits` and `end_logits`, and an embedder
      `last_hidden_state`. Without a `config.json` it must take 512 tokens.

    **The first release's grader** has an extractive reader and rules in place of the judge. It discards many more
    answers, above all paraphrases, and is kept unchanged so that its calibrations still hold.
    `LocalGrader(reader="deepset/tinyroberta-squad2")` builds it (that model is by deepset, CC BY 4.0, 328 MB). With
    another cross-encoder or reader it has no embedder, unless you name one. A score of 0.55 is Correct, and one below
    0.21 is Incorrect, or below 0.23 without a reader. A cascade asks its second grader about best scores from 0.3 to
    0.69, and about a rejected node that "may answer in other words".
    """

    unsure: tuple[float, float] = (0.1, 0.55)
    """The band of best scores in which a cascade asks its second grader.

    A cascade without a band of its own also asks about any lower score, unless the node is plainly off topic.
    """

    def __init__(
        self,
        cross_encoder: ModelName = CROSS_ENCODER,
        reader: OptionalModel = "auto",
        *,
        judge: OptionalModel = "auto",
        embedder: OptionalModel = "auto",
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
        thresholds: Thresholds | None = None,
    ) -> None:
        if reader != "auto" and judge not in ("auto", None):
            raise ValueError("reader= selects the grader of the first release, which has no judge. Give only one.")

        def spec(model: OptionalModel, head: Head, auto: str | None) -> ModelSpec | None:
            name = auto if model == "auto" else model
            return None if name is None else ModelSpec.of(name, head, precision, providers)

        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision, providers)
        has_default_pair = cross_encoder == CROSS_ENCODER and reader in ("auto", READER)
        released = spec(reader, "answer", READER), spec(embedder, "embedding", EMBEDDER if has_default_pair else None)
        # What the same arguments meant in the first release, if it took them.
        self._released_models = released if reader == judge == "auto" else None
        self.reader: ModelSpec | None = None
        self.embedder = spec(embedder, "embedding", EMBEDDER)
        self.judge = spec(judge, "judge", JUDGE)
        if reader == "auto":
            self._use(JudgeGrading(self.cross_encoder, self.embedder, self.judge))
        else:
            self._use_reader(*released)
        self.thresholds = thresholds or self.thresholds

    @classmethod
    def small(cls, **options: Any) -> Self:
        """Return the first release's grader with the cross-encoder alone.

        It discards most evidence for long messages and for questions about the user's own situation.
        `LocalGrader(judge=None)` loses fewer answers.

        Args:
            **options: Further arguments of `LocalGrader`, such as `thresholds`.
        """
        return cls(reader=None, **options)

    @classmethod
    def multilingual(cls, **options: Any) -> Self:
        """Return a grader for other languages than English.

        It is the first release's grader with `cross-encoder/mmarco-mMiniLMv2-L12-H384-v1` alone (Apache-2.0, 488 MB),
        and has the weights and thresholds of `small`.

        Args:
            **options: Further arguments of `LocalGrader`, such as `thresholds`.
        """
        return cls(MULTILINGUAL_CROSS_ENCODER, reader=None, **options)

    @property
    def models(self) -> list[ModelSpec]:
        """Internal: the models that this grader loads."""
        return [spec for spec in (self.cross_encoder, self.reader, self.embedder, self.judge) if spec]

    def warmup(self) -> None:
        """Download, convert and load the models now, so that the first query does not wait for that.

        Converted models are kept in your user cache folder, or in `CRAG_CACHE_DIR`. Once that is filled, nothing is
        downloaded or written, so it may be read-only and the Hugging Face cache may be deleted. Workers that start
        together convert a model only once. A model is converted again if its file is damaged or its folder has changed.
        A Hub model without a revision is never updated: name the new revision, or delete its entry. If the cache cannot
        be written, a warning is logged and the models are converted at each start.

        Without a warm-up, the first queries wait for the download, or until `Limits.deadline`. If a model fails to
        load, queries go on as "could not grade". The next attempt waits 30 seconds, and that wait doubles up to 15
        minutes. If the Hub is blocked, or silent for `HF_HUB_ETAG_TIMEOUT` (10 seconds), the download is retried in the
        background instead, with a wait that doubles from 5 seconds to 2 minutes. Exit does not wait for such a retry.
        This method always tries at once.

        A warning gives the size of each download before it starts. A download that stalls midway fails only after the
        retries of `huggingface_hub`. Raise `HF_HUB_ETAG_TIMEOUT` for a mirror that fetches a file before it answers; a
        first query then waits that long for a silent mirror too.

        Raises:
            ModelError: If a model cannot be downloaded, converted or loaded.
        """
        load_models(*self.models, retry=True)
        self._grading.load()

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: grade twice as many pairs at a time as there are cores, so that the models never stand idle."""
        return await ask_each(calls, self, pairs, max(AT_ONCE, 2 * usable_cores()))

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Return one `Grade` for each node, in the same order. The first call loads the models.

        If the models cannot meet `Limits.deadline`, the grades are *stepped down* to a rough kind. A node is then
        Correct if a stretch of it holds 60% of the question's words, and otherwise Ambiguous. It is Incorrect only if
        all the text was embedded before and lies far from the question. The first release's grader does not step down.

        Raises:
            ModelError: If a model cannot be loaded. During a query, that counts as "could not grade".
        """
        return self._grading.grade(question, nodes, replace(self.weights, scale=self.thresholds)) if nodes else []

    def decides(self, grade: Grade) -> bool:
        """Internal: only a subclass does, or a grader with thresholds of the user's."""
        return type(self) is not LocalGrader or self.thresholds != self._grading.weights.scale

    def as_first_released(self) -> Self:
        """Internal: the grader that the same arguments made in the first release, which a calibration may need."""
        if self._released_models is None:
            return self
        twin = copy(self)
        twin._use_reader(*self._released_models)
        if self.thresholds is not self._grading.weights.scale:  # The user chose them.
            twin.thresholds = self.thresholds
        return twin

    def _use_reader(self, reader: ModelSpec | None, embedder: ModelSpec | None) -> None:
        from llama_index_crag.graders.local.released.grading import ReaderGrading  # Loaded only on request.

        self.reader, self.embedder, self.judge, self._released_models = reader, embedder, None, None
        self._use(ReaderGrading(self.cross_encoder, reader, embedder))
        if self.unsure is LocalGrader.unsure:  # Neither a subclass nor the user chose it.
            self.unsure = ReaderGrading.unsure

    def _use(self, grading: _Grading) -> None:
        self._grading, self.weights, self.thresholds = grading, grading.weights, grading.weights.scale

    def _version_parts(self) -> object:
        return [model.fingerprint for model in load_models(*self.models)], dict(self.weights.values)

    def __repr__(self) -> str:
        name, third = ("judge", self.judge) if isinstance(self._grading, JudgeGrading) else ("reader", self.reader)
        third_source, embedder = (spec and spec.source for spec in (third, self.embedder))
        return f"LocalGrader({self.cross_encoder.source!r}, {name}={third_source!r}, embedder={embedder!r})"


def judge_within(grader: Grader) -> Model | None:
    """The judge of the first local grader in this one, if it has one that loads. No other model is ever fetched."""
    for each in graders_within(grader):
        if isinstance(each, LocalGrader) and each.judge:
            with suppress(ModelError):
                return load_models(each.judge)[0]
    return None


_MAX_SUBJECTS = 8
_FIRM_YES = 1.5
"""The judge's logit that a window needs to be Correct if it repeats the question, which fools the other models."""
_CLEAR_NO = -0.5
"""The judge's logit below which a window is never Correct. A page on another drug is as similar as the answer."""


@dataclass(frozen=True)
class _Finding:
    """A node's best window for one part of the question."""

    part: str
    reading: WindowScores
    signals: Signals
    score: float


class JudgeGrading:
    """Grades with a funnel of up to three models."""

    def __init__(self, cross_encoder: ModelSpec, embedder: ModelSpec | None, judge: ModelSpec | None) -> None:
        self._specs = cross_encoder, embedder, judge
        self.weights = shipped_weights(embedder=bool(embedder), judge=bool(judge))

    def load(self) -> _Models:
        return _loaded(*self._specs)

    def grade(self, question: str, nodes: Sequence[NodeWithScore], weights: Weights) -> list[Grade]:
        cross_encoder, embedder, judge = self.load()
        foreign = find_foreign(question, [text_of(node) for node in nodes])
        if any(foreign) and cross_encoder.multilingual:
            embedder, judge = (model if model and model.multilingual else None for model in (embedder, judge))
            weights = replace(shipped_weights(embedder=bool(embedder), judge=bool(judge)), scale=weights.scale)
            foreign = [False] * len(nodes)
        abstention = NODE_NOT_ENGLISH if any(foreign) and is_english_question(question) else NOT_ENGLISH
        grades = {i: abstention for i, is_foreign in enumerate(foreign) if is_foreign}
        readable = {i: node for i, node in enumerate(nodes) if i not in grades}
        if sum(len(text_of(node)) for node in readable.values()) > MOST_CHARACTERS:
            grades |= leave_unread(question, readable, weights.scale, cross_encoder.tokenizer)
            readable = {i: node for i, node in readable.items() if i not in grades}
        if readable:
            reading = _Reading(question, list(readable.values()), (cross_encoder, embedder, judge), weights)
            grades.update(zip(readable, reading.grades(), strict=True))
        return [grades[i] for i in range(len(nodes))]


@cache
def _loaded(cross_encoder: ModelSpec, embedder: ModelSpec | None, judge: ModelSpec | None) -> _Models:
    """All at once, so that no later question starts a download."""
    models = iter(load_models(*filter(None, (cross_encoder, embedder, judge))))
    return next(models), next(models) if embedder else None, next(models) if judge else None


class _Reading:
    """One question, and the nodes that the models are to read for it.

    The nodes are cut into windows only once it is their turn, so that a query which is turned away costs little.
    """

    def __init__(self, question: str, nodes: Sequence[NodeWithScore], models: _Models, weights: Weights) -> None:
        self._question, self._models, self._weights, self._tokenizer = question, models, weights, models[0].tokenizer
        self._passages = [Passage(text_of(n), title_of(n, for_llm=True), origin=origin_of(n)) for n in nodes]
        self._described = [
            (own, [*metadata_lines(node), *_lead_ins(own, self._passages)])
            for node, own in zip(nodes, self._passages, strict=True)
        ]
        subjects = read_request(question).subjects[:_MAX_SUBJECTS]
        self._parts, self._are_subjects = [fold(part) for part in subjects or parts_of(question)], bool(subjects)
        self._whole = fold(question) if len(self._parts) > 1 and not subjects and models[2] else ""
        self._wordings = list(dict.fromkeys([*self._parts, self._whole] if self._whole else self._parts))

    def grades(self) -> list[Grade]:
        _, embedder, judge = self._models
        sizes = [len(passage.text) for passage in self._passages]
        new = sum(len(own.text) for own, lines in self._described if not was_cut_before(own, lines, self._tokenizer))
        work = estimate_work(sizes, new, len(self._parts), bool(embedder), bool(judge))
        try:
            with scheduler().turn(self._models, work):
                return self._read_in_full()
        except OutOfTimeError:
            if current_scope().caller_has_left:
                raise
            is_far = not new and self._is_far_by_known_vectors()
            return step_down(self._parts, self._passages, self._weights.scale, is_far=is_far)

    @cached_property
    def _cuts(self) -> list[CutText]:
        return [cut_into_windows(passage, lines, self._tokenizer) for passage, lines in self._described]

    @cached_property
    def _echoes(self) -> set[int]:
        return {i for i, passage in enumerate(self._passages) if is_echo(self._question, passage.text)}

    @cached_property
    def _funnel(self) -> Funnel:
        windows = [Window(i, *w) for i, cut in enumerate(self._cuts) if i not in self._echoes for w in cut.windows]
        return Funnel(self._question, windows, *self._models)

    def _read_in_full(self) -> list[Grade]:
        if not self._funnel.windows:
            return self._grades_from([], [])
        self._funnel.embed(self._wordings)
        clues = list(map(self._clues, self._parts))
        readings = [self._read(*each) for each in zip(self._parts, clues, strict=True)]
        spend(Spending(unread_windows=len(self._funnel.unread)))
        return self._grades_from(readings, clues)

    def _is_far_by_known_vectors(self) -> bool:
        if not (self._funnel.windows and self._funnel.is_far_by_known_vectors(self._wordings)):
            return False
        return all(_models_can_rule_out(self._clues(part)) for part in self._parts)

    def _clues(self, part: str) -> list[Signals]:
        """What the rules see in each node."""
        partly_unread = {window.node for window in self._funnel.unread}
        return [
            {
                "rival": is_rival(part, cut.whole),
                "only_headings": all(map(passage.is_furniture, range(len(passage.strips)))),
                "missing_names": missing_names(part, cut.words),
                "beyond_models": is_beyond_the_models(self._question, part, passage.text, self._tokenizer),
                **({"partly_unread": True} if i in partly_unread else {}),
            }
            for i, (cut, passage) in enumerate(zip(self._cuts, self._passages, strict=True))
        ]

    def _read(self, part: str, clues: Sequence[Signals]) -> list[WindowScores]:
        rivals = {i for i, clue in enumerate(clues) if clue["rival"]}
        return self._funnel.read(
            part, rivals, whole=self._whole, is_subject=self._are_subjects, may_stop_early=_models_can_rule_out(clues)
        )

    def _grades_from(
        self, readings: Sequence[Sequence[WindowScores]], clues: Sequence[Sequence[Signals]]
    ) -> list[Grade]:
        """Both arguments have an entry for each part of the question."""
        passages, weights = self._passages, self._weights
        worth = [[0.0] * len(passage.strips) for passage in passages]
        by_part = []
        for part, read, found in zip(self._parts, readings, clues, strict=False):
            by_part.append(_best_of_each_node(part, read, found, weights))
            scores = strip_scores(part, read, passages, {i for i, clue in enumerate(found) if clue["beyond_models"]})
            worth = [list(map(max, old, new)) for old, new in zip(worth, scores, strict=True)]

        unanswered = [max(found.score for found in part.values()) < weights.scale.correct for part in by_part]
        grades = []
        for i, passage in enumerate(passages):
            # Word overlap decided what went unread, and says as little of such a node as the models do.
            is_kept_whole = any(found[i]["beyond_models"] and found[i].get("partly_unread") for found in clues)
            if is_kept_whole:
                worth[i] = [max(score, 0.5) for score in worth[i]]
            if findings := [part[i] for part in by_part if i in part]:
                best = max(findings, key=lambda found: found.score)
                grade = _grade_of(best, passage, weights, other_part_missing=len(by_part) > 1 and any(unanswered))
            elif self._cuts[i].windows and i not in self._echoes:
                grade = unread_grade(weights.scale, passage.text, is_kept=is_kept_whole)
            else:
                grade = Grade(0.0, "only repeats the question" if i in self._echoes else "no words")
            grades.append(replace(grade, strip_scores=tuple(worth[i])))
        return grades


def _models_can_rule_out(clues: Sequence[Signals]) -> bool:
    return not any(clue["beyond_models"] for clue in clues)


def _lead_ins(passage: Passage, passages: Sequence[Passage]) -> list[str]:
    """The node straight before this one, if it is a lone heading, question or caption."""
    return [other.text for other in passages if passage.follows(other) and len(other.strips) == 1]


def _best_of_each_node(
    part: str, readings: Sequence[WindowScores], clues: Sequence[Signals], weights: Weights
) -> dict[int, _Finding]:
    of_question = {"words": len(content_words(part)), "other_part_missing": False}
    margins = [reading.judge for reading in readings if reading.judge is not None]
    best: dict[int, _Finding] = {}
    for reading in readings:
        node, text, is_unjudged = reading.window.node, reading.window.text, bool(margins) and reading.judge is None
        known = {
            **of_question,
            **clues[node],
            "relevance": reading.relevance,
            "similarity": reading.similarity,
            # A window that the judge did not read is less promising than those that it did, so it does no better.
            "judge": min(0.0, *margins) if is_unjudged else reading.judge,
            "unjudged": is_unjudged,
            "on_topic": reading.is_on_topic,
            "off_topic": reading.is_off_topic,
            "echo": not is_unjudged and (reading.judge or 0.0) < _FIRM_YES and adds_little(part, text),
            "judged_no": (reading.judge or 0.0) < _CLEAR_NO,
        }
        signals = {name: float(value) for name, value in known.items() if value is not None}
        score = weights.score(signals)
        if node not in best or score > best[node].score:
            best[node] = _Finding(part, reading, signals, score)
    return best


def _grade_of(found: _Finding, passage: Passage, weights: Weights, *, other_part_missing: bool) -> Grade:
    signals = {**found.signals, "other_part_missing": float(other_part_missing)}
    score = weights.score(signals)
    verdict = weights.scale.verdict(score)
    # One word, such as an acronym, is too little to be sure of a topic.
    if verdict is Verdict.INCORRECT and not (signals["off_topic"] and signals["words"] > 1):
        signals[DOUBTED] = 1.0
    answer = answer_span(found.part, passage, found.reading) if verdict is Verdict.CORRECT else None
    return Grade(score, reason_for(verdict, signals), answer=answer, signals=signals)
