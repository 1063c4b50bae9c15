"""What a user tells the grading LLM: instructions or a whole template, examples, and the scale."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from llama_index.core.prompts import BasePromptTemplate

Scale = Literal["numeric", "labels"]

VARIABLE = re.compile(r"\{([A-Za-z_]\w*)\}")
QUESTION_NAMES = ("question", "query", "query_str")
_PASSAGE_NAMES = ("passages", "context", "context_str")
_LABELS = {"yes": 1.0, "partly": 0.5, "no": 0.0}


@dataclass(frozen=True)
class Example:
    """A graded passage for the LLM to imitate. `grade` is from 0 to 1, or "yes", "partly" or "no", on either scale."""

    question: str
    passage: str
    grade: float | str
    reason: str = ""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.question, self.passage, self.reason)):
            raise TypeError("An example's question, passage and reason must be strings.")
        grade = self.grade
        if not (
            grade.lower() in _LABELS if isinstance(grade, str) else isinstance(grade, int | float) and 0 <= grade <= 1
        ):
            raise ValueError(f"An example's grade is from 0 to 1, or 'yes', 'partly' or 'no'; got {grade!r}.")

    def written(self, scale: Scale) -> str:
        score = _LABELS[self.grade.lower()] if isinstance(self.grade, str) else float(self.grade)
        return f"{score:g}" if scale == "numeric" else min(_LABELS, key=lambda label: abs(_LABELS[label] - score))


Examples = Iterable[Example | tuple[Any, ...] | Mapping[str, Any]]


@dataclass(frozen=True)
class Rubric:
    instructions: str = ""
    template: str = ""
    examples: tuple[Example, ...] = ()
    scale: Scale = "numeric"

    @classmethod
    def of(cls, prompt: str | BasePromptTemplate | None, examples: Examples, scale: Scale) -> "Rubric":
        """A prompt with variables is a whole template. One without is added to the built-in instructions."""
        if scale not in ("numeric", "labels"):
            raise ValueError(f"scale is 'numeric' (0 to 1) or 'labels' (yes, partly, no); got {scale!r}.")
        shown = tuple(map(_example, examples))
        if isinstance(prompt, BasePromptTemplate):
            unset = {name: f"{{{name}}}" for name in prompt.template_vars if name not in prompt.kwargs}
            return cls("", _checked(prompt.format(llm=None, **unset)), shown, scale)
        if not isinstance(prompt, str | None):
            raise TypeError(f"prompt must be a str or a PromptTemplate, not {type(prompt).__name__}.")
        if prompt and VARIABLE.search(prompt):
            return cls("", _checked(prompt), shown, scale)
        return cls((prompt or "").strip(), "", shown, scale)


def _checked(template: str) -> str:
    names = set(VARIABLE.findall(template))
    faults = [f"lacks {{{known[0]}}}" for known in (QUESTION_NAMES, _PASSAGE_NAMES) if names.isdisjoint(known)]
    faults += [f"has the unknown variable {{{name}}}" for name in sorted(names - {*QUESTION_NAMES, *_PASSAGE_NAMES})]
    if faults:
        raise ValueError(
            f"The grading template {' and '.join(faults)}. A template takes {{question}} and {{passages}}; "
            "a string without variables is added to the built-in prompt."
        )
    return template


def _example(given: object) -> Example:
    try:
        if isinstance(given, Mapping):
            return Example(**given)
        if isinstance(given, tuple | list):
            return Example(*given)
    except TypeError:
        pass
    if not isinstance(given, Example):
        raise TypeError("examples is a list of Example(question, passage, grade, reason), or of such tuples or dicts.")
    return given
