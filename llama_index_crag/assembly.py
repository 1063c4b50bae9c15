"""From a user's arguments to the loop's parts. The only place that knows the default grader and the named sources."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag import sources
from llama_index_crag.correction.grading import Examiner
from llama_index_crag.correction.limits import Limits
from llama_index_crag.correction.loop import Loop
from llama_index_crag.correction.observer import Observer
from llama_index_crag.correction.policy import Policy
from llama_index_crag.correction.searching import Searcher
from llama_index_crag.freshness import Freshness
from llama_index_crag.graders import CascadeGrader, Grader, LLMGrader, LocalGrader
from llama_index_crag.llm import LLMCaller
from llama_index_crag.privacy import Privacy
from llama_index_crag.sources import FunctionSource, RetrieverSource, Source
from llama_index_crag.strips import Refiner
from llama_index_crag.verdict import Thresholds

T = TypeVar("T")
OneSource = str | Source | BaseRetriever | Callable[[str], Any]
Fallback = OneSource | Sequence[OneSource] | None
Monitoring = Observer | str | os.PathLike[str] | Callable[[dict[str, Any]], object] | None
RETRY = "retry"

_NAMED = {"tavily": "TavilySource", "wikipedia": "WikipediaSource"}


def assemble(
    grader: Grader | None,
    fallback: Fallback,
    llm: LLM | None,
    *,
    max_hops: int,
    refiner: Refiner | None,
    policy: Policy | None,
    freshness: Freshness | None,
    privacy: Privacy | None,
    limits: Limits | None,
) -> Loop:
    llm = _checked("llm", llm, LLM)  # type: ignore[type-abstract]
    if grader is None:
        grader = LocalGrader() if llm is None else CascadeGrader(LocalGrader(), LLMGrader(llm))
    _checked("grader", grader, Grader)  # type: ignore[type-abstract]
    if not isinstance(grader.thresholds, Thresholds):
        raise TypeError(f"{type(grader).__name__}.thresholds must be a Thresholds(correct=..., incorrect=...).")
    if type(max_hops) is not int or max_hops < 1:
        raise ValueError(f"max_hops is the searches that each source gets, at least 1; got {max_hops!r}.")
    freshness = _checked("freshness", freshness, Freshness)
    checks = tuple(map(_source, listed(freshness.source))) if freshness else ()
    freshness = freshness and replace(freshness, source=None)  # A bare retriever would pickle its keys.
    policy = _checked("policy", policy, Policy) or Policy()
    examiner = Examiner(grader, _checked("limits", limits, Limits) or Limits(), freshness, tuple(policy.must_name))
    rewriter = None if llm is None else LLMCaller(llm)
    return Loop(
        examiner=examiner,
        searcher=Searcher(examiner, rewriter, _checked("privacy", privacy, Privacy) or Privacy(), max_hops),
        sources=tuple(map(_source, listed(fallback))),
        checks=checks,
        refiner=_checked("refiner", refiner, Refiner) or Refiner(),
        policy=policy,
    )


def observer_of(monitor: Monitoring) -> Observer:
    from llama_index_crag.monitoring.monitor import Monitor  # Monitoring builds on this layer.

    if monitor is None:
        return Monitor()
    return monitor if isinstance(monitor, Observer) and not isinstance(monitor, type) else Monitor(monitor)


def listed(fallback: Any) -> list[OneSource]:
    return list(fallback) if isinstance(fallback, list | tuple) else [] if fallback is None else [fallback]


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
    if isinstance(item, BaseRetriever):
        return RetrieverSource(item)
    if callable(item) and not isinstance(item, type):
        return FunctionSource(item)
    if item == RETRY:
        raise ValueError("Only the engine knows the retriever to retry; here, pass RetrieverSource(it, retry=True).")
    choices = f"{', '.join(map(repr, _NAMED))}, a Source, a retriever, a function, or a list of them"
    if not isinstance(item, str):
        raise TypeError(f"fallback= takes {choices}; not {type(item).__name__}.")
    if item.lower() not in _NAMED:
        # A long string here may be a key in the wrong place.
        raise ValueError(f"fallback= takes {choices}; not {repr(item) if len(item) < 16 else 'this string'}.")
    source: Source = getattr(sources, _NAMED[item.lower()])()
    return source
