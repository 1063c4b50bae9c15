"""Putting kept strips together again."""

from collections.abc import Iterable

from llama_index_crag.cleaning import hidden, visible
from llama_index_crag.nodes import Span

GAP = "[…]"
"""Stands wherever text was left out."""


def merged(text: str, spans: Iterable[Span]) -> tuple[Span, ...]:
    """The spans in order, joined where they overlap or only white space parts them."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if not 0 <= start <= end <= len(text):
            raise ValueError(f"The span {(start, end)} does not lie in a text of {len(text)} characters.")
        if joined and not (between := text[joined[-1][1] : start]).strip() and not hidden(between):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif start < end:
            joined.append((start, end))
    return tuple(joined)


def recompose(text: str, spans: Iterable[Span]) -> str:
    """The spans' text, verbatim and in order, with `GAP` for what is left out. No spans give "".

    Invisible characters between two spans leave no mark.
    """
    parts: list[str] = []
    at = 0
    for start, end in merged(text, spans):
        if (left_out := visible(text[at:start])).strip():
            parts += [_break_after(left_out) if parts else "", GAP, _break_before(left_out)]
        elif parts:
            parts.append(left_out)
        parts.append(text[start:end])
        at = end
    if parts and (left_out := visible(text[at:])).strip():
        parts += [_break_after(left_out), GAP]
    return "".join(parts)


def _break_after(left_out: str) -> str:
    """A piece that ended its line still does."""
    return "\n" if left_out.lstrip(" \t").startswith(("\n", "\r")) else " "


def _break_before(left_out: str) -> str:
    """A piece that began a line still does, with its indent."""
    rest = left_out.rstrip(" \t")
    return "\n" + left_out[len(rest) :] if rest.endswith(("\n", "\r")) else " "
