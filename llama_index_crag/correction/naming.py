"""Whether a question names the very thing that a node is about, rather than one with a similar name.

This serves `Policy(must_name=...)`. Its rules know English, and in doubt they reject the node.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llama_index.core.schema import NodeWithScore

from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.text.words import Span, content_words, without_accents

_TOKEN = re.compile(r"(?:[^\s_\-,.;:?!()\"'’“”]|(?<=\d)[.,](?=\d))+|[,.;:?!]")
# "+" and "#" tell names apart, as in "S24+", "C++" and "C#". Other signs only adorn them, as in "Dahl™" and "#12".
_ADORNMENT = re.compile(r"[^\w+#.]|^#(?=\w)")
_PLURALS = (("s", ""), ("(?<=[sxzho])es", ""), ("ies", "y"))
_LONGEST_NAME = 200


@dataclass(frozen=True)
class _Word:
    """Names are not stemmed, which would make "Plane" of "Plan". Stop words count too: "Plan A" is not "Plan B"."""

    spellings: frozenset[str]
    """As written, without case or accents, and each singular that it may be the plural of."""
    meaning: frozenset[str]
    """Its content words; none for a stop word or a comma."""


def misnamed(question: str, nodes: Sequence[NodeWithScore], keys: Sequence[str]) -> list[str]:
    """For each node, its name under one of `keys` if the question does not give it in full, else "".

    A list holds alternative names. A node without the key is about no one thing, and passes.
    """
    asked = _words_of(question)
    wrong = [""] * len(nodes)
    for key in keys:
        names = [_names_in(node.node.metadata.get(key)) for node in nodes]
        spans = [[span for name in own for span in _find_name(asked, name)] for own in names]
        longest = _longest_spans({span for own in spans for span in own})
        for place, node in enumerate(nodes):
            whole = longest.intersection(spans[place])
            known = set(content_words(text_of(node))) if whole else set()
            if names[place] and not any(_stands_alone(asked, start, end, known) for start, end in whole):
                wrong[place] = wrong[place] or names[place][0]
    return wrong


def _longest_spans(spans: set[Span]) -> set[Span]:
    """Those that no other span goes beyond from the same start, or up to the same end."""
    last_end = dict(sorted(spans))
    first_start = {end: start for start, end in sorted(spans, reverse=True)}
    return {(start, end) for start, end in spans if last_end[start] == end and first_start[end] == start}


def _names_in(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    names = (" ".join(str(item).split()) for item in values if item is not None)
    return [name[:_LONGEST_NAME] for name in names if name]


def _words_of(text: str) -> list[_Word]:
    words = []
    for token in _TOKEN.findall(text):
        plain = _ADORNMENT.sub("", without_accents(token.replace("™", "")).casefold()) or token
        may_be_plural = len(plain) > 3 and plain.isalpha()  # "XS" and "5s" are models of their own.
        singulars = [re.sub(f"{ending}$", singular, plain) for ending, singular in _PLURALS if may_be_plural]
        meaning = content_words(token) or re.findall(r"[+#]", token)
        words.append(_Word(frozenset([plain, *singulars]), frozenset(meaning)))
    return words


def _find_name(asked: Sequence[_Word], name: str) -> list[Span]:
    """Where the name stands in the question, counted in words."""
    wanted = _words_of(name)
    starts = range(len(asked) - len(wanted) + 1) if wanted else ()
    return [
        (start, start + len(wanted))
        for start in starts
        if all(word.spellings & asked[place].spellings for place, word in enumerate(wanted, start))
    ]


def _stands_alone(asked: Sequence[_Word], start: int, end: int, known: set[str]) -> bool:
    """Whether no neighbouring word makes the name a part of a longer one, as in "vegan pesto" or "pesto salad".

    If the word after the name is among the node's `known` words, it is taken for what the question asks about.
    """
    qualified = start > 0 and asked[start - 1].meaning
    continued = end < len(asked) and not known.issuperset(asked[end].meaning)
    return not qualified and not continued
