"""The engine's retriever and corrector, from the options of `from_index` and `from_args`."""

from collections.abc import Mapping, Sequence
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag.answering.options import check_options, retriever_options
from llama_index_crag.assembly import RETRY, Fallback, Monitoring, listed
from llama_index_crag.graders import Grader
from llama_index_crag.postprocessor import CorrectivePostprocessor
from llama_index_crag.sources import RetrieverSource, Source

_WITHHELD = {"llm", "callback_manager", "refusal", "check_answer", "shadow", "monitor"}


def retriever_of(index: BaseIndex[Any], options: Mapping[str, Any], ours: set[str]) -> BaseRetriever:
    """Raises for an option that is neither the retriever's nor one of `ours`."""
    if not hasattr(index, "as_retriever"):
        raise TypeError(
            f"from_index takes an index, not {type(index).__name__}. "
            "For a retriever, use CorrectiveQueryEngine.from_args(retriever)."
        )
    retriever = index.as_retriever(**{name: value for name, value in options.items() if name not in _WITHHELD})
    check_options(options, ours | retriever_options(index, retriever))
    if options.get("callback_manager") is not None:
        retriever.callback_manager = options["callback_manager"]
    return retriever


def check_retriever(retriever: object) -> None:
    if not hasattr(retriever, "retrieve"):
        raise TypeError(
            f"The engine takes a retriever, not {type(retriever).__name__}. "
            "For an index, use CorrectiveQueryEngine.from_index(index)."
        )


def check_corrector(given: object) -> None:
    if isinstance(given, CorrectivePostprocessor | None):
        return
    if isinstance(given, LLM):
        remedy = "Pass an LLM by name: llm= writes the answer, and grader_llm= grades."
    elif isinstance(given, Grader):
        remedy = "Pass a grader as corrector=CorrectivePostprocessor(grader=...)."
    else:
        remedy = "Pass a source by name, as in fallback='tavily'."
    raise TypeError(f"corrector= takes a CorrectivePostprocessor, not {type(given).__name__}. {remedy}")


def retrying(retriever: BaseRetriever, postprocessors: Sequence[BaseNodePostprocessor]) -> Source:
    """The engine's own retriever as a source."""
    return RetrieverSource(retriever, RETRY, retry=True, postprocessors=postprocessors)


def corrector_of(
    given: CorrectivePostprocessor | None,
    retry: Source,
    fallback: Fallback,
    grader_llm: LLM | None,
    shadow: bool,
    monitor: Monitoring,
) -> CorrectivePostprocessor:
    check_corrector(given)
    if given is None:
        sources = [retry if item == RETRY else item for item in listed(fallback)]
        return CorrectivePostprocessor(fallback=sources, llm=grader_llm, shadow=shadow, monitor=monitor)
    if fallback is not None or grader_llm is not None:
        raise ValueError("fallback= and grader_llm= build the default corrector; give them to your own instead.")
    if shadow or monitor is not None:
        raise ValueError("shadow= and monitor= build the default corrector; give them to your own instead.")
    return given
