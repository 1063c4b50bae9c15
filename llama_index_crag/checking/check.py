"""The options of the check, and running it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from llama_index.core.llms import LLM
from llama_index.core.schema import MetadataMode, NodeWithScore

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.checking.llm import check_with_llm
from llama_index_crag.checking.local import check_locally
from llama_index_crag.checking.terms import sentences_of
from llama_index_crag.correction.again import spending
from llama_index_crag.correction.record import Correction
from llama_index_crag.errors import LLMError
from llama_index_crag.llm import TIMEOUT, LLMCaller

_CHOICES = ("flag", "retry", "refuse")


@dataclass(frozen=True)
class CheckAnswer:
    """
    Args:
        on_unsupported: "flag" the sentences; "retry", which searches again and regenerates once; or "refuse".
            A stream is only ever flagged.
        llm: adds one call to the local check. By default the corrector's LLM, if it has one; False for none.
        timeout: seconds for that call.
    """

    on_unsupported: Literal["flag", "retry", "refuse"] = "flag"
    llm: LLM | Literal[False] | None = field(default=None, repr=False)
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        if self.on_unsupported not in _CHOICES:
            raise ValueError(f"on_unsupported={self.on_unsupported!r} is not known; choose one of {_CHOICES}.")


@dataclass(frozen=True)
class Checker:
    on_unsupported: str
    llm: LLMCaller | None

    async def check(
        self, calls: Calls, correction: Correction, texts: Sequence[str], nodes: Sequence[NodeWithScore]
    ) -> Correction:
        """The correction, with the sentences of `texts` that `nodes` do not support."""
        sentences = list(dict.fromkeys(sentence for text in texts for sentence in sentences_of(text)))
        evidence = [node.node.get_content(MetadataMode.LLM) for node in nodes]
        failing = await calls.compute(check_locally, correction.question, sentences, evidence)
        if self.llm and not all(failing):
            with ledger.opened() as spent:
                try:
                    more = await check_with_llm(calls, self.llm, correction.question, sentences, evidence)
                    failing = [local or other for local, other in zip(failing, more, strict=True)]
                except LLMError as error:
                    warning = f"The answer had only the local check, because the LLM failed: {error}"
                    correction = replace(correction, warnings=(*correction.warnings, warning))
            correction = spending(correction, spent)
        return replace(correction, unsupported=tuple(s for s, fails in zip(sentences, failing, strict=True) if fails))


def checker_of(option: object, default: LLMCaller | None) -> Checker | None:
    """From the engine's `check_answer`."""
    if option is False or option is None:
        return None
    option = CheckAnswer() if option is True else option
    if not isinstance(option, CheckAnswer):
        raise TypeError("check_answer= takes True, False or a CheckAnswer, such as CheckAnswer('retry').")
    llm = default.llm if option.llm is None and default else option.llm
    return Checker(option.on_unsupported, None if llm is None or llm is False else LLMCaller(llm, option.timeout))
