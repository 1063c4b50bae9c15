"""Putting kept strips together again."""

from collections.abc import Iterable

from llama_index_crag.nodes import Span

GAP = "[…]"
"""Stands wherever text was left out."""


def merged(text: str, spans: Iterable[Span]) -> tuple[Span, ...]:
    """The spans in order, joined where they overlap or only white space parts them."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if not 0 <= start <= end <= len(text):
            raise ValueError(f"The span {(start, end)} does not lie in a text of {len(text)} characters.")
        if joined and not text[joined[-1][1] : start].strip():
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif start < end:
            joined.append((start, end))
    return tuple(joined)


def recompose(text: str, spans: Iterable[Span]) -> str:
    """The spans' text, verbatim and in order, with `GAP` for what is left out. No spans give ""."""
    parts: list[str] = []
    at = 0
    for start, end in merged(text, spans):
        if (left_out := text[at:start]).strip():
            parts += [_break_after(left_out) if parts else "", GAP, _break_before(left_out)]
        parts.append(text[start:end])
        at = end
    if parts and text[at:].strip():
        parts += [_break_after(text[at:]), GAP]
    return "".join(parts)


def _break_after(left_out: str) -> str:
    """A piece that ended its line still does."""
    return "\n" if left_out.lstrip(" \t").startswith(("\n", "\r")) else " "


def _break_before(left_out: str) -> str:
    """A piece that began a line still does, with its indent."""
    rest = left_out.rstrip(" \t")
    return "\n" + left_out[len(rest) :] if rest.endswith(("\n", "\r")) else " "
