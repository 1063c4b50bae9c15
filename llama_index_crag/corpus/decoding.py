"""Bytes to text, for files that do not say how they were saved."""

import codecs
import re
import unicodedata
from contextlib import suppress

from llama_index_crag.corpus.content import UnreadableError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODE_PAGES = [f"cp{n}" for n in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949, 950)]
_CANDIDATES = [*_CODE_PAGES, "gb18030", "euc_jp", "koi8_r", "utf_16_le", "utf_16_be"]
_SAMPLE = 65_536
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")  # as in text saved from a terminal
_INVISIBLE = re.compile(r"[\ufeff\u200b\u00ad\ud800-\udfff]")
_BREAKS = re.compile(r"\r\r\n|\r\n|[\r\x0b\x0c\x85\u2028\u2029]")
_FOREIGN_RUN = re.compile(r"[^\x00-\x7f]{3,}")
_FOREIGN = re.compile(r"[^\x00-\x7f]")
_SYMBOL_IN_WORD = re.compile(r"[^\W\d_][\xa1-\xac\xae-\xb3\xb6\xb8-\xbf][^\W\d_]")


def decode(data: bytes, declared: str | None = None) -> str:
    """Decode by the byte order mark, else as UTF-8, else by the `declared` charset, else by the likeliest code page."""
    text = _COLOURS.sub("", _decode(data, declared).rstrip("\0"))
    if len(_CONTROLS.findall(text[:_SAMPLE])) > 2 + min(len(text), _SAMPLE) // 20:
        raise UnreadableError("it is binary, not text")
    return tidy(text)


def tidy(text: str) -> str:
    """One kind of line break, one form of each accent, and no control characters."""
    text = _INVISIBLE.sub("", _CONTROLS.sub("", _BREAKS.sub("\n", text)))
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").replace("\u202f", " "))


def _decode(data: bytes, declared: str | None) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    even, odd = data[0:_SAMPLE:2].count(0), data[1:_SAMPLE:2].count(0)
    # In UTF-16 every space and line break has a zero byte, always on the same side.
    if max(even, odd) > 4 * min(even, odd) + min(len(data), _SAMPLE) // 100 + 1:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-16-le" if odd > even else "utf-16-be")
    text = data.decode("utf-8", errors="replace")
    # Other encodings hardly ever form valid UTF-8, so a few bad bytes among good ones mean damaged UTF-8.
    if 4 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", errors="ignore")):
        return text
    if declared:
        with suppress(LookupError, ValueError):
            name = codecs.lookup(declared).name
            if not name.startswith("utf"):
                return data.decode("cp1252" if name in ("ascii", "iso8859-1") else name)
    return _guess(data)


def _reads_as_western(sample: str) -> bool:
    """Accents stand alone or in pairs, no symbol stands inside a word, and control characters are rare."""
    in_runs = sum(map(len, _FOREIGN_RUN.findall(sample)))
    oddities = len(_SYMBOL_IN_WORD.findall(sample)) + len(_CONTROLS.findall(sample))
    return 3 * in_runs <= len(_FOREIGN.findall(sample)) and oddities <= len(sample) // 1000


def _guess(data: bytes) -> str:
    from charset_normalizer import from_bytes

    # Statistics cannot tell code pages apart by a few accents, so the commonest wins wherever it reads as Western.
    with suppress(UnicodeDecodeError):
        text = data.decode("cp1252")
        if _reads_as_western(text[:_SAMPLE]):
            return text
    best = from_bytes(data, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    if best is None:
        raise UnreadableError("it is binary, or in an unknown encoding (save it as UTF-8)")
    return str(best)
