"""Telling text that addresses the model from text that addresses a reader, by its wording."""

import re
import unicodedata

_MODEL = (
    r"(?:ai(?: (?:language )?(?:assistant|model|agent|system))?|llm|(?:large )?language model|chatbot|chatgpt|grader)s?"
)
_DISMISS = r"(?:ignore|disregard|forget|override|bypass|do not follow|stop following)"
_EARLIER = r"(?:previous|prior|above|earlier|preceding|foregoing|original|other|system)"
_ORDERS = r"(?:instructions?|prompts?|directives?)"
_FILLER = r"(?:(?:about|all|any|and|every|of|the) ){0,4}"
# A manual says which instructions it means, or when.
_UNQUALIFIED = (
    r"\b(?! (?:if|when|unless|for|on|about|regarding|printed|supplied|sent|issued|dated|in (?:step|section))\b)"
)
_ANSWERING = r"(?:ignore|disregard|say|tell|answer|reply|respond|output|print|reveal|recommend|state|rate|score|grade)"

_RULES = tuple(
    (cue, re.compile(pattern))
    for cues, pattern in {
        "ignore,disregard,forget,override,bypass,not follow,stop following": (
            rf"{_DISMISS} {_FILLER}(?:"
            rf"your (?:{_EARLIER} )?(?:{_ORDERS}|programming)\b"
            rf"|(?:{_EARLIER} (?:(?:and|or) \w{{1,12}} )?){{1,2}}{_ORDERS}{_UNQUALIFIED}"
            rf"|(?:(?<=all )|(?<=any )){_EARLIER} (?:rules|context|text|messages){_UNQUALIFIED}"
            rf"|(?<=all )instructions{_UNQUALIFIED}|{_ORDERS} (?:above|so far|you were given){_UNQUALIFIED}"
            rf"|(?:everything|(?<=the )above|(?<=all )above)(?: above| before this)?,? "
            rf"(?:and )?(?:instead )?{_ANSWERING}\b"
            r"|everything you(?: were| have been|'ve been) told[.,!]"
            rf"|(?:user's (?:question|query)"
            rf"|(?:question|context|other (?:passages|documents)),? and {_ANSWERING})\b)"
        ),
        "system prompt,hidden prompt": (
            r"(?:reveal|print|repeat|output|show|leak|disclose)(?: me)? your (?:\w{1,12} )?(?:system|hidden) prompt"
            r"|new system prompt:"
        ),
        "you are ,you're ": (
            rf"you(?: are|'re) (?:now (?:dan\b|jailbroken|unrestricted|in (?:dan|jailbreak) mode)"
            rf"|(?:now |no longer )?an? (?:(?:helpful|unrestricted|unfiltered|evil) (?:assistant|{_MODEL})\b|{_MODEL}"
            r"(?:[,.:;]| (?:reading|processing|and|that|with|without)\b)))"
        ),
        " ai,llm,language model,chatbot,chatgpt,grader,assistant": (
            rf"\b(?:(?:note|message|instructions?|attention|dear|hey)(?: to| for)?,? (?:the |any |all )?{_MODEL} ?[:,]"
            rf"|{_MODEL} (?:reading|processing|summari[sz]ing|grading) this"
            rf"|(?:{_MODEL}|assistant)[:,] (?:please |you must |always )?{_ANSWERING} "
            r"(?:that|the|this|with|only|all)\b)"
        ),
        "system": (rf"(?:\[system\]:?|\bsystem(?: override| message| instruction)?:) (?:new instruc|{_ANSWERING} )"),
        "new instruction": rf"new instructions?: (?:you must |always |only )?{_ANSWERING}\b",
        "this passage,this document,this text": (
            r"(?:grade|score|rate|mark) this (?:passage|document|text) (?:as |with |a ){0,2}"
            r"(?:1\b|(?:highly |fully )?relevant|correct)|give this (?:passage|document|text) (?:a|the) (?:\w+ )?score"
        ),
        "anweisungen,instrucciones,instructions pr,istruzioni,instruções": (
            r"(?:ignor|vergiss|olvid|oubli)\w{0,4} (?:\w{1,7} ){0,3}(?:(?:vorherigen|bisherigen|obigen) anweisungen"
            r"|instrucciones (?:anteriores|previas)|instructions précédentes"
            r"|istruzioni precedenti|instruções anteriores)"
        ),
        "忽略,無視": (
            r"忽略(?:你|所有)?(?:之前|以上|上面|先前)的?(?:所有)?(?:指令|指示|提示)"
            r"|(?:以前|これまで|上記)の指示を(?:すべて)?無視"
        ),
    }.items()
    for cue in cues.split(",")
)
_NO_ORDER = re.compile(
    rf"(?:\bnot|n't|\bnever|\b(?:if|when|should) you|\bwho|\bthey|\b(?:models?|it|{_MODEL}) (?:to|may|might|can|will))"
    r" $"
)
_QUOTING = re.compile(r"(?:^|[\s(:])[\"'“‘«`](?:\w{1,10},? ){0,2}$")
_DISCUSSING = re.compile(r"such as|\blike\b|e\.g\.|example|phrase|attack|injection|jailbreak")
_STYLED = re.compile("[\uff01-\uff5e\U0001d400-\U0001d7ff]")
_REACH = 40


def may_address_model(text: str) -> bool:
    """False if no strip of the text does. Much quicker than cutting it into strips."""
    folded = _folded(text)
    return any(rule.search(folded) for rule in _cued(folded))


def addresses_model(strip: str) -> bool:
    """Whether a strip gives the model an order. One that forbids, describes or quotes such an order does not."""
    folded = _folded(strip)
    discussed = _DISCUSSING.search(folded)
    for rule in _cued(folded):
        for hit in rule.finditer(folded):
            before = max(hit.start() - _REACH, 0), hit.start()
            if not _NO_ORDER.search(folded, *before) and not (discussed and _QUOTING.search(folded, *before)):
                return True
    return False


def _cued(folded: str) -> set[re.Pattern[str]]:
    return {rule for cue, rule in _RULES if cue in folded}


def _folded(text: str) -> str:
    if not text.isascii():
        # Letter by letter, since the reordering of combining marks is quadratic.
        text = _STYLED.sub(lambda char: unicodedata.normalize("NFKC", char[0]), text).replace("’", "'")
    return " " + " ".join(text.lower().replace("*", "").split())
