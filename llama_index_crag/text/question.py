"""Reading a question by rule: what kind of request it is, what it is about, and which separate things it asks.

In doubt a request seeks a fact, since that kind is graded. Graders read `subjects` and `parts_of`, so a change to
either moves grades.
"""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from llama_index_crag.text import vocabulary as words
from llama_index_crag.text.words import STOP_WORDS, content_words


class RequestKind(StrEnum):
    """A fact is graded on whether it is answered, a broad request on relevance. The other kinds are not graded.

    In doubt a request seeks a fact, as do most that are not in English. The nodes of the last three kinds pass on
    untouched but for `Refiner(max_tokens=...)`, and nothing is searched. Their correction has `passed_through` set, the
    verdict Ambiguous and a confidence of 0.5.

    Attributes:
        FACT: A question that a passage can answer, such as "How do I get a translation?".
        BROAD: A request for all that is known of some subjects, such as "List all the allergens" or "Tell me about the
            email policy". Its nodes are trimmed only lightly.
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
    return _classify(question) if len(question) <= _LONGEST else Request(RequestKind.FACT)


def parts_of(question: str) -> list[str]:
    """The separate things that a question asks, or else the question alone."""
    if len(question) > _LONGEST_PARTS:
        return [question]
    pieces = (piece.strip() for piece in _BETWEEN_PARTS.split(question))
    parts = [piece for piece in pieces if _ASKING.search(piece) and content_words(piece)]
    if len(parts) < 2 and (opening := _ASKS_FOR_THINGS.match(question)):
        parts = [f"What is {thing}" for thing in _BETWEEN_THINGS.split(question[opening.end() :])]
    return [f"{part.rstrip('?.,;')}?" for part in parts] if 1 < len(parts) <= _MAX_PARTS else [question]


@lru_cache(maxsize=128)  # A grader is given only the question, so it asks again what its run has already read.
def _classify(question: str) -> Request:
    text = " ".join(question.replace("’", "'").split())
    if _is_small_talk(text):
        return Request(RequestKind.SMALL_TALK)
    if _NOUN_FIRST.match(text):
        return Request(RequestKind.FACT)
    core = words.PREAMBLE.sub("", text, count=1)
    tokens = _tokens(core)
    if words.ON_THE_WHOLE.match(core) or words.FOREIGN_SUMMARY.fullmatch(" ".join(tokens)):
        return Request(RequestKind.OVERVIEW)
    if _is_follow_up(core):
        return Request(RequestKind.FOLLOW_UP)
    named = _naming_words(core)
    if not named and _asks_about_a_document_word(tokens):
        return Request(RequestKind.FACT)
    is_overview = _asks_for_aspects(tokens, named) if named else _asks_for_the_whole(tokens)
    if is_overview:
        return Request(RequestKind.OVERVIEW)
    subjects = _subjects(core)
    return Request(RequestKind.BROAD, subjects) if subjects else Request(RequestKind.FACT)


def _tokens(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _naming_words(text: str) -> list[str]:
    """The words that name something. Capitals inside a sentence make a name of any word: "The Who", "the US"."""
    text = words.FORMAT.sub(" ", text)
    cased = not (text.isupper() or text.istitle())
    text = _without_documents_pointed_at(text)
    named = []
    for match in _WORD.finditer(text):
        word = match[0].casefold()
        if word in STOP_WORDS:
            is_inside_sentence = text[: match.start()].rstrip()[-1:].isalnum()
            if cased and len(word) > 1 and match[0] != word and is_inside_sentence:
                named.append(word)
        elif word not in words.EMPTY or word in words.KINDS:
            named.append(word)
    return named


def _without_documents_pointed_at(text: str) -> str:
    """A kind of document is a subject ("the email policy"), unless it is pointed at or a digest of it is wanted."""
    tokens = _tokens(text)
    wants_digest = tokens[-1:] == ["about"] or not (words.DIGESTS | words.WHOLE | words.PARTS).isdisjoint(tokens)
    return (words.ANY_DOCUMENT if wants_digest else words.THIS_DOCUMENT).sub("the document", text)


def _asks_about_a_document_word(tokens: list[str]) -> bool:
    """A question that points at nothing asks about its own words: "Do you translate documents?"."""
    if tokens[0] not in words.QUESTION_OPENERS or not words.PRONOUNS.isdisjoint(tokens):
        return False
    if words.THE_DOCUMENT.search(" ".join(tokens)) or (tokens[0] == "what" and "the" in tokens):
        return False
    return not (words.DOCUMENTS | words.DIGESTS | words.VERBS).isdisjoint(tokens) and "more" not in tokens


def _is_small_talk(text: str) -> bool:
    tokens = tuple(token for token in _tokens(text) if any(map(str.isalnum, token)))  # An emoji says nothing.
    phrase_ends = [0]
    for end in range(1, len(tokens) + 1):
        if any(tokens[start:end] in words.SMALL_TALK for start in phrase_ends[-_LONGEST_PHRASE:]):
            phrase_ends.append(end)
    return phrase_ends[-1] == len(tokens)


def _is_follow_up(core: str) -> bool:
    phrase = tuple(token for token in _tokens(words.FORMAT.sub(" ", core)) if token not in ("please", "pls"))
    return not phrase or phrase in words.FOLLOW_UPS


def _asks_for_aspects(tokens: list[str], named: list[str]) -> bool:
    """Whether a request names only what any document has, as "the main risks in this report" does."""
    if not words.ASPECTS.issuperset(named) or _asks_how_to(tokens):
        return False
    present = set(tokens)
    text = " ".join(tokens)
    if words.THE_DOCUMENT_ITSELF.search(text):
        return bool(_BROAD.match(text) or present & {"are", *words.WHOLE, *words.MANNER})
    return bool(present & words.WHOLE and present & {"are", *words.DIGESTS})


def _asks_for_the_whole(tokens: list[str]) -> bool:
    """Whether a request that names no subject is about the documents themselves."""
    present = set(tokens)
    if _asks_how_to(tokens) or ("sum" in present and "up" not in present):
        return False
    if present & words.DIGESTS:
        return True
    if present & {"who", "when", "where", "many", "much"}:
        return False
    if present & words.WHOLE and present & words.PARTS:
        return True
    if tokens[0] in ("is", "are", "does", "do", "was", "were", "did") or words.DETAIL.match(" ".join(tokens)):
        return False
    if present & words.DOCUMENTS:
        return bool(present & {"this", "these", "about", "say", "says", "in", *words.PARTS, *words.VERBS})
    if present & words.POINTERS:
        return False
    if tokens[-1] == "about" and present & words.PRONOUNS:
        return True
    return bool(present & {"this", "these"} and present & {"what", "about", *words.VERBS})


def _asks_how_to(tokens: list[str]) -> bool:
    """ "How do I translate my document?" asks for a procedure."""
    return tokens[0] == "how" and tokens[2:3] == ["i"]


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
