"""Whether a question names the very thing that a node is about, rather than one with a similar name."""

import re
from collections.abc import Sequence

from llama_index.core.schema import NodeWithScore

from llama_index_crag.nodes import text_of
from llama_index_crag.words import content_words

_TOKEN = re.compile(r"[^\s_\-,.;:?!()\"'’“”]+|[,.;:?!]")
_LONGEST = 200
_Words = tuple[str, ...]


def misnamed(question: str, nodes: Sequence[NodeWithScore], keys: Sequence[str]) -> list[str]:
    """For each node, its name under one of `keys` if the question does not give it in full, else "".

    A list holds alternative names. A node without the key is about no one thing, and passes.
    """
    wrong = [""] * len(nodes)
    for key in keys:
        names = [_names(node.node.metadata.get(key)) for node in nodes]
        asked = _tokens(question)
        spans = [[span for name in own for span in _spans(asked, name)] for own in names]
        every = {span for own in spans for span in own}
        longest_from, longest_to = dict(sorted(every)), {end: start for start, end in sorted(every, reverse=True)}
        for place, node in enumerate(nodes):
            whole = [
                (start, end) for start, end in spans[place] if (longest_to[end], longest_from[start]) == (start, end)
            ]
            known = set(content_words(text_of(node))) if whole else set()
            if names[place] and not any(_stands_alone(asked, start, end, known) for start, end in whole):
                wrong[place] = wrong[place] or names[place][0]
    return wrong


def _names(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [name for item in values if item is not None and (name := " ".join(str(item).split())[:_LONGEST])]


def _tokens(text: str) -> list[tuple[_Words, bool]]:
    """Each word's comparable form, and whether it carries meaning. Stop words stay: "Plan A" is not "Plan B"."""
    stems = ((token, tuple(content_words(token))) for token in _TOKEN.findall(text))
    return [(stem or (token.casefold(),), bool(stem)) for token, stem in stems]


def _spans(asked: list[tuple[_Words, bool]], name: str) -> list[tuple[int, int]]:
    wanted = _tokens(name)
    size = len(wanted)
    return [(start, start + size) for start in range(len(asked)) if size and asked[start : start + size] == wanted]


def _stands_alone(asked: list[tuple[_Words, bool]], start: int, end: int, known: set[str]) -> bool:
    """False for "pesto" in "vegan pesto" and in "pesto salad". A word after it that the node uses is the topic."""
    qualified = start > 0 and asked[start - 1][1]
    continued = end < len(asked) and asked[end][1] and not known.issuperset(asked[end][0])
    return not qualified and not continued
