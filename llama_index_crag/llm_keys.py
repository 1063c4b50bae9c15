"""The keys that a LlamaIndex LLM holds, and a copy of it without them."""

from collections.abc import Iterator, Mapping
from typing import Any

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.callbacks import CallbackManager
from pydantic import SecretStr

from llama_index_crag.keys import names_a_secret


def keys_of(llm: BaseLLM) -> list[str]:
    """Every secret among the LLM's fields, private attributes and headers."""
    return [*_keys_in(vars(llm)), *_keys_in(llm.__pydantic_private__ or {})]


def keyless_copy(llm: BaseLLM) -> BaseLLM:
    """A copy that is safe to pickle: it has no keys, clients or callbacks."""
    copy = llm.model_copy(update={**_without_keys(vars(llm)), "callback_manager": CallbackManager()})
    private = _without_keys(copy.__pydantic_private__ or {})
    copy.__pydantic_private__ = {name: None if "client" in name else value for name, value in private.items()}
    return copy


def _keys_in(fields: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, SecretStr):
            yield value.get_secret_value()
        elif isinstance(value, dict):
            yield from _keys_in(value)
        elif isinstance(value, str) and names_a_secret(name):
            yield value.removeprefix("Bearer ")


def _without_keys(fields: Mapping[Any, Any], nested: bool = False) -> dict[Any, Any]:
    kept: dict[Any, Any] = {}
    for name, value in fields.items():
        if not isinstance(value, SecretStr) and not (isinstance(value, str) and names_a_secret(name)):
            kept[name] = _without_keys(value, nested=True) if type(value) is dict else value
        elif not nested:
            kept[name] = None
    return kept
