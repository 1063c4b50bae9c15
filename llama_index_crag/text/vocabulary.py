"""The classes of words by which `question.py` reads a request, and every courtesy that the package knows."""

import re

from llama_index_crag.text.words import STOP_WORDS, word_set


def _nouns(words: str) -> frozenset[str]:
    return word_set(words) | {
        word[:-1] + "ies" if re.search("[^aeiou]y$", word) else word + "s" for word in words.split()
    }


_DOCUMENTS = _nouns(
    """document doc file text pdf paper article report contract agreement book chapter section page passage content
    context note email letter transcript manual handbook guide essay story presentation slide deck memo material
    attachment source corpus data folder upload policy proposal study lease meeting author spreadsheet post thread"""
)
ASPECTS = _nouns(
    """risk issue problem recommendation result term clause obligation date deadline name number figure people party
    strength weakness limitation action item step decision character event change concern question requirement claim"""
) | word_set("tone sentiment mood")
"""What a document of any subject may have."""
PRONOUNS = word_set("it its they them their he him his she her that those this these one ones")
EDGES = (STOP_WORDS - {"us", "who", "may", "it"}) | word_set("every everything briefly mentioned listed thanks")
"""Words with which a subject neither starts nor ends."""

_COUNT = r"(?:\d{1,4}|an?|one|two|three|four|five|six|seven|eight|nine|ten|a few|a couple of)"
_UNIT = r"(?:bullet points?|bullets?|sentences?|words|paragraphs?|lines|table|list)"
_LANGUAGE = (
    r"(?:english|french|german|spanish|italian|portuguese|dutch|polish|russian|ukrainian|turkish|arabic|hindi|chinese"
    r"|japanese|korean|swedish|greek|hebrew|vietnamese|indonesian|thai)"
)
FORMAT = re.compile(
    rf"\b(?:(?:in|as|into|using|with) (?:(?:under|about|at most|less than) )?(?:{_COUNT} )?(?:short )?{_UNIT}"
    rf"(?: or (?:less|fewer))?|{_COUNT}[ -](?:sentence|word|line|paragraph|page)(?= (?:summary|overview))"
    rf"|(?:in|into|to) (?:(?:plain|simple) )?{_LANGUAGE}(?=\W*$| please)"
    r"|in (?:plain|simple|layman'?s) (?:terms|language|words)"
    rf"|in (?:more )?detail|like i(?:'m| am) \w+"
    r"|for (?:an?|my|our) (?:beginner|child|layperson|boss|manager|team|client|class)"
    rf"|{_COUNT}(?= (?:key|main|most)\b)"
    r"|(?<=top )\w+(?= (?:takeaways|points)))\b",
    re.IGNORECASE,
)
_KIND = rf"(?:{'|'.join(sorted(_DOCUMENTS))})\b"
_DOCUMENT = rf"(?:this|these|the|my|our) (?:(?:attached|uploaded|whole) )?{_KIND}"
_POINTER = r"this|these|that|those|(?:the|my|our) (?:attached|uploaded|provided|above|following|whole|entire)"
THIS_DOCUMENT = re.compile(rf"\b(?:{_POINTER})(?: two)?(?: {_KIND})+", re.IGNORECASE)
IN_THE_DOCUMENT = re.compile(rf"\b(?:in|from|across) {_DOCUMENT}\W*$", re.IGNORECASE)
_WHOLE = rf"(?:it|this|these|{_DOCUMENT})"
OVERVIEW = re.compile(
    rf"(?:summari[sz]e|sum up)(?: {_WHOLE})?|what (?:s|is|are) {_WHOLE} about"
    r"|(?:(?:give me|provide|write|what (?:s|is|are)) )?(?:(?:an?|the|short|brief|quick) ){0,2}"
    rf"(?:summary|overview|tl ?dr|(?:key|main) (?:points|takeaways))(?: (?:of|in|from) {_WHOLE})?"
)
"""A whole request, in lower case and with a space for each mark."""

_GREETING, _THANKS, _CAN = "hi|hello|hey", "thanks|thank you", "can|could|would"
PREAMBLE = re.compile(
    rf"(?:\W*+(?:{_GREETING}|there|{_THANKS}|ok|okay|so|now|and|also|please|kindly|just|briefly|quickly"
    rf"|(?:{_CAN}|will) (?:you|i (?:get|have))|i(?:'d| would)? (?:like|want|need)(?: you)?(?: to)?"
    r"|help me)\b)*+\W*+",
    re.IGNORECASE,
)
"""Whatever may be a courtesy at the start of a request. It also takes the "Hello" of "Hello Kitty"."""
PLAIN_COURTESIES = re.compile(
    rf"^(?:(?:{_GREETING})(?: there)?[,!.] |please,? (?=tell|explain|find|look|search|show|list|give)"
    rf"|(?:{_CAN}) you (?:please )?(?:tell me|explain|find out|look up),? |tell me |do you know "
    r"|i(?: would|['’]d) like to know |i (?:want|need) to know |i was wondering,? )+"
    rf"|(?:(?<=[.?!]) (?:many )?(?:{_THANKS})(?: in advance| a lot)?[.!]*|, please[.?!]?)$",
    re.IGNORECASE,
)
"""Only those, at either end, that cannot be a part of a name. A search query can do without them."""


def _phrases(listed: str) -> frozenset[tuple[str, ...]]:
    return frozenset(tuple(phrase.split()) for phrase in listed.split(","))


# Phrases are in lower case, with a space for an apostrophe.
SMALL_TALK = _phrases(
    """hi, hello, hey, hiya, howdy, yo, greetings, hi there, hello there, hey there, hi all, hi everyone,
    hello everyone, morning, good morning, good afternoon, good evening, good night, good day, nice to meet you,
    how are you, how are you today, how are you doing, how s it going, how is it going, how do you do, what s up,
    who are you, what are you, what s your name, what is your name, who made you, who built you, who created you,
    are you there, are you a bot, are you a robot, are you a human, are you an ai, are you a real person,
    what can you do, help, what can you help with, what can you help me with, how can you help, how can you help me,
    can you help, help me, can you help me, thanks, thank you, thx, ty, cheers, many thanks, thanks a lot,
    thanks again, thanks so much, thanks very much, thanks for your help, thanks for the help, thank you so much,
    thank you very much, thank you for your help, much appreciated, that helps, that helped, that s helpful,
    that was helpful, very helpful, that was really helpful, that was very helpful, that s great, that s perfect,
    that s all, that s all for today, that s all for now, good job, well done, got it, i see, makes sense,
    that makes sense, understood, never mind, no problem, ok, okay, great, cool, nice, perfect, awesome, excellent,
    sorry, lol, wow, oh, ah, yes, yes please, no, yep, nope, test, testing, bye, goodbye, see you, see you later,
    see you soon, take care, have a nice day, have a good day, have a great day, have a good weekend, hola,
    buenos días, buenas tardes, buenas noches, gracias, muchas gracias, adiós, cómo estás, qué tal, bonjour, bonsoir,
    salut, merci, merci beaucoup, au revoir, ça va, hallo, guten tag, guten morgen, guten abend, danke, danke schön,
    vielen dank, tschüss, ciao, buongiorno, grazie, grazie mille, olá, bom dia, obrigado, obrigada, bedankt, hej,
    tack, merhaba, teşekkürler, cześć, dziękuję, привет, здравствуйте, спасибо, 你好, 你好吗, 您好, 谢谢, 谢谢你,
    再见, こんにちは, こんばんは, おはよう, おはようございます, ありがとう, ありがとうございます,
    ありがとうございました, 안녕, 안녕하세요, 감사합니다, مرحبا, شكرا, السلام عليكم, नमस्ते, धन्यवाद, namaste"""
)
"""A message is small talk if it is made of these alone."""
FOLLOW_UPS = _phrases(
    """why, why not, why is that, how, how so, how come, when, where, who, what, really, are you sure,
    what do you mean, what does that mean, more, tell me more, tell me more about it, tell me more about that,
    more details, go on, continue, elaborate, elaborate on that, expand on that, clarify, explain, explain that,
    explain it, explain more, explain that more simply, say that again, say that more briefly, repeat that,
    rephrase that, shorter, simpler, give me an example, give an example, for example, anything else, what else,
    then, then what, the others, the rest, the first one, the second one, the last one, the other one,
    what about the others, what about the first one, what about the second one, what about the last one,
    what about the other one,
    what about that, what about it, explain again, explain that again, explain it again"""
)
"""A message is a follow-up if it is one of these, apart from a courtesy and a format."""
