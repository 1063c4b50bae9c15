"""Reading a question by rule: what kind of request it is, what it is about, and which separate things it asks.

In doubt a request seeks a fact, since that kind is graded. Graders read `subjects` and `parts_of`, so a change to
either moves grades.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from llama_index_crag.text import vocabulary as words
from llama_index_crag.text.words import content_words


class RequestKind(StrEnum):
    """A fact is graded on whether it is answered, a broad request on relevance. The other kinds are not graded.

    The nodes of those pass on untrimmed, and nothing is searched. Their correction has `passed_through` set, the
    verdict Ambiguous and a confidence of 0.5.

    Attributes:
        FACT: A question that a passage can answer, such as "How do I get a translation?".
        BROAD: A request for all that is known of some subjects, such as "List all the allergens".
        OVERVIEW: A request about the documents themselves, such as "Summarise this contract".
        SMALL_TALK: A greeting or thanks. It is never refused.
        FOLLOW_UP: A stock phrase that means nothing alone, such as "Tell me more".
    """

    FACT = "fact"
    BROAD = "broad"
    OVERVIEW = "overview"
    SMALL_TALK = "small_talk"
    FOLLOW_UP = "follow_up"


@dataclass(frozen=True)
class Request:
    """`subjects` are what a broad request is about, as the user wrote them."""

    kind: RequestKind
    subjects: tuple[str, ...] = ()


_LONGEST = 1000
_LONGEST_PHRASE = max(map(len, words.SMALL_TALK))
_WORD = re.compile(r"[^\s,.!?;:'\"“”()¿¡。，！？、؟।…/*-]+")
_DIGEST = (
    r"(?:summary|overview|outline|rundown|recap|description|synopsis|gist|breakdown|introduction|information|info"
    r"|details|background|list|takeaways|highlights|(?:key|main) (?:points|facts|ideas|findings))"
)
_GIVE = r"(?:(?:give|show|tell|provide|write|make|create|get)(?: me| us)? |what(?:'s| is| are) )?"
_COMPARISON = re.compile(
    r"(?:compare(?: and contrast)?|contrast)(?= )|how (?:do|does|is|are) (?=.*\b(?:compare|differ|different)\b)"
    r"|which (?:one )?is (?:better|best)\b(?=.* or )|what do (?=.* and .* have in common)"
    rf"|(?:explain |describe )?{_GIVE}(?:\w+ ){{0,3}}?(?:differences?|similarities|comparison) (?:between|of)\b"
    r"|(?=(?!(?:wh\w+|how|is|was|are|were|do|does|did|in)\b)(?:\S+ ){1,4}(?:vs\.?|versus)(?: \S+){1,4}$)",
    re.IGNORECASE,
)
_BROAD = re.compile(
    r"(?:summari[sz]e|sum up|recap|outline|describe|discuss|explain|review|analy[sz]e|list|enumerate|elaborate on"
    r"|extract|pull out|expand on|brief (?:me|us) on|(?:walk|take|talk) (?:me|us) through"
    r"|(?:tell|teach) (?:me|us) (?:\w+ ){0,3}?about"
    r"|(?:talk|know|learn)(?: more)? about|what (?:do|can) you (?:know|tell me|say) about"
    r"|what (?:does|do) (?:\w+ ){1,3}?say about|(?:name|find) (?=all|every)"
    r"|name(?= (?:the )?(?:(?!(?:of|in|on|for|at|to|from|that|which|who)\b)\w+ ){0,2}?\w+(?<![sui])s"
    r"(?:\W*$| (?:of|in|on|for|at|from|that|which|who)\b))"
    r"|what(?= \w+s are (?:there|available)\W*$)"
    rf"|{_GIVE}(?:(?:a|an|the|some|more"
    rf"|short|brief|quick|full|detailed|complete|comprehensive|thorough|concise) ){{0,3}}"
    rf"{_DIGEST} (?:of|on|about|to|for|from|in)"
    rf"|(?!all |every ){_GIVE}(?:the )?(?:all|every|everything|pros and cons)(?= ))\b",
    re.IGNORECASE,
)
_ASKS_FACT = re.compile(r"\W*(?:to me )?(?:why|when|where|who|whether|if|which|how (?:much|many|long|old))\b", re.I)
_SIDES = re.compile(
    r",|\b(?:and|with|to|against|from|vs|versus|compared?|differ|different|or|have in common)\b\.?", re.I
)
# "List price of…" and "review date?" open with a noun: an order would go on with a determiner or a plural.
_NOUN_FIRST = re.compile(
    r"(?:list|review|outline|contrast) (?!(?:all|every\w*|each|some|any|one|it|them)\b)"
    r"(?-i:[a-z]+)(?<!s)(?: of | for |\?)",
    re.IGNORECASE,
)

_MAX_PARTS = 5
_LONGEST_PARTS = 400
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


def read_request(question: str) -> Request:
    """The kind of a request. The rules know English, and the greetings of some other languages."""
    if len(question) > _LONGEST:
        return Request(RequestKind.FACT)
    text = " ".join(question.replace("’", "'").split())
    if _is_small_talk(text):
        return Request(RequestKind.SMALL_TALK)
    if _NOUN_FIRST.match(text):
        return Request(RequestKind.FACT)
    core = words.PREAMBLE.sub("", text, count=1)
    phrase = tuple(token for token in _tokens(words.FORMAT.sub(" ", core)) if token not in ("please", "pls"))
    if words.OVERVIEW.fullmatch(" ".join(phrase)):
        return Request(RequestKind.OVERVIEW)
    if not phrase or phrase in words.FOLLOW_UPS:
        return Request(RequestKind.FOLLOW_UP)
    subjects = _subjects(core)
    return Request(RequestKind.BROAD, subjects) if subjects else Request(RequestKind.FACT)


def parts_of(question: str) -> list[str]:
    """The separate things that a question asks, or else the question alone."""
    if len(question) > _LONGEST_PARTS:
        return [question]
    pieces = (piece.strip() for piece in _BETWEEN_PARTS.split(question))
    parts = [piece for piece in pieces if _ASKING.search(piece) and content_words(piece)]
    if len(parts) < 2 and (opening := _ASKS_FOR_THINGS.match(question)):
        parts = [f"What is {thing}" for thing in _BETWEEN_THINGS.split(question[opening.end() :])]
    return [f"{part.rstrip('?.,;')}?" for part in parts] if 1 < len(parts) <= _MAX_PARTS else [question]


def _tokens(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _is_small_talk(text: str) -> bool:
    tokens = tuple(token for token in _tokens(text) if any(map(str.isalnum, token)))  # An emoji says nothing.
    phrase_ends = [0]
    for end in range(1, len(tokens) + 1):
        if any(tokens[start:end] in words.SMALL_TALK for start in phrase_ends[-_LONGEST_PHRASE:]):
            phrase_ends.append(end)
    return phrase_ends[-1] == len(tokens)


def _subjects(core: str) -> tuple[str, ...]:
    if match := _COMPARISON.match(core):
        parts = _SIDES.split(core[match.end() :])
    elif (match := _BROAD.match(core)) and not _ASKS_FACT.match(core, match.end()):
        parts = [core[match.end() :]]
    else:
        return ()
    return tuple(dict.fromkeys(subject for part in parts if (subject := _subject(part))))


def _subject(phrase: str) -> str:
    phrase = words.IN_THE_DOCUMENT.sub("", words.FORMAT.sub("", phrase))
    found = list(_WORD.finditer(phrase))
    # A lone capital is a name ("plan A"), not an article.
    named = [w for w in found if w[0].casefold() not in words.EDGES or (len(w[0]) == 1 and w[0].isupper())]
    return " ".join(phrase[named[0].start() : named[-1].end()].split()) if named else ""
