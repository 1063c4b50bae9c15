"""The options of `as_query_engine`."""

from collections.abc import Iterable
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.base import BaseIndex

from llama_index_crag.options import parameters, reject_unknown
from llama_index_crag.postprocessor import CorrectivePostprocessor


def retriever_options(index: BaseIndex[Any], retriever: BaseRetriever) -> set[str]:
    retrievers = [retriever, *getattr(retriever, "sub_retrievers", ())]
    constructors = [vars(cls)["__init__"] for r in retrievers for cls in type(r).__mro__ if "__init__" in vars(cls)]
    # The vector retriever reads `vector_store_kwargs` out of its **kwargs.
    return {"vector_store_kwargs"}.union(*map(parameters, [index.as_retriever, *constructors]))


def check_options(given: Iterable[str], known: set[str]) -> None:
    hints = {
        name: f"It goes on the corrector: corrector=CorrectivePostprocessor({name}=...)."
        for name in parameters(CorrectivePostprocessor.__init__)
    }
    if "similarity_top_k" in known:
        hints["top_k"] = "Did you mean 'similarity_top_k'?"
    reject_unknown(given, known, hints)
