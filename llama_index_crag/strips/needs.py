"""Which strips lose or change their meaning without which others."""

import re
from collections.abc import Iterable, Sequence

from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.splitting import RULER, Kind
from llama_index_crag.words import STOP_WORDS

_MARKUP = r"[\s>*_(\[•\"“-]{0,8}"
_EXCEPTION = re.compile(
    _MARKUP + r"(?:(?:however|but|yet|except\w{0,5}|unless|otherwise|nevertheless|nonetheless|notwithstanding|excluding"
    r"|exclusions?|provided|only (?:if|when)|that said|even so|(?:please )?note|n\.?b|warning|caution|important"
    r"|(?:the only|the one|one|an|the) exceptions?|sin embargo|cependant|toutefois|jedoch|allerdings)\b"
    r"|但|然而|不过|除非|ただし|しかし|なお)"
    r"|.{0,80}?(?:, however|, though,|(?:not|never|n['’]t) (?:apply|qualify|count|eligible|covered|included|valid)"
    r"| (?:is|are) (?:excluded|exempt|excepted|waived|void|(?:an |the )?exceptions?)"
    r"|\b(?:(?:this|that|it) excludes|also (?:excluded|exempt)))\b",
    re.IGNORECASE | re.DOTALL,
)
_REFERS_BACK = re.compile(
    _MARKUP + r"(?:(?:[^,.]{1,40}, |(?:and|so|then|also|later|today|now) )?"
    r"(?:he|she|it|they|his|her|its|their|this|these|those|that|such|both|neither|the (?:former|latter|same))\b"
    r"|(?:therefore|thus|hence|instead|as a result|yes|no(?=[,.]))\b|它|他|她|这|该|其|これ|それ|この|その|彼)",
    re.IGNORECASE,
)
_PERSON = re.compile(_MARKUP + r"(?:[^,.]{1,40}, )?(?:he|she|his|her)\b", re.IGNORECASE)
_CAPITALISED = re.compile(r"\b[A-ZÀ-Þ]\w+")
_REACH = 4
"""How many sentences back "he" or "she" may find a name."""
_LISTED = (Kind.ITEM, Kind.ROW, Kind.PROCEDURE, Kind.CODE, Kind.FIELD)


def needs_of(passage: Passage) -> list[list[int]]:
    """For each strip, the strips that must stay if it does."""
    strips, bodies = passage.layout, [passage.text[start:end] for start, end in passage.strips]
    needs: list[list[int]] = [[] for _ in strips]
    headings: list[int] = []
    parents: list[int] = []
    head = 0  # The first strip of the current list or table.
    for i, (strip, body) in enumerate(zip(strips, bodies, strict=True)):
        before = strips[i - 1] if i else None
        if before is None or before.kind is not strip.kind or (strip.opens and strip.kind is Kind.ROW):
            head, parents = i, []
        while strip.kind is Kind.HEADING and headings and strips[headings[-1]].depth >= strip.depth:
            headings.pop()
        needs[i] += headings[-1:]
        if strip.kind is Kind.HEADING:
            # Unmarked headings have no levels: one that opens the text is taken as the title of the rest.
            if i and not headings and strips[0].kind is Kind.HEADING and strips[0].depth == strip.depth > 6:
                needs[i].append(0)
            headings.append(i)
            continue
        if strip.kind in _LISTED and head and _leads_in(passage, head - 1):
            needs[i].append(head - 1)
        if strip.kind is Kind.ROW:
            needs[i] += [j for j in range(head, min(head + 3, len(strips))) if j != i and _is_header(bodies, head, j)]
        elif strip.kind is Kind.ITEM:
            while parents and strips[parents[-1]].depth >= strip.depth:
                parents.pop()
            needs[i] += parents[-1:]
            parents.append(i)
        if before is None or strip.kind in (Kind.ROW, Kind.CODE):
            continue
        if _EXCEPTION.match(body):
            needs[i].append(i - 1)
            for rule in _rules(passage, i):
                needs[rule].append(i)
            if body.endswith((":", "：")):
                needs[i] += introduced_by(passage, i)
        elif strip.kind is not Kind.FIELD and _REFERS_BACK.match(body):
            needs[i].append(i - 1)
            if _PERSON.match(body):
                needs[i] += [j for j in reversed(range(max(i - _REACH, 0), i)) if _may_name(bodies[j])][:1]
        if bodies[i - 1].endswith(("?", "？")) and before.kind is not Kind.HEADING:
            needs[i].append(i - 1)
    return needs


def introduced_by(passage: Passage, at: int) -> range:
    """The strips that a heading, a lead-in, a header, a question or a parent item announces."""
    strips, strip = passage.layout, passage.layout[at]
    rest = range(at + 1, len(strips))
    if not rest:
        return rest
    kind = strips[at + 1].kind
    if strip.kind is Kind.HEADING:
        ends = (i for i in rest if strips[i].kind is Kind.HEADING and strips[i].depth <= strip.depth and i > at + 1)
    elif strip.kind is Kind.ITEM:
        ends = (i for i in rest if strips[i].kind is not Kind.ITEM or strips[i].depth <= strip.depth)
    elif strip.kind is Kind.ROW:
        is_header = at == 0 or strip.opens or strips[at - 1].kind is not Kind.ROW
        ends = (i for i in rest if not is_header or strips[i].kind is not Kind.ROW or strips[i].opens)
    elif kind in _LISTED and _leads_in(passage, at):
        ends = (i for i in rest if strips[i].kind is not kind)
    else:
        return rest[: passage.text[strip.end - 1] in ":：?？"]
    return range(at + 1, next(ends, len(strips)))


def with_needs(chosen: Iterable[int], needs: Sequence[Sequence[int]], have: Iterable[int] = ()) -> set[int]:
    """The chosen strips and all that they need in turn. Those in `have` are neither returned nor followed."""
    have = have if isinstance(have, set) else set(have)
    found: set[int] = set()
    waiting = list(chosen)
    while waiting:
        if (at := waiting.pop()) not in found and at not in have:
            found.add(at)
            waiting += needs[at]
    return found


def _may_name(body: str) -> bool:
    return any(word.lower() not in STOP_WORDS for word in _CAPITALISED.findall(body))


def _leads_in(passage: Passage, at: int) -> bool:
    strip, below = passage.layout[at : at + 2]
    if passage.text[strip.start : strip.end].rstrip("*_").endswith((":", "：")):
        return True
    return strip.kind is Kind.SENTENCE and below.kind is not Kind.FIELD


def _is_header(bodies: Sequence[str], head: int, at: int) -> bool:
    boxed = bool(RULER.fullmatch(bodies[head]))
    return at <= head + boxed or (at == head + boxed + 1 and bool(RULER.fullmatch(bodies[at])))


def _rules(passage: Passage, exception: int) -> range:
    """The strip before an exception; or every row or item, where it follows a table or a list."""
    strips, first = passage.layout, exception - 1
    kind = strips[first].kind
    if kind is Kind.HEADING:
        return range(0)
    if kind in (Kind.ITEM, Kind.ROW) and strips[exception].kind is not kind:
        while first and strips[first - 1].kind is kind:
            first -= 1
    return range(first, exception)
