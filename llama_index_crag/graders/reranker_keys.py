"""Keeping a reranker's keys out of errors and pickles."""

from collections.abc import Iterator, Mapping

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.bridge.pydantic import SecretStr
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag.keys import names_a_secret
from llama_index_crag.llm_keys import keyless_copy


def keys_in(part: object) -> Iterator[str]:
    """The keys in a reranker's fields, private attributes, headers and LLM."""
    if isinstance(part, BaseNodePostprocessor | BaseLLM):
        part = vars(part) | (part.__pydantic_private__ or {})
    for name, value in part.items() if isinstance(part, Mapping) else ():
        if isinstance(value, SecretStr):
            yield value.get_secret_value()
        elif isinstance(value, str) and value and names_a_secret(name):
            yield value.removeprefix("Bearer ")
        else:
            yield from keys_in(value)


def picklable_copy(reranker: BaseNodePostprocessor) -> BaseNodePostprocessor:
    """A copy whose LLM has no key. LlamaIndex would pickle a key in clear, and reset a private client or model."""
    llms = {name: value for name, value in vars(reranker).items() if isinstance(value, BaseLLM)}
    fields = {name: value for name, value in vars(reranker).items() if name not in llms}
    if any(keys_in(fields)) or any(value is not None for value in (reranker.__pydantic_private__ or {}).values()):
        raise TypeError(
            f"{type(reranker).__name__} holds a key, a client or a model, so it cannot be pickled safely. "
            "Build the RerankerGrader in the process that uses it."
        )
    return reranker.model_copy(update={name: keyless_copy(llm) for name, llm in llms.items()})
