"""Reading a question together with passages of any length."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from llama_index_crag.encoder.checkpoint import Floats
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.tokens import Input, Tokens, windows

_OVERLAP = 96
_LONG, _FOCUS = 128, 96
_MAX_ANSWER = 30
_BLANK = -12.0  # The logit of a text without words, on which a model's output is arbitrary.
_MAX_QUESTION_CHARACTERS = 4000


@dataclass(frozen=True)
class Text:
    body: str
    title: str = ""


@dataclass(frozen=True)
class Answer:
    margin: float
    """The best span's logit less that of "no answer"."""
    span: tuple[int, int] | None
    """Character offsets in the body, widened to whole words. None if the span lies in the title."""


@dataclass(frozen=True)
class _Window:
    owner: int
    input: Input
    spans: Sequence[tuple[int, int] | None]


def relevance(model: Model, question: str, texts: Sequence[Text]) -> list[float]:
    """A cross-encoder's logit for each text: that of its best window. With several labels, the last means relevant."""
    best = [-np.inf] * len(texts)
    for window, output in _read(model, question, texts):
        logits = output[0]
        logit = logits[0] if len(logits) == 1 else logits[-1] - np.logaddexp.reduce(logits[:-1])
        best[window.owner] = max(best[window.owner], float(logit) if window.spans else _BLANK)
    return best


def answers(model: Model, question: str, texts: Sequence[Text]) -> list[Answer]:
    """A reader's best answer in each text."""
    found: list[list[Answer]] = [[] for _ in texts]
    for window, output in _read(model, question, texts):
        found[window.owner].append(_best_span(window, output))
    return [max(candidates, key=lambda answer: answer.margin) for candidates in found]


def _best_span(window: _Window, logits: Floats) -> Answer:
    no_answer = float(logits[0].sum())
    if not window.spans:
        return Answer(_BLANK, None)
    starts, ends = logits[window.input.start : window.input.start + len(window.spans)].T
    padded = np.concatenate([ends, np.full(_MAX_ANSWER - 1, -np.inf)])
    scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, _MAX_ANSWER)
    start, length = divmod(int(scores.argmax()), _MAX_ANSWER)
    words = [span for span in window.spans[start : start + length + 1] if span and span[0] < span[1]]
    return Answer(float(scores.max()) - no_answer, (words[0][0], words[-1][1]) if words else None)


def _read(model: Model, question: str, texts: Sequence[Text]) -> Iterator[tuple[_Window, Floats]]:
    encode = model.tokenizer.encode
    asked = encode(_ends(question.strip(), _MAX_QUESTION_CHARACTERS)).ids
    if len(asked) > (limit := model.room // 4):
        asked = asked[: limit // 2] + asked[-(limit // 2) :]  # What is asked comes first or last in a long message.
    cut = []
    for owner, text in enumerate(texts):
        title = encode(f"{text.title}.").ids[: model.room // 8] if text.title else []
        gap = " " if title else ""
        body = encode(gap + text.body.rstrip())
        size = model.room - len(asked) - len(title)
        for part in (*windows(len(body.ids), size, _OVERLAP), *_focus(asked, body, gap + text.body, size)):
            spans = [(start - len(gap), end - len(gap)) for start, end in body.spans[part]]
            sequence = model.tokenizer.pair(asked, title + body.ids[part])
            cut.append(_Window(owner, sequence, [*(None for _ in title), *spans]))
    return zip(cut, model.run([window.input for window in cut]), strict=True)


def _focus(asked: Sequence[int], body: Tokens, text: str, size: int) -> list[slice]:
    """In a long text, one short window that opens with the sentence most like the question.

    Cross-encoders learn from short passages, and overlook a sentence that lies deep in a full window.
    """
    if len(body.ids) <= _LONG:
        return []
    wanted, counts = set(asked), Counter(body.ids)
    breaks = [
        i
        for i, ((_, end), (start, _)) in enumerate(pairwise(body.spans), 1)
        if start >= end and (text[end - 1] in ".!?。！？" or "\n" in text[end:start])
    ]
    starts = [i for a, b in pairwise([0, *breaks, len(body.ids)]) for i in range(a, b, _FOCUS // 2)]
    start, _ = max(
        pairwise([*starts, len(body.ids)]),
        key=lambda part: sum(counts[token] ** -0.5 for token in wanted.intersection(body.ids[slice(*part)])),
    )
    return [slice(start, start + min(_FOCUS, size))]


def _ends(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} {text[-(limit // 2) :]}"
