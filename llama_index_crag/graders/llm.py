"""Grading by any LlamaIndex LLM."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.schema import NodeWithScore

from llama_index_crag.errors import GradingError, LLMError
from llama_index_crag.graders.base import AT_ONCE, Grade, Pair, TwoModeGrader, ask_each, distinct_pairs, settings_of
from llama_index_crag.graders.llm_images import ImageViewer
from llama_index_crag.graders.llm_prompt import (
    Cases,
    Examples,
    GradeScale,
    Piece,
    Rubric,
    group_into_calls,
    pack_into_calls,
    pieces_of,
    reply_tokens_for,
    write_prompt,
    write_shared_prompt,
)
from llama_index_crag.graders.llm_reply import SURE, Mark, read_reply
from llama_index_crag.graders.local.score import is_echo
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.llm_caller import LLMCaller, LLMTimeoutError
from llama_index_crag.runtime.llm_dialects import LLMLimits
from llama_index_crag.runtime.nodes import has_image, text_of
from llama_index_crag.runtime.options import Seconds, checked
from llama_index_crag.text.question import RequestKind, read_request
from llama_index_crag.verdict import Thresholds

TOGETHER = "together"
"""The signal on passages that answer only when combined."""


class LLMGrader(TwoModeGrader):
    """Grades with any LlamaIndex LLM. One call scores every node, gives the reasons and picks the strips to keep.

    A failed call or an unreadable reply gives "could not grade". `grade_many` puts up to 8 questions into one call, so
    the LLM then sees other questions' passages.

    Args:
        llm: The LLM to ask. None of its settings is changed.
        prompt: A string such as `"A draft never answers."`, which is added to the built-in instructions, or a template
            with `{question}` and `{passages}` (or `{query_str}` and `{context_str}`), which replaces them.
        examples: Graded passages for the LLM to imitate, each an `Example`, or a tuple or dict of its fields.
        scale: `"numeric"` asks for a number from 0 to 1. `"labels"` asks for yes, partly or no.
        thresholds: The scores at which the verdicts change. With None, 0.7 is Correct and below 0.3 is Incorrect.
        timeout: Seconds for one set of texts, or one image. With None, each call has the LLM's own timeout, or 120.
        images: Whether to show image nodes to the LLM. Pass False if your server drops images without an error.
    """

    @checked
    def __init__(
        self,
        llm: BaseLLM | LLMCaller,
        *,
        prompt: str | BasePromptTemplate | None = None,
        examples: Examples = (),
        scale: GradeScale = "numeric",
        thresholds: Thresholds | None = None,
        timeout: Seconds | None = None,
        images: bool = True,
    ) -> None:
        self._rubric = Rubric.of(prompt, examples, scale)
        if isinstance(llm, LLMCaller):
            self._caller = llm if timeout is None else LLMCaller(llm.llm, timeout)
        else:
            self._caller = LLMCaller(llm, timeout)
        self._viewer = ImageViewer(self._caller, images)
        if thresholds is not None:
            self.thresholds = thresholds

    @property
    def llm(self) -> BaseLLM:
        """The LLM that grades."""
        return self._caller.llm

    @property
    def timeout(self) -> float:
        """The timeout in seconds: the one that was given, or else the LLM's own, or else 120."""
        return self._caller.timeout

    @property
    def sees_images(self) -> bool:
        """Whether image nodes are shown to the LLM. This turns false once the LLM is found not to take images."""
        return self._viewer.is_able

    def _version_parts(self) -> object:
        prompts = [write_prompt("", [], replace(self._rubric, broad=broad)) for broad in (False, True)]
        return settings_of(self.llm), prompts

    def __repr__(self) -> str:
        return f"LLMGrader({type(self.llm).__name__})"

    async def grade_with(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Internal: grade the texts together, and each image in a call of its own."""
        rubric = replace(self._rubric, broad=_is_broad(question))
        if not any(map(has_image, nodes)):
            return await self._grade_texts(calls, question, nodes, rubric)
        images = [place for place, node in enumerate(nodes) if has_image(node) and self.sees_images]
        texts = [place for place, node in enumerate(nodes) if text_of(node).strip() or not has_image(node)]
        look = partial(self._viewer.grade, calls, question, [nodes[place] for place in images], rubric)
        if len(images) == len(nodes):
            # Captions need a call only where their images went ungraded.
            seen = await look()
            texts = [place for place in texts if seen[place].score is None]
            read = await self._grade_texts(calls, question, [nodes[place] for place in texts], rubric)
        else:
            reading = partial(self._grade_texts, calls, question, [nodes[place] for place in texts], rubric)
            read, seen = await calls.alongside(reading, look)
        by_text = dict(zip(texts, read, strict=True))
        grades = [by_text.get(place, Grade(None, "it has no text")) for place in range(len(nodes))]
        for place, grade in zip(images, seen, strict=True):
            by_caption = replace(grades[place], warning=f"An image was not graded: {grade.reason}")
            grades[place] = by_caption if grade.score is None else grade
        return grades

    async def _grade_texts(
        self, calls: Calls, question: str, nodes: Sequence[NodeWithScore], rubric: Rubric
    ) -> list[Grade]:
        if not nodes:
            return []
        began = time.monotonic()
        try:
            limits = await self._caller.limits(calls)
            batches = await calls.compute(pack_into_calls, question, nodes, limits, rubric)
        except LLMError as error:
            return [_failed(error)] * len(nodes)
        except GradingError as error:
            return [Grade(None, str(error))] * len(nodes)
        by_node: list[list[Grade]] = [[] for _ in nodes]
        failure = None
        for batch in batches:
            # An LLM that has failed, after its own retries, is not made to fail again for each further batch.
            if failure is None:
                prompt = write_prompt(question, batch, rubric)
                room = reply_tokens_for(len(batch), limits)
                try:
                    reply = await self._caller.ask(calls, prompt, spent=time.monotonic() - began, reply_tokens=room)
                    found = _grades_of(batch, await calls.compute(read_reply, reply, prompt, len(batch)))
                except LLMError as error:
                    failure = _failed(error)
            for place, piece in enumerate(batch):
                by_node[piece.node].append(failure or found[place])
        grades = [self._merge_pieces(pieces) for pieces in by_node]
        return await calls.compute(_zero_echoes, question, nodes, grades)

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: grade several pairs in each call, and ask again about any pair that a reply missed."""
        try:
            limits = await self._caller.limits(calls)
        except LLMError as error:
            return [[_failed(error)] * len(nodes) for _, nodes in pairs]
        unique, places = distinct_pairs(pairs)
        # A user's template has room for one question.
        groups = [] if self._rubric.template else await calls.compute(self._group_pairs, unique, limits)
        asks = [partial(self._grade_shared, calls, group, limits) for group in groups]
        rows: dict[int, list[Grade]] = {}
        for found in await calls.gather(asks, AT_ONCE):
            for place, grades in found.items():
                rows[place] = await calls.compute(_zero_echoes, *unique[place], grades)
        missed = [place for place in range(len(unique)) if place not in rows]
        asked_alone = await ask_each(calls, self, [unique[place] for place in missed])
        rows.update(zip(missed, asked_alone, strict=True))
        return [list(rows[place]) for place in places]

    def _group_pairs(self, pairs: Sequence[Pair], limits: LLMLimits) -> list[Cases]:
        """The cases of each shared call. Broad requests have instructions, and so calls, of their own."""
        groups = []
        for broad in (False, True):
            alike = {
                place: (question, pieces_of(nodes))
                for place, (question, nodes) in enumerate(pairs)
                if nodes and _is_broad(question) == broad and not any(map(has_image, nodes))
            }
            groups += group_into_calls(alike, limits.context_window, replace(self._rubric, broad=broad))
        return [group for group in groups if len(group) > 1]

    async def _grade_shared(self, calls: Calls, group: Cases, limits: LLMLimits) -> dict[int, list[Grade]]:
        """The cases that the reply grades in full. The others are left to be asked alone."""
        cases = list(group.values())
        first_question, _ = cases[0]
        prompt = write_shared_prompt(cases, replace(self._rubric, broad=_is_broad(first_question)))
        count = sum(len(pieces) for _, pieces in cases)
        try:
            reply = await self._caller.ask(calls, prompt, reply_tokens=reply_tokens_for(count, limits))
        except LLMTimeoutError as error:
            # Asked alone, each case would wait for a second timeout.
            failure = _failed(error)
            return {place: [failure] * len(pieces) for place, (_, pieces) in group.items()}
        except LLMError:
            return {}
        marks = await calls.compute(partial(read_reply, reply, prompt, count, shared=True))
        if marks[-1].score is None:
            return {}  # It may have counted from P1 again in each case, and then no id can be trusted.
        remaining = iter(marks)
        rows = {place: _grades_of(pieces, list(islice(remaining, len(pieces)))) for place, (_, pieces) in group.items()}
        return {place: row for place, row in rows.items() if all(grade.score is not None for grade in row)}

    def _merge_pieces(self, pieces: Sequence[Grade]) -> Grade:
        """A node takes its best piece's grade. If that is not Correct and a piece went ungraded, so does the node."""
        best = max(pieces, key=lambda grade: grade.score or 0.0)
        unread = next((grade for grade in pieces if grade.score is None), None)
        if unread is not None and (best.score is None or best.score < self.thresholds.correct):
            return unread
        if best.picks is None:
            return best
        picks = sorted({span for grade in pieces for span in grade.picks or ()})
        return replace(best, picks=tuple(picks))


def _failed(error: LLMError) -> Grade:
    return Grade(None, f"the LLM call failed: {error}")


def _is_broad(question: str) -> bool:
    return read_request(question).kind is RequestKind.BROAD


def _zero_echoes(question: str, nodes: Sequence[NodeWithScore], grades: Sequence[Grade]) -> list[Grade]:
    return [
        Grade(0.0, "only repeats the question") if grade.score and is_echo(question, text_of(node)) else grade
        for node, grade in zip(nodes, grades, strict=True)
    ]


def _grades_of(pieces: Sequence[Piece], marks: Sequence[Mark]) -> list[Grade]:
    is_joint_answer = sum(mark.together for mark in marks) > 1
    grades = []
    for piece, mark in zip(pieces, marks, strict=True):
        picks = tuple(span for number, span in enumerate(piece.strips, 1) if number in mark.keep)
        grade = Grade(mark.score, mark.reason, picks=picks or None)
        if mark.together and is_joint_answer:
            reason = f"answers together with other passages (alone {mark.score:.2f}: {mark.reason})"
            grade = replace(grade, score=max(mark.score or 0, SURE), reason=reason, signals={TOGETHER: 1.0})
        grades.append(grade)
    return grades
