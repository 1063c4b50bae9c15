"""Reading a question together with passages of any length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from llama_index_crag.encoder.checkpoint import Floats
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.tokens import Input, windows

_OVERLAP = 96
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


def relevance(model: Model, question: str, texts: Sequence[Text]) -> Callable[[], list[float]]:
    """Start a cross-encoder. The result waits for each text's logit, which is that of its best window."""
    outputs = _read(model, question, texts)

    def wait() -> list[float]:
        best = [-np.inf] * len(texts)
        for window, output in outputs:
            logits = output[0]  # With several labels, the last means relevant.
            logit = logits[0] if len(logits) == 1 else logits[-1] - np.logaddexp.reduce(logits[:-1])
            best[window.owner] = max(best[window.owner], float(logit) if window.spans else _BLANK)
        return best

    return wait


def answers(model: Model, question: str, texts: Sequence[Text]) -> Callable[[], list[Answer]]:
    """Start a reader. The result waits for its best answer in each text."""
    outputs = _read(model, question, texts)

    def wait() -> list[Answer]:
        found: list[list[Answer]] = [[] for _ in texts]
        for window, output in outputs:
            found[window.owner].append(_best_span(window, output))
        return [max(candidates, key=lambda answer: answer.margin) for candidates in found]

    return wait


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
    asked = encode(both_ends(question.strip(), _MAX_QUESTION_CHARACTERS)).ids
    if len(asked) > (limit := model.room // 4):
        asked = asked[: limit // 2] + asked[-(limit // 2) :]  # What is asked comes first or last in a long message.
    cut = []
    for owner, text in enumerate(texts):
        title = encode(f"{text.title}.").ids[: model.room // 8] if text.title else []
        gap = " " if title else ""
        body = encode(gap + text.body.rstrip())
        size = model.room - len(asked) - len(title)
        for part in windows(len(body.ids), size, _OVERLAP):
            spans = [(start - len(gap), end - len(gap)) for start, end in body.spans[part]]
            sequence = model.tokenizer.pair(asked, title + body.ids[part])
            cut.append(_Window(owner, sequence, [*(None for _ in title), *spans]))
    runs = model.start([window.input for window in cut])
    return ((window, run.result()) for window, run in zip(cut, runs, strict=True))


def both_ends(text: str, limit: int) -> str:
    """The text, or its start and its end if it has more than `limit` characters."""
    return text if len(text) <= limit else f"{text[: limit // 2]} {text[-(limit // 2) :]}"
