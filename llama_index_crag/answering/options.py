"""The options of `as_query_engine`. LlamaIndex lets a misspelt one vanish; we raise."""

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.base import BaseIndex


def parameters(function: Callable[..., Any]) -> set[str]:
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name for p in inspect.signature(function).parameters.values() if p.kind in named} - {"self"}


def retriever_options(index: BaseIndex[Any], retriever: BaseRetriever) -> set[str]:
    retrievers = [retriever, *getattr(retriever, "sub_retrievers", ())]
    constructors = [vars(cls)["__init__"] for r in retrievers for cls in type(r).__mro__ if "__init__" in vars(cls)]
    # The vector retriever reads `vector_store_kwargs` out of its **kwargs.
    return {"vector_store_kwargs"}.union(*map(parameters, [index.as_retriever, *constructors]))


def reject_unknown(given: Iterable[str], known: set[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Options of the correction go on the corrector."
            raise TypeError(f"Unknown option {name!r}. {hint}")
