"""What a conversation has been told, and by whom."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.chat.claims import claim_of
from llama_index_crag.correction.record import KEY, Correction, NodeGrade, Original
from llama_index_crag.nodes import Span
from llama_index_crag.strips import Passage, Refiner, score_by_overlap
from llama_index_crag.strips.recomposing import merged, recompose
from llama_index_crag.strips.splitting import Kind, lay_out, split
from llama_index_crag.verdict import Verdict
from llama_index_crag.words import content_words

ANSWER = "the assistant"
"""The source of a claim that an answer made without evidence."""
LONGEST = 1000
"""Characters, of a fact or of its source's name."""


class State(StrEnum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    CONFLICTED = "conflicted"


@dataclass(frozen=True)
class Fact:
    """A verbatim strip. `time` is when evidence last held it, in seconds since the epoch; `confidence` is its grade."""

    text: str
    source: str
    time: float
    confidence: float
    state: State
    about: tuple[str, ...] = ()
    """Words that tell one product's "Price: 5" from another's: the question's that its passage holds, and the title's
    that it repeats."""

    @property
    def key(self) -> tuple[str, str]:
        return self.text, self.source


def facts_in(correction: Correction, now: float) -> list[Fact]:
    """The evidence's strips that bear on the question. Only those of a current, Correct passage are verified."""
    if correction.refused or correction.passed_through or correction.shadow:
        return []
    asked, facts = set(content_words(correction.question)), {}
    for node, grade, original in _evidence(correction):
        state = State.VERIFIED if grade.verdict is Verdict.CORRECT and not grade.stale else State.UNVERIFIED
        title, counts = set(content_words(grade.title)), Counter(content_words(original.text))
        about = tuple(sorted(asked & (title | set(counts)) | {word for word in title if counts[word] > 1}))
        headings, bearing = _headings(original.text), _bearing_on(correction.question, original.text, grade.title)
        for start, end in _strips(node, original):
            bears = any(first < end and start < last for first, last in bearing)
            if bears and end - start <= LONGEST and (start, end) not in headings:
                fact = Fact(original.text[start:end], source_of(grade, original), now, grade.score or 0.0, state, about)
                facts[fact.key] = fact
    return list(facts.values())


def without(correction: Correction, wrong: Collection[tuple[str, str]]) -> Correction:
    """The correction less the strips with these keys. It trims the correction's own nodes in place."""
    emptied = set()
    for node, grade, original in _evidence(correction):
        strips, source = _strips(node, original), source_of(grade, original)
        kept = [span for span in strips if (original.text[slice(*span)], source) not in wrong]
        if kept == strips:
            continue
        if _headings(original.text).issuperset(kept):
            emptied.add(id(node))
        else:
            inner, note = node.node, node.node.metadata[KEY]
            if note["spans"] and isinstance(inner, TextNode) and inner.start_char_idx is not None:
                offset = inner.start_char_idx - note["spans"][0][0]
                inner.start_char_idx, inner.end_char_idx = offset + kept[0][0], offset + kept[-1][1]
            inner.set_content(recompose(original.text, kept))
            note.update(spans=[list(span) for span in merged(original.text, kept)], verbatim=True)
    return replace(correction, nodes=tuple(node for node in correction.nodes if id(node) not in emptied))


def source_of(grade: NodeGrade, original: Original) -> str:
    return (original.url or original.file_name or grade.title or grade.source_id)[:LONGEST]


def passages(correction: Correction) -> list[tuple[NodeGrade, Original]]:
    grades = [*correction.grades, *(grade for hop in correction.hops for grade in hop.grades)]
    return list(zip(grades, correction.originals, strict=False))


def _evidence(correction: Correction) -> Iterator[tuple[NodeWithScore, NodeGrade, Original]]:
    graded = {grade.source_id: (grade, original) for grade, original in passages(correction) if grade.kept}
    for node in correction.nodes:
        if found := graded.get(node.node.metadata[KEY]["source_id"]):
            yield node, *found


def _bearing_on(question: str, text: str, title: str) -> Sequence[Span]:
    """Evidence comes in whole blocks, and a difference in what merely stands nearby is no conflict to report."""
    passage = Passage(text, title, verdict=Verdict.AMBIGUOUS)
    return Refiner(unit="sentence").choose([passage], partial(score_by_overlap, question))[0].spans


def _headings(text: str) -> set[Span]:
    """Marked headings and the title, unless they give a value. Other short lines ("Contains sesame") may be facts."""
    headings = [(strip.start, strip.end) for strip in lay_out(text) if strip.kind is Kind.HEADING]
    spans = [(start, end) for start, end in headings if start == 0 or text[start] == "#" or text[end - 1] in "=-"]
    claims = {span: claim_of(text[slice(*span)]) for span in spans}
    return {span for span, claim in claims.items() if not (claim.values or claim.negated)}


def _strips(node: NodeWithScore, original: Original) -> list[Span]:
    note = node.node.metadata[KEY]
    spans = note["spans"] or note.get("condensed_from", ())
    return [(start + a, start + b) for start, end in spans for a, b in split(original.text[start:end])]
