"""The default way to grade: find the best windows for each part of a question, judge them, and weigh the signals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import Model, load
from llama_index_crag.encoder.spec import ModelSpec
from llama_index_crag.graders.base import ABSTAINED, DOUBTED, Grade
from llama_index_crag.graders.echo import is_echo
from llama_index_crag.graders.local.clues import (
    adds_little,
    is_beyond_the_models,
    is_rival,
    missing_names,
)
from llama_index_crag.graders.local.parts import parts_of
from llama_index_crag.graders.local.reading import Funnel, Reading
from llama_index_crag.graders.local.reasons import reason_for
from llama_index_crag.graders.local.scoring import Signals, Weights, shipped_weights
from llama_index_crag.graders.local.windows import fold, windows_of
from llama_index_crag.graders.local.worth import best_strips, strip_scores
from llama_index_crag.language import unreadable
from llama_index_crag.nodes import Span, metadata_lines, origin_of, text_of, title_of
from llama_index_crag.request import read_request
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Verdict
from llama_index_crag.words import content_words

NOT_ENGLISH = Grade(
    None,
    "the local models read only English; use LocalGrader.multilingual(), or let an LLM grade",
    signals={ABSTAINED: 1.0},
)
_MAX_SUBJECTS = 8
_FIRM_YES = 1.5
"""A window that repeats the question fools the smaller models, so the judge must be this sure of it."""
_CLEAR_NO = -0.5
"""Below this the judge's doubt outweighs any likeness: a passage on another drug is as similar as the answer."""


@dataclass(frozen=True)
class _Finding:
    """A node's best window for one part of the question."""

    part: str
    reading: Reading
    signals: Signals
    score: float


class JudgeGrading:
    """Grades with a funnel of up to three models."""

    def __init__(self, cross_encoder: ModelSpec, embedder: ModelSpec | None, judge: ModelSpec | None) -> None:
        self._specs = cross_encoder, embedder, judge
        self.weights = shipped_weights(embedder=bool(embedder), judge=bool(judge))

    def grade(self, question: str, nodes: Sequence[NodeWithScore], weights: Weights) -> list[Grade]:
        loaded = iter(load(*filter(None, self._specs)))  # All at once, so that no later question starts a download.
        cross_encoder = next(loaded)
        embedder, judge = (next(loaded) if spec else None for spec in self._specs[1:])
        foreign = unreadable(question, [text_of(node) for node in nodes])
        if any(foreign) and cross_encoder.multilingual:
            embedder, judge = (model if model and model.multilingual else None for model in (embedder, judge))
            weights = replace(shipped_weights(embedder=bool(embedder), judge=bool(judge)), scale=weights.scale)
            foreign = [False] * len(nodes)
        readable = [node for node, skip in zip(nodes, foreign, strict=True) if not skip]
        grades = iter(_grade(question, readable, weights, cross_encoder, embedder, judge))
        return [NOT_ENGLISH if skip else next(grades) for skip in foreign]


def _grade(
    question: str,
    nodes: Sequence[NodeWithScore],
    weights: Weights,
    cross_encoder: Model,
    embedder: Model | None,
    judge: Model | None,
) -> list[Grade]:
    passages = [Passage(text_of(node), title_of(node, for_llm=True), origin=origin_of(node)) for node in nodes]
    metadata = [[*metadata_lines(node), *_lead_ins(own, passages)] for node, own in zip(nodes, passages, strict=True)]
    echoes = {i for i, passage in enumerate(passages) if is_echo(question, passage.text)}
    windows = [
        window
        for i, passage in enumerate(passages)
        if i not in echoes
        for window in windows_of(i, passage, metadata[i], cross_encoder.tokenizer)
    ]
    worth = [[0.0] * len(passage.strips) for passage in passages]
    by_part: list[Mapping[int, _Finding]] = []
    if windows:
        funnel = Funnel(windows, cross_encoder, embedder, judge)
        texts = [fold("\n".join([*lines, passage.text])) for lines, passage in zip(metadata, passages, strict=True)]
        subjects = read_request(question).subjects[:_MAX_SUBJECTS]
        parts = subjects or parts_of(question)
        whole = fold(question) if len(parts) > 1 and not subjects and judge else ""
        for part in map(fold, parts):
            clues = [
                {
                    "rival": is_rival(part, text),
                    "only_headings": all(map(passage.is_furniture, range(len(passage.strips)))),
                    "missing_names": missing_names(part, text),
                    "beyond_models": is_beyond_the_models(question, part, passage.text, cross_encoder.tokenizer),
                }
                for text, passage in zip(texts, passages, strict=True)
            ]
            rivals = {i for i, clue in enumerate(clues) if clue["rival"]}
            readings = funnel.read(part, rivals, whole=whole, is_subject=bool(subjects))
            by_part.append(_best_of_each_node(part, readings, clues, weights))
            scores = strip_scores(part, readings, passages, {i for i, c in enumerate(clues) if c["beyond_models"]})
            worth = [list(map(max, old, new)) for old, new in zip(worth, scores, strict=True)]

    unanswered = [max(found.score for found in part.values()) < weights.scale.correct for part in by_part]
    grades = []
    for i, passage in enumerate(passages):
        findings = [part[i] for part in by_part if i in part]
        if findings:
            best = max(findings, key=lambda found: found.score)
            grade = _grade_of(best, passage, weights, other_part_missing=len(by_part) > 1 and any(unanswered))
        else:
            grade = Grade(0.0, "only repeats the question" if i in echoes else "no words")
        grades.append(replace(grade, strip_scores=tuple(worth[i])))
    return grades


def _lead_ins(passage: Passage, passages: Sequence[Passage]) -> list[str]:
    """The node straight before this one, if it is a lone heading, question or caption."""
    return [other.text for other in passages if passage.follows(other) and len(other.strips) == 1]


def _best_of_each_node(
    part: str, readings: Sequence[Reading], clues: Sequence[Signals], weights: Weights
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
    answer: Span | None = None
    if verdict is Verdict.CORRECT and (strips := best_strips(found.part, passage, found.reading)):
        answer = passage.strips[strips[0]][0], passage.strips[strips[-1]][1]
    return Grade(score, reason_for(verdict, signals), answer=answer, signals=signals)
