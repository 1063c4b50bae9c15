"""From a user's arguments to the loop's parts. The only place that knows the default grader and the named sources."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.policy import Policy
from llama_index_crag.graders import CascadeGrader, Grader, LLMGrader, LocalGrader
from llama_index_crag.llm import LLMCaller
from llama_index_crag.sources import Source, TavilySource
from llama_index_crag.strips import Refiner
from llama_index_crag.verdict import Thresholds

T = TypeVar("T")
Fallback = str | Source | Sequence[str | Source] | None

_NAMED: dict[str, Callable[[], Source]] = {"tavily": TavilySource}


def assemble(
    grader: Grader | None, fallback: Fallback, llm: LLM | None, refiner: Refiner | None, policy: Policy | None
) -> Loop:
    llm = _checked("llm", llm, LLM)  # type: ignore[type-abstract]
    if grader is None:
        grader = LocalGrader() if llm is None else CascadeGrader(LocalGrader(), LLMGrader(llm))
    _checked("grader", grader, Grader)  # type: ignore[type-abstract]
    if not isinstance(grader.thresholds, Thresholds):
        raise TypeError(f"{type(grader).__name__}.thresholds must be a Thresholds(correct=..., incorrect=...).")
    listed = fallback if isinstance(fallback, list | tuple) else [] if fallback is None else [fallback]
    return Loop(
        grader=grader,
        sources=tuple(_source(item) for item in listed),
        rewriter=None if llm is None else LLMCaller(llm),
        refiner=_checked("refiner", refiner, Refiner) or Refiner(),
        policy=_checked("policy", policy, Policy) or Policy(),
    )


def llms_in(part: object) -> Iterator[BaseLLM]:
    """The LLMs that graders hold, however they are nested."""
    if isinstance(part, LLMCaller):
        yield part.llm
    elif isinstance(part, BaseNodePostprocessor):
        yield from (value for value in vars(part).values() if isinstance(value, BaseLLM))
    elif isinstance(part, Grader | tuple):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from llms_in(inner)


def _checked(name: str, value: T | None, kind: type[T]) -> T | None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name}= takes an instance of {kind.__name__}, not {type(value).__name__}.")
    return value


def _source(item: object) -> Source:
    if isinstance(item, Source):
        return item
    choices = f"{', '.join(map(repr, _NAMED))}, a Source, or a list of them"
    if not isinstance(item, str):
        raise TypeError(f"fallback= takes {choices}; not {type(item).__name__}.")
    if item.lower() not in _NAMED:
        # A long string here may be a key in the wrong place.
        raise ValueError(f"fallback= takes {choices}; not {repr(item) if len(item) < 16 else 'this string'}.")
    return _NAMED[item.lower()]()
