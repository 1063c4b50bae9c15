"""Labelled question and passage pairs, for training a cross-encoder."""

import os
from collections.abc import Iterator

from llama_index_crag.tuning.cases import Case, CasePassage, CaseSource, read_cases, write_lines
from llama_index_crag.tuning.labelling import MARK


def export_pairs(cases: CaseSource, path: str | os.PathLike[str]) -> int:
    """Write JSON Lines of `query`, `passage` and `label` (1.0 or 0.0), as `CrossEncoderTrainer` takes them.

    A passage whose label does not follow from its case is left out. Returns the number of pairs.
    """
    labels: dict[tuple[str, str], bool] = {}
    for case in read_cases(cases):
        for passage, answers in _labels(case):
            # As LocalGrader shows a passage to its cross-encoder.
            pair = case.question, f"{passage.title}. {passage.text}" if passage.title else passage.text
            labels[pair] = labels.get(pair, False) or answers
    if not labels:
        raise ValueError("No passage has a label of its own. Mark the passages that answer, as crag label lets you.")
    write_lines(({"query": q, "passage": p, "label": float(label)} for (q, p), label in labels.items()), path)
    return len(labels)


def _labels(case: Case) -> Iterator[tuple[CasePassage, bool]]:
    if not case.answerable or len(case.passages) == 1:
        yield from ((passage, case.answerable) for passage in case.passages)
    elif any(map(_is_marked, case.passages)):
        for passage in case.passages:
            doubtful = any(answer.casefold() in passage.text.casefold() for answer in case.answers)
            if _is_marked(passage) or not doubtful:
                yield passage, _is_marked(passage)


def _is_marked(passage: CasePassage) -> bool:
    return bool(passage.evidence or passage.metadata.get(MARK))
