"""Recognising a refusal sentence, which a user's own template may ask for in place of the gap line.

An LLM that is told to reply with one exact sentence often apologises first, gives its reason, or adds a word or two.
"""

import re
from collections.abc import Sequence
from itertools import dropwhile

from llama_index_crag.correction.late_search import Gap
from llama_index_crag.text.clean import without_thinking
from llama_index_crag.text.words import sentences_of, word_set

DEFAULT_REFUSAL = "I could not find the answer in the available sources."
"""What an engine answers when it has nothing to give the generator, unless it was given another text as `refusal`.

A template or system prompt of your own may ask for this sentence, and the engine then recognises it. To learn whether a
response is a refusal, read `correction_of(response).refused` rather than compare its text.
"""

_DISTINCTIVE_WORDS = 4
"""A shorter refusal, such as "No", must be the whole reply."""
_MOST_ADDED_WORDS = 3
_SOURCES = word_set("context passage passages document documents source sources information")
_LEAD_IN = _SOURCES | word_set(
    "answer sorry i m am but unfortunately apologies apologize apologise afraid so therefore",
    "based on according to from the given provided",
)
_LACK = word_set("no not cannot only")
_INABILITY = re.compile(r"\b(?:can ?not|(?:am|m|was) (?:unable|not able) to)\b")
_ENDS_OF_NEGATIONS = ("", "t", "'t")
"""What may still come of a word that is read as two, such as "couldn't"."""


def read_refusal(reply: str, refusals: Sequence[str]) -> Gap | None:
    """A total gap if the reply has one of the refusals and no answer, and a partial one if it has more to say."""
    said = without_thinking(reply)
    sentences = [_words_of(sentence) for sentence in sentences_of(said)]
    for refusal in refusals:
        wanted, count = _words_of(refusal), len(list(sentences_of(refusal)))
        if _words_of(said) == wanted:
            return Gap(is_total=True)
        for at in range(len(sentences) if len(wanted) >= _DISTINCTIVE_WORDS else 0):
            if _is_like([word for words in sentences[at : at + count] for word in words], wanted):
                return Gap(is_total=all(map(_is_excuse, sentences[:at] + sentences[at + count :])))
    return None


def may_become_refusal(beginning: str, refusals: Sequence[str]) -> bool:
    """Whether a streamed reply that begins so opens with one of the refusals, as far as it goes."""
    text = without_thinking(beginning)
    readings = {" ".join(_past_lead_in(_words_of(text + ending))) for ending in _ENDS_OF_NEGATIONS}
    if not any(map(str.isalnum, text)) or any(word.startswith(said) for said in readings for word in _LEAD_IN):
        return True
    return any(_opens_like(said, _words_of(refusal)) for said in readings for refusal in refusals)


def _opens_like(said: str, refusal: list[str]) -> bool:
    """Once half of a distinctive refusal has come, only the reply's end shows whether it has more to say."""
    words = _past_lead_in(refusal)
    half = " ".join(words[: max(_DISTINCTIVE_WORDS, (len(words) + 1) // 2)])
    is_under_way = bool(half) and len(refusal) >= _DISTINCTIVE_WORDS and said.startswith(half)
    return is_under_way or " ".join(words).startswith(said)


def _is_like(words: list[str], refusal: list[str]) -> bool:
    """Whether a sentence has all the refusal's words in their order, and few others. Without its "not" it answers."""
    words, refusal = (_INABILITY.sub("could not", " ".join(each)).split() for each in (words, refusal))
    rest, added = iter(words), len(_past_lead_in(words)) - len(refusal)
    return added <= _MOST_ADDED_WORDS and all(word in rest for word in refusal)


def _is_excuse(words: list[str]) -> bool:
    """Whether a sentence only apologises, or says what the sources lack."""
    return _LEAD_IN.issuperset(words) or not (_SOURCES.isdisjoint(words) or _LACK.isdisjoint(words))


def _past_lead_in(words: list[str]) -> list[str]:
    return list(dropwhile(_LEAD_IN.__contains__, words))


def _words_of(text: str) -> list[str]:
    spelt_out = text.casefold().replace("\u2019", "'").replace("can't", "cannot").replace("n't", " not")
    return re.findall(r"\w+", spelt_out) or text.split()
