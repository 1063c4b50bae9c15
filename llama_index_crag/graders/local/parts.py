"""Splitting a question that asks several things, so that each is graded and keeps its own evidence."""

import re

from llama_index_crag.words import content_words

_MAX_PARTS = 5
_LONGEST = 400
"""Characters. A longer text is a message, whose questions mostly circle around one need."""

_ASKS = r"(?:wh(?:at|o|om|ose|ich|en|ere|y|ether)|how)\b"
_OPENS = (
    rf"(?:{_ASKS}|(?:is|are|was|were|do(?! the\b)|does|did|can|could|should|will|would|has"
    r"|have(?! (?:the|an?)\b)|may|must)\b)"
)
_ASKING = re.compile(rf"\?|^\W*{_OPENS}|\b{_ASKS}", re.IGNORECASE)
_BETWEEN_PARTS = re.compile(
    r"(?<=\?)\s+(?:(?:and|also)\b,? )*"
    # A verb opens a new question only before its subject: "and is it free", but not "and is sold in town".
    rf"|(?:[,;]? (?:and|also|plus|as well as)(?: also)?,?|[;\n]) (?:(?={_ASKS})|(?=(?:in|at|by|for|on|to) {_ASKS})"
    rf"|(?={_OPENS} (?:i|we|you|it|they|there|the|an?|my|our|this|that|(?-i:[A-Z])\w*|\w+s)\b))"
    r"|, (?=(?:what|how|why)\b|(?:who|when|where|which \w+) (?:is|are|was|were|do|does|did|can|will)\b(?=.*\band\b))"
    r"|\s*\n\W*(?:\d[.)] )?"
    rf"(?={_OPENS})",
    re.IGNORECASE,
)
# "What is the price and the weight?", but not "the link between the price and the weight".
_ASKS_FOR_THINGS = re.compile(
    r"(?!.*\b(?:between|both|of the \w+ and the)\b)"
    r"(?:what(?:'s| is| are| was| were)|(?:tell|give) me|i (?:need|want) to know) (?=(?:the|my|our) )",
    re.IGNORECASE,
)
_BETWEEN_THINGS = re.compile(r"(?:,? and(?: also)?|,) (?=(?:the|its|their|my|our) )", re.IGNORECASE)


def parts_of(question: str) -> list[str]:
    """The separate things that a question asks, or else the question alone."""
    if len(question) > _LONGEST:
        return [question]
    pieces = (piece.strip() for piece in _BETWEEN_PARTS.split(question))
    parts = [piece for piece in pieces if _ASKING.search(piece) and content_words(piece)]
    if len(parts) < 2 and (opening := _ASKS_FOR_THINGS.match(question)):
        parts = [f"What is {thing}" for thing in _BETWEEN_THINGS.split(question[opening.end() :])]
    return [f"{part.rstrip('?.,;')}?" for part in parts] if 1 < len(parts) <= _MAX_PARTS else [question]
