"""From a corrected run to a response: the answer, further ones after a gap, the check and a late hand-over.

Whatever is learnt from the answer goes into the run. When the answer is over, which for a stream is when it has been
read, the run's record is written into the notes and reported.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from llama_index.core.response_synthesizers import Accumulate, BaseSynthesizer
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_crag.answer.check import CheckAnswer, check_answer
from llama_index_crag.answer.gap import Gap
from llama_index_crag.answer.prompts import asks_for_gap_line, can_report_gap, has_generator, is_structured, with_rules
from llama_index_crag.answer.refusal import DEFAULT_REFUSAL
from llama_index_crag.answer.reply import Reply, with_each_answer
from llama_index_crag.answer.search_again import may_search_after_gap, search_after_gap, search_for_support
from llama_index_crag.answer.stream import Stream, follow_stream, name_failure
from llama_index_crag.correction.decline import hand_over
from llama_index_crag.correction.notes import SMALL_TALK_NOTICE, notice_node, write_record
from llama_index_crag.correction.record import KEY, LOCAL, AnswerOutcome, is_from_web
from llama_index_crag.correction.run import Run
from llama_index_crag.monitoring.monitor import Reporter
from llama_index_crag.runtime.calls import AWAITING
from llama_index_crag.runtime.nodes import copy_of, text_of
from llama_index_crag.runtime.secrets import describe_error
from llama_index_crag.sources.base import Source
from llama_index_crag.text.clean import without_thinking
from llama_index_crag.text.words import content_words
from llama_index_crag.verdict import Verdict

EMPTY = "Empty Response"
"""What a stock synthesizer answers when the generator gave nothing, or raised a ValueError."""
_STALE_NOTE = "\n\n(This rests on a source that may be out of date: "
NO_ANSWER = "The generator gave no answer."
NEVER_REFUSES = (
    "Policy(ambiguous='answer_then_search') searches when the generator finds a gap, but the prompt gives it no way to "
    "say so. Put GAP_RULE into your template."
)


@dataclass
class StructuredRefusal(PydanticResponse):
    """No instance of the user's `output_cls` can be made up, so `response` is None and `str()` gives the refusal."""

    refusal: str = DEFAULT_REFUSAL

    def __str__(self) -> str:
        return self.refusal

    def get_response(self) -> Response:
        return Response(self.refusal, self.source_nodes, self.metadata)


@dataclass(frozen=True)
class _Answer:
    """A response, what it says is missing, and the texts in it that could be right or wrong."""

    response: RESPONSE_TYPE
    gap: Gap | None = None
    claims: Sequence[str] = ()


@dataclass(eq=False)
class Answering:
    """The answering of one run. It never holds the response, which would keep an abandoned stream alive.

    Args:
        refusal: the text that the user wants whenever nothing answers. None leaves the words to the generator.
        retry_source: gives the engine's retriever as a source. Without it, as for `synthesize`, an unsupported answer
            is not retried, and a refusal is not handed over.
        context: what the generator gets, where that is not `run.nodes`.
        is_reported: whether the monitor has been told of this run already, as it has by `retrieve`.
        on_new_evidence: is awaited when a search after a gap has added evidence, before the generator gets it.
    """

    run: Run
    query: QueryBundle
    synthesizer: BaseSynthesizer
    refusal: str | None
    check: CheckAnswer | None
    reporter: Reporter
    retry_source: Callable[[], Source] | None = None
    context: Sequence[NodeWithScore] = ()
    extra_sources: Sequence[NodeWithScore] | None = None
    is_reported: bool = False
    on_new_evidence: Callable[[], Awaitable[None]] | None = None
    _lone_note: dict[str, Any] = field(default_factory=dict)
    """Carries the record in a response that may have no evidence node."""
    _asked: BaseSynthesizer | None = None
    """The synthesizer as it was last asked, with its rules. It is None until the generator has been called."""
    _answers: int = 0
    _wants_gap_line: bool = True
    _earlier_notes: list[dict[str, Any]] = field(default_factory=list)
    """Those of evidence that has since been recomposed. An answer that stands still lists its nodes."""

    async def respond(self) -> RESPONSE_TYPE:
        run = self.run
        try:
            answer = await self._answer_filling_gaps()
            response = answer.response
            if not isinstance(response, Stream):
                await self._accept(answer)
                if run.unsupported and not run.refused and self._on_unsupported == "retry" and self.retry_source:
                    response = await self._answer_with_more_support(self.retry_source()) or response
            if not isinstance(response, Stream):
                is_withdrawn = run.unsupported and self._on_unsupported == "refuse"
                if is_withdrawn:
                    run.refused_by = run.refused_by or "check"
                if await self._hand_over_late() or is_withdrawn:
                    response = self._refuse()
        except BaseException as error:
            run.answered_from = None
            self.publish(None, name_failure(error))
            raise
        if isinstance(response, Stream):
            write_record(run.record(), self._lone_note, *self._earlier_notes)
            # The user's own code may tell who is asking by its thread, which a stream's reader need not share.
            needs_this_thread = run.calls is not AWAITING and run.index is not None and run.index.runs_users_code
            await follow_stream(response, self, choose_now=needs_this_thread)
        else:
            self.publish(str(response) if self.reporter.monitor.listening else None)
        return response

    # Answering again after a gap. For a stream, its wrapper takes these steps before the user sees a token.

    async def _answer_filling_gaps(self) -> _Answer:
        best = last = self._read(await self._generate())
        while last.gap and (response := await self.answer_again(last.gap)):
            last = self._read(response)
            if not (last.gap and best.gap and last.gap.is_worse_than(best.gap)):
                best = last
        return best

    @property
    def may_answer_again(self) -> bool:
        return self._asked is not None and (may_search_after_gap(self.run) or self._has_added_gap_rule)

    @property
    def _has_added_gap_rule(self) -> bool:
        return self._asked is not None and asks_for_gap_line(self._asked) and not asks_for_gap_line(self.synthesizer)

    async def answer_again(self, gap: Gap) -> RESPONSE_TYPE | None:
        """Search for what is missing, and answer once more. None if the last answer stands.

        A generator that garbles its first gap line is asked again as plain RAG would ask it. Such a line is no reason
        to search, and further text would only distract such a model.
        """
        if gap.is_garbled and self._has_added_gap_rule and self._answers == 1:
            self._wants_gap_line, self.run.index = False, None
        elif not await self._add_evidence(gap):
            return None
        try:
            return await self._generate()
        except Exception as error:
            self.let_last_answer_stand(error)
            return None

    async def _add_evidence(self, gap: Gap) -> bool:
        run = self.run
        if not may_search_after_gap(run):
            return False
        self._earlier_notes += [node.node.metadata[KEY] for node in run.nodes]
        # A synthesizer that answers from each node alone would only refuse the same nodes again.
        start_afresh = gap.is_total and isinstance(self.synthesizer, Accumulate)
        if not await search_after_gap(run, gap, start_afresh=start_afresh):
            return False
        if self.on_new_evidence:
            await self.on_new_evidence()
        added_by_caller = [node for node in self.context if not start_afresh and KEY not in node.node.metadata]
        self.context = added_by_caller and [*run.nodes, *added_by_caller]
        return True

    def let_last_answer_stand(self, error: Exception) -> None:
        self.run.warnings.append(f"The first answer stands, because the second failed: {describe_error(error)}")

    async def _answer_with_more_support(self, retriever: Source) -> RESPONSE_TYPE | None:
        """None if the second answer fails, so that the first stands with its flags."""
        run, flagged = self.run, self.run.unsupported
        self._earlier_notes += [node.node.metadata[KEY] for node in run.nodes]
        await search_for_support(run, retriever)
        try:
            answer = self._read(await self._generate())
        except Exception as error:
            run.unsupported = flagged
            self.let_last_answer_stand(error)
            return None
        await self._accept(answer)
        return answer.response

    @property
    def _on_unsupported(self) -> str:
        return self.check.on_unsupported if self.check and not self.run.shadow else "flag"

    # One answer.

    async def _generate(self) -> RESPONSE_TYPE:
        run, nodes = self.run, list(self.context or self.run.nodes)
        if not nodes and not run.shadow:
            if run.refused:
                return self._refuse()
            nodes = [notice_node(run.record(), SMALL_TALK_NOTICE)]
            self._lone_note = nodes[0].node.metadata[KEY]
        asked = self.synthesizer
        if not (run.shadow or run.is_small_talk):
            asked = with_rules(
                asked,
                self.refusal,
                has_web_text=any(map(is_from_web, nodes)),
                wants_gap_line=self._wants_gap_line,
                is_checked=bool(self.check),
            )
        try:
            response = await run.calls.either(
                asked.synthesize,
                asked.asynthesize,
                query=self.query,
                nodes=nodes,
                additional_source_nodes=self.extra_sources,
            )
        except ValueError as error:
            # Where a structure was asked for, LlamaIndex's parser raises on a bare refusal, and quotes it.
            if run.shadow or self._refusal_text not in str(error):
                raise
            response = self._refuse()
        self._asked, self._answers = asked, self._answers + 1
        if not nodes:
            response.metadata = {**(response.metadata or {}), KEY: self._lone_note}
        return response

    def start_reply(self) -> Reply:
        has_gap_rule = self._asked is not None and asks_for_gap_line(self._asked)
        is_verbatim = self.run.shadow and not has_gap_rule
        return Reply((self._refusal_text, DEFAULT_REFUSAL), has_gap_rule=has_gap_rule, is_verbatim=is_verbatim)

    def _whole_reply(self, text: str) -> Reply:
        reply = self.start_reply()
        reply.add(text, is_last=True)
        return reply

    def _read(self, response: RESPONSE_TYPE) -> _Answer:
        """Find the answer's gap, and make its text what the user is to see. A stream is read by its wrapper."""
        run = self.run
        if self._asked is None or isinstance(response, Stream):
            return _Answer(response)
        if isinstance(response, StructuredRefusal):
            return _Answer(response, Gap(is_total=True))
        if isinstance(response, PydanticResponse):
            fields = _texts_in(response.response and response.response.model_dump(mode="json"))
            replies = [self._whole_reply(text) for text in fields if text.strip()]
            gap = next((reply.gap for reply in replies if reply.gap), None)
            return _Answer(response, gap, [reply.text for reply in replies if not reply.is_only_a_refusal])
        text = response.response or ""
        if not text and not has_generator(self.synthesizer):
            return _Answer(response)
        if run.shadow:
            reply = self._whole_reply(text)
            response.response = response.response and reply.text
            return _Answer(response, None, _claims_in(reply))
        if text == EMPTY or not text.strip():
            run.warnings.append(NO_ANSWER if self._answers == 1 else "The second answer was empty.")
            return _Answer(self._refuse(), Gap(is_total=True, is_wordless=True))
        if text.startswith("Response 1: "):  # The "accumulate" modes answer from each node alone.
            text = with_each_answer(text, self._refusal_if_empty)
        reply = self._whole_reply(text)
        if (gap := reply.gap) and gap.is_total and (self.refusal is not None or not reply.text.strip()):
            reply = self._whole_reply(self._refusal_text)
        response.response = reply.text + self._stale_note(gap)
        return _Answer(response, gap, _claims_in(reply))

    def _refusal_if_empty(self, answer: str) -> str:
        if answer == EMPTY:
            return self._refusal_text
        return answer if self._whole_reply(answer).text.strip() else f"{answer}\n{self._refusal_text}"

    async def finish_stream(self, reply: Reply) -> str:
        """The text to stream last. A stream cannot be taken back, so a holding message follows its refusal."""
        if self._asked is None:
            return ""
        await self._accept(_Answer(Response(reply.text), reply.gap, _claims_in(reply)))
        if self.run.shadow:
            return ""
        if reply.is_blank:
            self.run.warnings.append(NO_ANSWER)
        ending = self._stale_note(reply.gap) if reply.text.strip() else self._refusal_text
        return ending + (f"\n\n{self.run.message}" if await self._hand_over_late() and self.run.message else "")

    def _stale_note(self, gap: Gap | None) -> str:
        given = set() if gap and gap.is_total else {node.node_id for node in self.run.nodes}
        grades = self.run.record().all_grades
        reasons = {g.stale: None for g in grades if g.stale and g.kept and g.source_id in given}
        return f"{_STALE_NOTE}{'; '.join(reasons)}.)" if reasons else ""

    async def _accept(self, answer: _Answer) -> None:
        """Note the outcome of the answer that the user gets, and check it."""
        run = self.run
        await self._check(answer.claims)
        if run.shadow or self._asked is None:
            return
        if answer.gap and answer.gap.is_total:
            run.refused_by = "generator"
        elif answer.gap:
            run.answered_from = AnswerOutcome.PARTIAL
        elif answer.claims and run.nodes and not run.is_small_talk:
            origin = _find_origin(run, " ".join(answer.claims))
            # An answer vouches for doubtful documents only if the generator could have said that they fall short.
            is_doubtful = origin is AnswerOutcome.DOCUMENTS and run.final_verdict is not Verdict.CORRECT
            if not is_doubtful or can_report_gap(self._asked, self.refusal):
                run.answered_from = origin
            elif run.parts.policy.answers_first:
                run.warnings.append(NEVER_REFUSES)

    async def _check(self, claims: Sequence[str]) -> None:
        nodes = self.context or self.run.nodes
        if not (self.check and claims and nodes) or self.run.is_small_talk:
            return
        if not self.run.skipped:
            await check_answer(self.run, self.check, claims, nodes)
        elif self.run.shadowing:
            copies = [copy_of(node) for node in nodes]
            self.run.shadowing.after_grading(partial(check_answer, check=self.check, texts=claims, nodes=copies))

    async def _hand_over_late(self) -> bool:
        """Tell a person of a refusal by the generator or the check, if the policy asks. Returns whether it did."""
        run = self.run
        is_late_refusal = run.refused and self._asked is not None and not (run.shadow or run.is_small_talk)
        if not (is_late_refusal and self.retry_source and run.parts.policy.hands_over_late):
            return False
        await hand_over(run)
        return True

    @property
    def exact_refusal(self) -> str | None:
        return None if self.run.shadow or self._asked is None else self.refusal

    @property
    def _refusal_text(self) -> str:
        return self.refusal or DEFAULT_REFUSAL

    def _refuse(self) -> RESPONSE_TYPE:
        text, metadata = self.run.message or self._refusal_text, {KEY: self._lone_note}
        response = _fixed_response(text, self.synthesizer, metadata, is_async=self.run.calls is AWAITING)
        response.source_nodes = list(self.run.nodes)
        return response

    def publish(self, answer: str | None, failure: str = "") -> None:
        correction = self.run.record()
        write_record(correction, self._lone_note, *self._earlier_notes)
        self.reporter.warnings.warn_all(correction.warnings)
        if not self.is_reported:
            self.reporter.report(self.run, correction, answer, failure)


def _claims_in(reply: Reply) -> list[str]:
    return [] if reply.is_only_a_refusal or reply.text == EMPTY else [without_thinking(reply.text)]


def _find_origin(run: Run, answer: str) -> AnswerOutcome:
    """Whether an answer came from the documents or from a fallback.

    Given evidence of both, it came from the one that holds more of its words. With as many in each, it came from the
    fallback if the search raised the verdict.
    """
    given = [(graded, graded.text[slice(*span)]) for graded, kept in run.evidence.items() for span in kept.spans]
    found = [text for graded, text in given if graded.source and not graded.source.retry]
    own = [text for graded, text in given if not graded.source or graded.source.retry]
    for node in run.resumed.nodes if run.resumed else ():
        (own if node.node.metadata[KEY]["origin"] == LOCAL else found).append(text_of(node))
    if not found or not own or run.searched_after_gap:
        return AnswerOutcome.FALLBACK if found else AnswerOutcome.DOCUMENTS
    said = set(content_words(answer)) - set(content_words(run.question))
    in_found, in_own = (len(said.intersection(content_words(" ".join(texts)))) for texts in (found, own))
    is_found = (in_found, run.final_verdict.rank) > (in_own, run.judgement.verdict.rank)
    return AnswerOutcome.FALLBACK if is_found else AnswerOutcome.DOCUMENTS


def _texts_in(output: object) -> Iterator[str]:
    """Each string and number of a dumped model, as text."""
    if isinstance(output, dict | list):
        for item in output.values() if isinstance(output, dict) else output:
            yield from _texts_in(item)
    elif isinstance(output, str | int | float) and not isinstance(output, bool):
        yield str(output)


# LlamaIndex has no public way to read or set a synthesizer's type of response, so these two use its privates.


def with_streaming(synthesizer: BaseSynthesizer, streaming: bool) -> BaseSynthesizer:
    """A shallow copy that streams or does not. The original may be serving other requests."""
    twin = copy(synthesizer)
    twin._streaming = streaming
    return twin


def _fixed_response(
    text: str, synthesizer: BaseSynthesizer, metadata: dict[str, Any], *, is_async: bool
) -> RESPONSE_TYPE:
    """A fixed text, in the type of response that `synthesizer` would give."""

    async def stream() -> AsyncGenerator[str, None]:
        yield text

    if getattr(synthesizer, "_streaming", False):
        if is_async:
            return AsyncStreamingResponse(stream(), metadata=metadata)
        return StreamingResponse((part for part in [text]), metadata=metadata)
    if is_structured(synthesizer):
        return StructuredRefusal(None, metadata=metadata, refusal=text)
    return Response(text, metadata=metadata)
