"""The one way in which this package calls a LlamaIndex LLM."""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.llms import ChatMessage, ChatResponse, CustomLLM

from llama_index_crag import ledger, threads
from llama_index_crag.calls import Calls
from llama_index_crag.errors import LLMError
from llama_index_crag.keys import describe, without_keys
from llama_index_crag.llm_keys import keyless_copy, keys_of

TIMEOUT = 30.0
"""Seconds."""
_UNLISTED_CONTEXT = 8192


class LLMTimeoutError(LLMError):
    """An LLM gave no whole reply in time."""


@dataclass(frozen=True)
class Reply:
    """What an LLM wrote. Token counts are None where it reported none."""

    text: str
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class LLMCaller:
    """Asks an LLM at temperature 0 where it allows that, and never changes the LLM object.

    `timeout` bounds one call, the LLM's own retries included, in seconds.
    A deep copy shares the LLM. A pickle holds no key: the loaded LLM takes its key from the environment.
    """

    def __init__(self, llm: BaseLLM, timeout: float = TIMEOUT) -> None:
        if not isinstance(llm, BaseLLM):
            raise TypeError(f"llm must be a LlamaIndex LLM, such as OpenAI(model=...); got {type(llm).__name__}.")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}.")
        self.llm = llm
        self.timeout = timeout
        self._refuses_temperature = False

    @property
    def context_window(self) -> int:
        """Tokens for a prompt and its reply. 8,192 where the LLM does not know its own model."""
        try:
            window = self.llm.metadata.context_window
        except ValueError:
            return _UNLISTED_CONTEXT
        return window if window > 0 else _UNLISTED_CONTEXT

    async def ask(self, calls: Calls, prompt: str, *, spent: float = 0) -> Reply:
        """Send the prompt as it stands. Any failure is an `LLMError`, free of keys.

        `spent` is the seconds of the timeout that earlier steps of the same task have used.
        """
        if spent < self.timeout:
            with suppress(TimeoutError):
                return await calls.within(self.timeout - spent, lambda: self._ask(calls, prompt))
        ledger.add("timeouts")
        raise LLMTimeoutError(f"The LLM gave no reply within its timeout of {self.timeout:g} s.")

    async def _ask(self, calls: Calls, prompt: str) -> Reply:
        try:
            cold = not self._refuses_temperature and _takes_temperature(self.llm)
            try:
                return await self._send(calls, prompt, cold)
            except Exception as error:
                if not cold or "temperature" not in str(error).lower():
                    raise
            reply = await self._send(calls, prompt, cold=False)
            self._refuses_temperature = True
            return reply
        except Exception as error:
            cause = describe(error, *keys_of(self.llm))
        # Raised out here, so that the original error, which may quote the key, is not attached as its context.
        raise LLMError(cause)

    async def _send(self, calls: Calls, prompt: str, cold: bool) -> Reply:
        llm, options = self.llm, {}
        if cold and (_is_openai(llm) or isinstance(llm, CustomLLM)):
            options = {"temperature": 0.0}
        elif cold:
            # Other integrations disagree on per-call options, but read their own field.
            llm = llm.model_copy(update={"temperature": 0.0})
        names = _methods(llm)
        sync, async_ = (getattr(llm, name) for name in names)
        request = prompt if names[0] == "complete" else [ChatMessage(role="user", content=prompt)]

        async def without_blocking(*args: Any, **kwargs: Any) -> Any:
            if not (_inherits_blocking(llm, names[1]) or _has_loop_bound_client(llm)):
                try:
                    return await async_(*args, **kwargs)
                except NotImplementedError:
                    pass
                except RuntimeError as error:
                    if "Event loop is closed" not in str(error):
                        raise
            return await threads.run(lambda: sync(*args, **kwargs))

        ledger.add("llm_calls")
        response = await calls.either(sync, without_blocking, request, **options)
        text = response.message.content if isinstance(response, ChatResponse) else response.text
        reported = {name: response.additional_kwargs.get(name) for name in ("prompt_tokens", "completion_tokens")}
        counts = {name: count for name, count in reported.items() if isinstance(count, int)}
        for name, count in counts.items():
            ledger.add(name, count)
        # A reply becomes a grade's reason or a search query.
        return Reply(without_keys(text or "", *keys_of(self.llm)), **counts)

    def __repr__(self) -> str:
        return f"LLMCaller({type(self.llm).__name__})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "LLMCaller":
        return LLMCaller(self.llm, self.timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        # LlamaIndex deletes what it cannot pickle from the object being pickled, so it gets a copy.
        return LLMCaller, (keyless_copy(self.llm), self.timeout)


def _is_openai(llm: BaseLLM) -> bool:
    module = sys.modules.get("llama_index.llms.openai")
    return module is not None and isinstance(llm, module.OpenAI)


def _methods(llm: BaseLLM) -> tuple[str, str]:
    try:
        return ("chat", "achat") if llm.metadata.is_chat_model else ("complete", "acomplete")
    except ValueError:
        if not _is_openai(llm):
            raise
        # OpenAI's public methods all look the model up in a fixed list first.
        return "_chat", "_achat"


def _takes_temperature(llm: BaseLLM) -> bool:
    reasoning = getattr(sys.modules.get("llama_index.llms.openai.utils"), "O1_MODELS", ())
    return "temperature" in type(llm).model_fields and getattr(llm, "model", "") not in tuple(reasoning)


def _has_loop_bound_client(llm: Any) -> bool:
    """OpenAI's cached async client fails on a second event loop, so its sync one is used, unless the user gave one."""
    if not _is_openai(llm) or llm._async_http_client is not None:
        return False
    return llm._aclient is None or bool(llm._aclient.api_key == llm.api_key)


def _inherits_blocking(llm: BaseLLM, method: str) -> bool:
    """`CustomLLM`'s async methods only call the sync ones, which would block the loop."""
    return next(kind for kind in type(llm).__mro__ if method in vars(kind)) is CustomLLM
