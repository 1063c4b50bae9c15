"""Yes and no, as people type them and as spreadsheets save them in other languages."""

import re
import unicodedata

_YES = (
    "true t yes y answerable ✓ ✔ ✅ ☑ wahr ja j vrai oui verdadero sí si vero sì verdadeiro sim waar sant sann sand "
    "tosi kyllä prawda tak pravda igaz igen doğru evet da истина да так αληθές ναι はい 是 예 네 نعم"
)
_NO = (
    "false f no n unanswerable ✗ ✘ ❌ falsch nein faux non falso não nao onwaar nee falskt falsk usann nej nei "
    "epätosi ei fałsz nie nepravda ne hamis nem yanlış yanliş hayır hayir ложь нет ні "
    "ψευδές όχι いいえ 否 아니요 لا"
)
_WORDS = {word.casefold(): value for words, value in ((_YES, True), (_NO, False)) for word in words.split()}
_NUMBER = re.compile(r"([01])([.,]0+)?")


def boolean(value: object) -> bool | None:
    """None for a blank, and for anything that is not clearly one or the other."""
    word = unicodedata.normalize("NFKC", str(value)).casefold().strip().strip("'=().\ufe0f")
    if number := _NUMBER.fullmatch(word):
        return number[1] == "1"
    return _WORDS.get(word)
