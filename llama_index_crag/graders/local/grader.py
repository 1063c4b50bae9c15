"""`LocalGrader`, and how the models' readings of windows become the grades of nodes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.scheduler import OutOfTimeError, scheduler, usable_cores
from llama_index_crag.encoder.spec import (
    CROSS_ENCODER,
    EMBEDDER,
    JUDGE,
    MULTILINGUAL_CROSS_ENCODER,
    Head,
    ModelSpec,
    Precision,
    Provider,
)
from llama_index_crag.errors import ModelError
from llama_index_crag.graders.base import AT_ONCE, DOUBTED, RULES, Grade, Grader, Pair, ask_each, graders_within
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
    preset_name,
    reason_for,
    shipped_weights,
    strip_scores,
)
from llama_index_crag.graders.local.windows import (
    CutText,
    Funnel,
    Models,
    Window,
    WindowScores,
    cut_into_windows,
    estimate_work,
    fold,
    was_cut_before,
)
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import metadata_lines, origin_of, text_of, title_of
from llama_index_crag.runtime.options import checked
from llama_index_crag.runtime.scope import Spending, current_scope, spend
from llama_index_crag.strips import Passage
from llama_index_crag.text.language import find_foreign, is_english_question
from llama_index_crag.text.question import parts_of, read_request
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Thresholds, Verdict

ModelName = str | os.PathLike[str]
OptionalModel = ModelName | Literal["auto"] | None

_MAX_SUBJECTS = 8
_FIRM_YES = 1.5
"""The judge's logit that a window needs to be Correct if it repeats the question, which fools the other models."""
_CLEAR_NO = -0.5
"""The judge's logit below which a window is never Correct. A page on another drug is as similar as the answer."""


@checked
class LocalGrader(Grader):
    """The default grader. It runs three small English models on the CPU, and needs no key, no LLM and no PyTorch.

    Each node is cut into *windows* of about 160 tokens. An *embedder* finds the windows that are about the same thing
    as the question. A *cross-encoder* scores how relevant those are. A *judge* then says whether the best two hold the
    answer. A node takes the score of its best window. A few rules overrule the models, and `Grade.reason` names the one
    that applied. Text in another language is "could not grade"; see `multilingual`.

    Each model is a Hugging Face name, `name@revision`, a folder or an `.onnx` file. The guide to graders lists the
    architectures that can be read, the limits on large inputs, and the `Grade.signals`.

    Args:
        cross_encoder: The model that scores relevance. The default is `cross-encoder/ms-marco-MiniLM-L6-v2`.
        judge: A Flan-T5 of any size. `"auto"` is `google/flan-t5-base`, a download of 993 MB, and
            `google/flan-t5-small` has 310 MB. None uses no judge, which suits small machines, but is more easily fooled
            by a passage that is on the topic and lacks the answer.
        embedder: A sentence embedder that uses mean pooling and no prompt prefix. `"auto"` is
            `sentence-transformers/all-MiniLM-L6-v2`. With None, the cross-encoder reads every window.
        precision: Whether the weights are converted to `"int8"`, which is smaller and faster, or to `"float32"`.
        providers: ONNX Runtime's execution providers, each a name or `(name, options)`, such as
            `[("CUDAExecutionProvider", {"device_id": 0})]`. None uses the CPU. With another provider first, the weights
            are float32. Options may hold a key, so a pickle loses them; build the grader in each worker instead.
        thresholds: The scores at which the verdicts change. None uses those that were fitted for the shipped models: by
            default, 0.4 is Correct and below 0.13 is Incorrect. With other models, calibrate or give your own.
    """

    unsure: tuple[float, float] = (0.1, 0.55)
    """The band of best scores in which a cascade asks its second grader.

    A cascade without a band of its own also asks about any lower score, unless the node is plainly off topic.
    """

    def __init__(
        self,
        cross_encoder: ModelName = CROSS_ENCODER,
        *,
        judge: OptionalModel = "auto",
        embedder: OptionalModel = "auto",
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
        thresholds: Thresholds | None = None,
    ) -> None:
        def optional_spec(model: OptionalModel, head: Head, auto: str) -> ModelSpec | None:
            if model is None:
                return None
            return ModelSpec.of(auto if model == "auto" else model, head, precision, providers)

        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision, providers)
        self.embedder = optional_spec(embedder, "embedding", auto=EMBEDDER)
        self.judge = optional_spec(judge, "judge", auto=JUDGE)
        self.weights = self._shipped_weights()
        self.thresholds = thresholds or self.weights.scale

    @classmethod
    def multilingual(cls, **options: Any) -> Self:
        """Return a grader for other languages than English, with weights and thresholds that were fitted on them.

        Its only model is `cross-encoder/mmarco-mMiniLMv2-L12-H384-v1` (Apache-2.0, 488 MB).

        Args:
            **options: Further arguments of `LocalGrader`, such as `thresholds`.
        """
        options = {"embedder": None, "judge": None, **options}
        return cls(MULTILINGUAL_CROSS_ENCODER, **options)

    @property
    def models(self) -> list[ModelSpec]:
        """Internal: the models that this grader loads."""
        return [spec for spec in (self.cross_encoder, self.embedder, self.judge) if spec]

    def warmup(self) -> None:
        """Download, convert and load the models now, so that the first query does not wait for that.

        Converted models are kept in your user cache folder, or in `CRAG_CACHE_DIR`.

        Raises:
            ModelError: If a model cannot be downloaded, converted or loaded.
        """
        load_models(*self.models, retry=True)

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Return one `Grade` for each node, in the same order. The first call loads the models.

        If the models cannot meet `Limits.deadline`, the grades are *stepped down* to a rough kind that counts words.

        Raises:
            ModelError: If a model cannot be loaded. During a query, that counts as "could not grade".
        """
        if not nodes:
            return []
        models = self._load()
        weights = self.weights
        grades: dict[int, Grade] = {}
        foreign = find_foreign(question, [text_of(node) for node in nodes])
        if any(foreign) and not models.cross_encoder.multilingual:
            abstention = NODE_NOT_ENGLISH if is_english_question(question) else NOT_ENGLISH
            grades = {i: abstention for i, is_foreign in enumerate(foreign) if is_foreign}
        elif any(foreign) and models != models.without_english():
            models = models.without_english()
            weights = shipped_weights(preset_name(embedder=bool(models.embedder), judge=bool(models.judge)))
        weights = replace(weights, scale=self.thresholds)

        readable = {i: node for i, node in enumerate(nodes) if i not in grades}
        if sum(len(text_of(node)) for node in readable.values()) > MOST_CHARACTERS:
            grades |= leave_unread(question, readable, self.thresholds, models.cross_encoder.tokenizer)
            readable = {i: node for i, node in readable.items() if i not in grades}
        if readable:
            reading = _Reading(question, list(readable.values()), models, weights)
            grades.update(zip(readable, reading.grades(), strict=True))
        return [grades[i] for i in range(len(nodes))]

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: grade twice as many pairs at a time as there are cores, so that the models never stand idle."""
        return await ask_each(calls, self, pairs, max(AT_ONCE, 2 * usable_cores()))

    def decides(self, grade: Grade) -> bool:
        """Internal: only a subclass does, or a grader with thresholds of the user's."""
        return type(self) is not LocalGrader or self.thresholds != self._shipped_weights().scale

    def _shipped_weights(self) -> Weights:
        if self.cross_encoder.source == MULTILINGUAL_CROSS_ENCODER and not (self.embedder or self.judge):
            return shipped_weights("multilingual")
        return shipped_weights(preset_name(embedder=bool(self.embedder), judge=bool(self.judge)))

    def _load(self) -> Models:
        """All at once, so that no later question starts a download."""
        loaded = dict(zip(self.models, load_models(*self.models), strict=True))
        return Models(
            cross_encoder=loaded[self.cross_encoder],
            embedder=loaded[self.embedder] if self.embedder else None,
            judge=loaded[self.judge] if self.judge else None,
        )

    def _version_parts(self) -> object:
        fingerprints = [model.fingerprint for model in load_models(*self.models)]
        return fingerprints, dict(self.weights.values), RULES

    def __repr__(self) -> str:
        judge = self.judge and self.judge.source
        embedder = self.embedder and self.embedder.source
        return f"LocalGrader({self.cross_encoder.source!r}, judge={judge!r}, embedder={embedder!r})"


def judge_within(grader: Grader) -> Model | None:
    """The judge of the first local grader in this one, if it has one that loads. No other model is ever fetched."""
    for each in graders_within(grader):
        if isinstance(each, LocalGrader) and each.judge:
            with suppress(ModelError):
                return load_models(each.judge)[0]
    return None


@dataclass(frozen=True)
class _Finding:
    """A node's best window for one part of the question."""

    part: str
    reading: WindowScores
    signals: Signals
    score: float


class _Reading:
    """One question, and the nodes that the models are to read for it.

    The nodes are cut into windows only once it is their turn, so that a query which is turned away costs little.
    """

    def __init__(self, question: str, nodes: Sequence[NodeWithScore], models: Models, weights: Weights) -> None:
        self._question = question
        self._models = models
        self._weights = weights
        self._tokenizer = models.cross_encoder.tokenizer
        self._passages = [Passage(text_of(n), title_of(n, for_llm=True), origin=origin_of(n)) for n in nodes]
        self._described = [
            (own, [*metadata_lines(node), *_lead_ins(own, self._passages)])
            for node, own in zip(nodes, self._passages, strict=True)
        ]
        subjects = read_request(question).subjects[:_MAX_SUBJECTS]
        self._are_subjects = bool(subjects)
        self._parts = [fold(part) for part in subjects or parts_of(question)]
        self._whole = fold(question) if len(self._parts) > 1 and not subjects and models.judge else ""
        self._wordings = list(dict.fromkeys([*self._parts, self._whole] if self._whole else self._parts))

    def grades(self) -> list[Grade]:
        sizes = [len(passage.text) for passage in self._passages]
        new = sum(len(own.text) for own, lines in self._described if not was_cut_before(own, lines, self._tokenizer))
        work = estimate_work(self._models, sizes, new=new, questions=len(self._parts))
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
        """Nodes with only the question's words. The models would rank them first, and so not judge the others."""
        return {i for i, passage in enumerate(self._passages) if is_echo(self._question, passage.text)}

    @cached_property
    def _funnel(self) -> Funnel:
        windows = [Window(i, *w) for i, cut in enumerate(self._cuts) if i not in self._echoes for w in cut.windows]
        return Funnel(self._question, windows, self._models)

    def _read_in_full(self) -> list[Grade]:
        if not self._funnel.windows:
            return self._grades_from([], [])
        self._funnel.embed(self._wordings)
        clues = [self._clues(part) for part in self._parts]
        readings = [self._read(part, found) for part, found in zip(self._parts, clues, strict=True)]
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
        passages = self._passages
        weights = self._weights
        worth = [[0.0] * len(passage.strips) for passage in passages]
        by_part = []
        for part, read, found in zip(self._parts, readings, clues, strict=False):
            by_part.append(_best_of_each_node(part, read, found, weights))
            beyond_models = {i for i, clue in enumerate(found) if clue["beyond_models"]}
            scores = strip_scores(part, read, passages, beyond_models)
            worth = [list(map(max, old, new)) for old, new in zip(worth, scores, strict=True)]

        unanswered = [max(found.score for found in part.values()) < weights.scale.correct for part in by_part]
        grades = []
        for i, passage in enumerate(passages):
            # Word overlap decided what went unread, and says as little of such a node as the models do.
            is_kept_whole = any(found[i]["beyond_models"] and found[i].get("partly_unread") for found in clues)
            if is_kept_whole or i in self._echoes:
                worth[i] = [max(score, 0.5) for score in worth[i]]
            if findings := [part[i] for part in by_part if i in part]:
                best = max(findings, key=lambda found: found.score)
                grade = _grade_of(best, passage, weights, other_part_missing=len(by_part) > 1 and any(unanswered))
            elif i in self._echoes:  # Not Incorrect, since "Dahl: sesame" answers in the question's words.
                has_ambiguous_band = weights.scale.incorrect < weights.scale.correct
                grade = Grade(weights.scale.incorrect if has_ambiguous_band else 0.0, "only repeats the question")
            elif self._cuts[i].windows:
                grade = unread_grade(weights.scale, passage.text, is_kept=is_kept_whole)
            else:
                grade = Grade(0.0, "no words")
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
        node = reading.window.node
        is_unjudged = bool(margins) and reading.judge is None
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
            "echo": not is_unjudged and (reading.judge or 0.0) < _FIRM_YES and adds_little(part, reading.window.text),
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
