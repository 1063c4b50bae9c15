"""The bodies of requests and replies."""

import unicodedata
from typing import Self

from llama_index.core.schema import NodeWithScore
from pydantic import BaseModel, ConfigDict, Field, field_validator

from llama_index_crag import AnswerOutcome, Correction, RequestKind, Verdict

_BLANKS = "\u115f\u1160\u2800\u3164\uffa0"
"""Invisible, though Unicode files them as letters or symbols."""


def _is_blank(text: str) -> bool:
    """Whether the text has no letter, digit, punctuation or symbol that can be seen."""
    return not any(unicodedata.category(char)[0] in "LNPS" and char not in _BLANKS for char in text)


class NewDocument(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)
    file_name: str = Field(min_length=1, max_length=255)
    text: str = Field(min_length=1)

    @field_validator("text", mode="before")
    @classmethod
    def _has_text(cls, text: object) -> object:
        if isinstance(text, str) and _is_blank(text):
            raise ValueError("the document is blank. Send its text")
        return text


class Added(BaseModel):
    document_id: str
    chunks: int


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)
    question: str = Field(min_length=1, max_length=2000)
    top_k: int = Field(5, ge=1, le=20, strict=True)

    @field_validator("question")
    @classmethod
    def _can_be_seen(cls, question: str) -> str:
        if _is_blank(question):
            raise ValueError("the question has no visible character. Send its text")
        return question


class Source(BaseModel):
    """`score` is the grade. A web page has its address as `file_name`, and neither id nor index."""

    file_name: str
    document_id: str | None
    chunk_index: int | None
    score: float | None

    @classmethod
    def of(cls, node: NodeWithScore) -> Self:
        metadata = node.metadata
        score = metadata["crag"]["score"]
        if metadata["crag"]["web"]:
            return cls(file_name=metadata.get("url") or "web", document_id=None, chunk_index=None, score=score)
        name = metadata["file_name"]
        index = metadata["chunk_index"]
        return cls(file_name=name, document_id=node.node.ref_doc_id, chunk_index=index, score=score)


class Evaluation(BaseModel):
    has_answer: bool
    confidence: float
    reason: str


class Answer(BaseModel):
    answer: str
    sources: list[Source]
    retrieval_evaluation: Evaluation

    @classmethod
    def of(cls, text: str, correction: Correction) -> Self:
        sources = [Source.of(node) for node in evidence(correction)]
        settled = correction.request is RequestKind.OVERVIEW or (
            correction.final_verdict is Verdict.CORRECT and not correction.passed_through
        )
        evaluation = Evaluation(
            has_answer=bool(sources) and settled and correction.outcome is not AnswerOutcome.PARTIAL,
            confidence=max((s.score for s in sources if s.score is not None), default=correction.confidence),
            reason=_reason(correction),
        )
        return cls(answer=text, sources=sources, retrieval_evaluation=evaluation)


def evidence(correction: Correction) -> list[NodeWithScore]:
    """What the answer rests on. A refusal or small talk rests on nothing, and a notice is no source."""
    nodes = () if correction.refused or correction.request is RequestKind.SMALL_TALK else correction.nodes
    return [node for node in nodes if "chunk_index" in node.metadata or node.metadata["crag"].get("web")]


_VERDICTS = {
    Verdict.CORRECT: "The documents answer the question.",
    Verdict.AMBIGUOUS: "The documents are near the subject, but may not answer the question.",
    Verdict.INCORRECT: "The documents do not answer the question.",
}


def _finding(correction: Correction) -> str:
    if correction.outcome is AnswerOutcome.PARTIAL:
        return "The evidence answers only a part of the question."
    if correction.passed_through:
        return "The request seeks no single fact, so nothing was graded."
    if correction.ungraded:
        which = "Some" if any(grade.verdict for grade in correction.grades) else "The"
        return f"{which} documents could not be graded."
    if correction.verdict is Verdict.INCORRECT and correction.outcome is AnswerOutcome.DOCUMENTS:
        return "The retrieved documents seemed unrelated, but the generator found an answer."
    return _VERDICTS[correction.verdict]


def _reason(correction: Correction) -> str:
    parts = [_finding(correction)]
    if any(grade.kept for look in correction.looks for grade in look.grades):
        parts.append("A second search of the documents added evidence.")
    if any(hop.blocked == "budget" for hop in correction.hops):
        parts.append("The web was not searched: today's search budget is spent.")
    elif correction.from_web:
        parts.append("Evidence from the web was added.")
    elif correction.hops:
        parts.append("The web search failed." if correction.hops[-1].error else "The web added nothing.")
    if correction.refused and correction.nodes:
        parts.append("The generator found no answer in the evidence.")
    return " ".join(parts)
