"""Grading by the scores of any LlamaIndex reranker."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.postprocessor import LLMRerank, StructuredLLMRerank
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from pydantic import FiniteFloat, Strict

from llama_index_crag.errors import GradingError
from llama_index_crag.graders.base import Grade, TwoModeGrader, settings_of
from llama_index_crag.graders.local.score import is_echo, without_echo
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.llm_caller import keyless_copy
from llama_index_crag.runtime.nodes import copy_of, text_of
from llama_index_crag.runtime.options import checked
from llama_index_crag.runtime.scope import current_callbacks
from llama_index_crag.runtime.secrets import CopiedShallowly, describe_error, keys_in
from llama_index_crag.verdict import Thresholds

ScoreRange = Annotated[tuple[FiniteFloat, FiniteFloat], Strict(False)]  # Not strict, so that a list of two will do.
ScoreScale = Literal["auto", "logit"] | ScoreRange

_PROBE_QUESTION = "How deep is the lake?"
_UNRELATED_TEXT = "Invoices are payable within thirty days."
_LOGIT_UNIT = 2 / math.log(0.7 / 0.3)
"""Puts logits of -2 and 2 at the scores 0.3 and 0.7."""


class RerankerGrader(CopiedShallowly, TwoModeGrader):
    """Grades by the scores of a LlamaIndex reranker, so that grading runs wherever that reranker does.

    A reranker scores relevance, so expect it to trust a passage that is on the topic but lacks the answer. Every node
    is scored, whatever its `top_n`. For an LLM, prefer `LLMGrader`: a reranker's unreadable reply looks like a no.

    Args:
        reranker: A node postprocessor that gives scores. If it holds a key, a client or a model, it cannot be pickled.
        scale: The range `(lowest, highest)` of its scores, or `"logit"`. `"auto"` guesses from the scores, so name the
            scale before you cache or calibrate.
        thresholds: Where the verdicts change, on a scale from 0 to 1. With None, at 0.7 and 0.3.
    """

    @checked
    def __init__(
        self, reranker: BaseNodePostprocessor, scale: ScoreScale = "auto", *, thresholds: Thresholds | None = None
    ) -> None:
        if not isinstance(scale, str) and scale[0] >= scale[1]:
            raise ValueError(f"scale is (lowest, highest), such as (0, 1); got {scale!r}.")
        self.reranker = reranker
        self._by_llm = isinstance(reranker, LLMRerank | StructuredLLMRerank)
        self.scale: ScoreScale = (1, 10) if scale == "auto" and self._by_llm else scale
        self._saw_logits = False  # Kept apart from `scale`, so that grading never changes the version.
        if thresholds is not None:
            self.thresholds = thresholds

    def _version_parts(self) -> object:
        return settings_of(self.reranker), self.scale

    def __repr__(self) -> str:
        return f"RerankerGrader({type(self.reranker).__name__}, scale={self.scale!r})"

    def __getstate__(self) -> dict[str, Any]:
        # LlamaIndex would pickle a key in clear, and reset a private client or model.
        fields = vars(self.reranker)
        private = self.reranker.__pydantic_private__ or {}
        llms = {name: keyless_copy(value) for name, value in fields.items() if isinstance(value, BaseLLM)}
        if any(keys_in(fields | llms)) or any(value is not None for value in private.values()):
            raise TypeError(
                f"{type(self.reranker).__name__} holds a key, a client or a model, so it cannot be pickled safely. "
                "Build the RerankerGrader in the process that uses it."
            )
        return vars(self) | {"reranker": self.reranker.model_copy(update=llms)}

    async def grade_with(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Internal: have the reranker score every node, and map its scores to the range from 0 to 1."""
        shown = await calls.compute(_nodes_to_rank, question, nodes)
        try:
            raw = await self._rank(calls, question, shown)
            scale = await self._find_scale(calls, [score for score in raw.values() if score is not None])
        except Exception as error:
            return [Grade(None, describe_error(error, *keys_in(self.reranker)))] * len(nodes)
        grades = dict.fromkeys(shown, Grade(0.0, "the reranker left it out"))
        grades |= {place: _grade_of(score, scale) for place, score in raw.items()}
        return [grades.get(place, Grade(0.0, "only repeats the question")) for place in range(len(nodes))]

    async def _rank(self, calls: Calls, question: str, nodes: dict[int, NodeWithScore]) -> dict[int, float | None]:
        """Each node's score by place. Nodes that a limit of the reranker's cut off are sent again, but not rejects."""
        reranker = self.reranker
        if isinstance(getattr(reranker, "top_n", None), int):
            reranker = reranker.model_copy(update={"top_n": len(nodes)})
        llm = getattr(reranker, "llm", None)
        callbacks = current_callbacks()
        if isinstance(llm, BaseLLM) and callbacks and not llm.callback_manager.handlers:
            reporting_llm = llm.model_copy(update={"callback_manager": callbacks})
            reranker = reranker.model_copy(update={"llm": reporting_llm})
        scores: dict[int, float | None] = {}
        while len(scores) < len(nodes):
            left = {node.node_id: place for place, node in nodes.items() if place not in scores}
            sent = [copy_of(nodes[place]) for place in left.values()]
            ranked = await calls.either(
                reranker.postprocess_nodes, reranker.apostprocess_nodes, sent, QueryBundle(question)
            )
            for node in ranked:
                is_number = node.score is not None and math.isfinite(node.score)
                scores[left[node.node_id]] = node.score if is_number else None
            if not ranked or self._by_llm:
                break
        return scores

    async def _find_scale(self, calls: Calls, scores: Sequence[float]) -> ScoreScale:
        if self.scale != "auto":
            return self.scale
        if self._saw_logits:
            return "logit"
        if all(abs(score) <= 1 for score in scores):
            return (0, 1)
        # Scores such as 8 and 5 may be logits or marks out of ten. Only a logit is negative for unrelated text.
        if min(scores) >= 0:
            probe = await self._rank(calls, _PROBE_QUESTION, {0: NodeWithScore(node=TextNode(text=_UNRELATED_TEXT))})
            if (probe.get(0) or 0) >= 0:
                raise GradingError(
                    f"The reranker's score {max(scores):.3g} is on an unknown scale. "
                    "Name it, as in RerankerGrader(reranker, scale=(0, 10)) or scale='logit'."
                )
        self._saw_logits = True
        return "logit"


def _nodes_to_rank(question: str, nodes: Sequence[NodeWithScore]) -> dict[int, NodeWithScore]:
    """Copies with distinct ids and no retriever score, which a reranker that only reorders would hand back."""
    shown = {}
    for place, node in enumerate(nodes):
        text = text_of(node)
        if is_echo(question, text):
            continue
        twin = shown[place] = copy_of(node)
        twin.score = None
        if any(other.node_id == node.node_id for other in nodes[:place]):
            twin.node.id_ = f"{node.node_id}#{place}"
        if (rest := without_echo(question, text)) != text:
            twin.node.set_content(rest)
    return shown


def _grade_of(raw: float | None, scale: ScoreScale) -> Grade:
    if raw is None:
        return Grade(None, "the reranker gave no score; one that only reorders cannot grade")
    if isinstance(scale, str):
        score = 0.5 + 0.5 * math.tanh(raw / _LOGIT_UNIT / 2)
    else:
        lowest, highest = scale
        score = (raw - lowest) / (highest - lowest)
        # Far enough below for a negative cosine, or a 0 on a scale from 1.
        if not -1 <= score <= 1.01:
            return Grade(None, f"the reranker's score {raw:.3g} is outside scale={scale}; name its real scale")
    return Grade(min(max(score, 0.0), 1.0), f"the reranker scored it {raw:.3g}", signals={"reranker": float(raw)})
