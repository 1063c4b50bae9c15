"""What one correction notes down while it runs."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from llama_index.core.schema import NodeWithScore

from llama_index_crag.cleaning import clean_question
from llama_index_crag.codec import from_plain
from llama_index_crag.correction.carrier import attach
from llama_index_crag.correction.evidence import evidence_node, tell_generator
from llama_index_crag.correction.graded import Graded, Judgement
from llama_index_crag.correction.limits import Limits
from llama_index_crag.correction.record import KEY, PASSED_THROUGH, Correction, Hop, NodeGrade, Original, Stage, Usage
from llama_index_crag.nodes import Span, title_of
from llama_index_crag.request import Request, RequestKind, read_request
from llama_index_crag.tenancy import current_tenant
from llama_index_crag.verdict import Verdict


@dataclass(frozen=True)
class Refined:
    spans: tuple[Span, ...] = ()
    dropped: tuple[Span, ...] = ()
    condensed: str = ""


Evidence = Mapping[Graded, Refined]
_NOTHING = Refined()


@dataclass
class Trace:
    asked: str
    question: str
    """`asked`, cleaned. Graders and sources get this one."""
    request: Request
    spent: Mapping[str, Any]
    searches: list[tuple[Hop, list[Graded]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    @classmethod
    def open(cls, asked: str, limits: Limits, spent: Mapping[str, Any]) -> "Trace":
        limits.check_question(asked)
        question = clean_question(asked)
        if not question.strip():
            raise ValueError("The question is blank, so there is nothing to grade the nodes against.")
        return cls(asked, question, read_request(question), spent)

    @property
    def passed_through(self) -> bool:
        return self.request.kind in PASSED_THROUGH

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.stages.append(Stage(name, round(time.perf_counter() - started, 6)))

    def close(self, local: Sequence[Graded], judgement: Judgement, evidence: Evidence, final: Verdict) -> Correction:
        """Build the evidence nodes and the record that they carry."""
        nodes = tuple(_node(graded, refined) for graded, refined in evidence.items() if refined.spans)
        final = Verdict.INCORRECT if evidence and not nodes else final
        if nodes and final is Verdict.AMBIGUOUS and not self.passed_through and not judgement.ungraded:
            tell_generator(nodes[0], "evidence_caution", "the context may not fully answer the question")
        correction = Correction(
            question=self.asked,
            verdict=judgement.verdict,
            final_verdict=final,
            confidence=judgement.confidence,
            nodes=nodes,
            refused=not nodes and self.request.kind is not RequestKind.SMALL_TALK,
            ungraded=judgement.ungraded,
            request=self.request.kind,
            thresholds=judgement.thresholds,
            combine=judgement.combine,
            trusted_above=judgement.trusted_above,
            grades=_grades(local, evidence),
            hops=tuple(replace(hop, grades=_grades(found, evidence)) for hop, found in self.searches),
            warnings=tuple(dict.fromkeys(self.warnings)),
            stages=tuple(self.stages),
            id=uuid4().hex,
            stale=judgement.stale,
            tenant=current_tenant(),
            usage=from_plain(Usage, dict(self.spent)),
            originals=tuple(_original(g) for group in (local, *(found for _, found in self.searches)) for g in group),
            seconds=round(time.perf_counter() - self.started, 6),
        )
        attach(correction)
        return correction


def _node(graded: Graded, refined: Refined) -> NodeWithScore:
    if graded.stale:
        tell_generator(graded.node, "out_of_date", f"{graded.stale}; say so in the answer")
    node = evidence_node(graded, refined.spans)
    note = node.node.metadata[KEY]
    note.update(stale=graded.stale, verbatim=not refined.condensed)
    if refined.condensed:
        node.node.set_content(refined.condensed)
        note.update(spans=[], condensed_from=note["spans"])
    return node


def _original(graded: Graded) -> Original:
    values = map(graded.node.node.metadata.get, ("file_name", "url"))
    return Original(graded.text, *(value if isinstance(value, str) else "" for value in values))


def _grades(graded: Sequence[Graded], evidence: Evidence) -> tuple[NodeGrade, ...]:
    return tuple(
        NodeGrade(
            source_id=g.node.node.node_id,
            title=title_of(g.node),
            score=g.grade.score,
            verdict=g.verdict,
            reason=str(g.grade.reason or ""),
            size=len(g.text),
            kept=sum(end - start for start, end in evidence.get(g, _NOTHING).spans),
            stale=g.stale,
            misnamed=g.misnamed,
            dropped=evidence.get(g, _NOTHING).dropped,
        )
        for g in graded
    )
