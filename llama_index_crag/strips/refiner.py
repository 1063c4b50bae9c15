"""Choosing the strips to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llama_index_crag.strips.budget import fit_budget
from llama_index_crag.strips.kept import Kept as Kept
from llama_index_crag.strips.kept import spans_of, standing, touched
from llama_index_crag.strips.needs import introduced_by, needs_of, with_needs
from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.splitting import Kind
from llama_index_crag.verdict import Verdict
from llama_index_crag.words import content_words

_KEEP = 0.5
_ANSWER = 2.0


@dataclass(frozen=True)
class Refiner:
    """How passages are trimmed. `max_tokens` caps the text of all of them together, even with `trim=False`."""

    trim: bool = True
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.trim, bool):
            raise TypeError(f"trim is True or False; got {self.trim!r}.")
        if self.max_tokens is not None:
            if isinstance(self.max_tokens, bool) or not isinstance(self.max_tokens, int):
                raise TypeError(f"max_tokens is a whole number, or None for no limit; got {self.max_tokens!r}.")
            if self.max_tokens < 1:
                raise ValueError(f"max_tokens is at least 1, or None for no limit; got {self.max_tokens}.")

    def choose(
        self,
        passages: Sequence[Passage],
        score: Callable[[Sequence[Passage]], list[list[float]]],
        *,
        lightly: bool = False,
        subjects: Sequence[str] = (),
    ) -> list[Kept]:
        """What to keep of each passage. `score` is called at most once, with the passages whose strips need it.

        `lightly` keeps passages whole, and drops only Incorrect ones that mention none of the `subjects`.
        """
        kept = [Kept(((0, len(p.text)),)) if p.text.strip() else Kept() for p in passages]
        graded = [i for i, p in enumerate(passages) if p.verdict is not None and kept[i].spans]
        if not self.trim or not graded:
            return kept
        best = max(graded, key=lambda i: standing(passages[i]))
        if lightly:
            wanted = {word for subject in subjects for word in content_words(subject)}
            for i in graded:
                if i != best and _is_beside_the_point(passages[i], wanted):
                    kept[i] = Kept()
            return kept
        unpicked = [i for i in graded if not _is_picked(passages[i])]
        scores = {
            i: list(row) for i in unpicked if len(row := passages[i].strip_scores or ()) == len(passages[i].strips)
        }
        unscored = [i for i in unpicked if i not in scores]
        scores.update(zip(unscored, _scored([passages[i] for i in unscored], score), strict=True))
        for i in graded:
            kept[i] = _keep(passages[i], scores.get(i), needed=i == best or passages[i].verdict is Verdict.CORRECT)
        return kept

    def fit(self, passages: Sequence[Passage], kept: Sequence[Kept]) -> list[Kept]:
        """Drop the least valuable strips until the recomposed texts come to at most `max_tokens`."""
        if len(passages) != len(kept):
            raise ValueError(f"fit needs one Kept for each passage; got {len(kept)} for {len(passages)}.")
        return list(kept) if self.max_tokens is None else fit_budget(passages, kept, self.max_tokens)


def _is_picked(passage: Passage) -> bool:
    return bool(passage.picks) or (passage.picks is not None and passage.verdict is Verdict.INCORRECT)


def _is_beside_the_point(passage: Passage, wanted: set[str]) -> bool:
    if passage.verdict is not Verdict.INCORRECT or passage.picks or not wanted:
        return False
    return wanted.isdisjoint(content_words(f"{passage.title}\n{passage.text}"))


def _scored(passages: list[Passage], score: Callable[[Sequence[Passage]], list[list[float]]]) -> list[list[float]]:
    scores = score(passages) if passages else []
    got, expected = [len(row) for row in scores], [len(passage.strips) for passage in passages]
    if got != expected:
        raise ValueError(f"score_strips must give one score for each strip of each passage: {expected}; got {got}.")
    return scores


def _keep(passage: Passage, scored: list[float] | None, *, needed: bool) -> Kept:
    indices = range(len(passage.strips))
    picked = touched(passage, passage.picks or ())
    scores = [float(i in picked) for i in indices] if scored is None else list(scored)
    if passage.answer and (scored is not None or passage.picks):
        for i in touched(passage, [passage.answer]):
            scores[i] = _ANSWER
    chosen = {i for i in indices if scores[i] >= _KEEP}
    if needed and not chosen:
        top = max(scores)
        chosen = {i for i in indices if scores[i] == top}
        if passage.verdict is Verdict.INCORRECT:
            chosen = {min(chosen)}
    if not chosen:
        return Kept()
    # What a heading or a lead-in announces comes with it, unless a part of that was found to be the better match.
    for i in sorted(chosen):
        body = introduced_by(passage, i)
        is_section = passage.layout[i].kind in (Kind.HEADING, Kind.ROW)
        if not (is_section and any(scores[j] >= max(scores[i], _KEEP) for j in body)):
            chosen.update(body)
    return Kept(spans_of(passage, with_needs(chosen, needs_of(passage))), tuple(scores))
