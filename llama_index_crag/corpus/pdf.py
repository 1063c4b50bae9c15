"""PDF files."""

import re
from io import BytesIO

from llama_index_crag.corpus.content import Content, UnreadableError
from llama_index_crag.corpus.decoding import tidy

_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "ﬆ": "st"})
# What programs put in the title when the author gave none: a stock phrase, or the name of the source file.
_PLACEHOLDER = re.compile(
    r"untitled( \w+)?|\(anonymous\)|(document|slide|presentation) ?\d*|powerpoint presentation"
    r"|microsoft (word|powerpoint|excel) - .*|.*\.(docx?|pptx?|xlsx?|odt|rtf|indd|dvi|tex|pdf)",
    re.IGNORECASE,
)


def read_pdf(data: bytes) -> Content:
    """The text layer of each page. A file that is locked only against editing or copying opens without a password."""
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    try:
        reader = PdfReader(BytesIO(data))
        pages = tuple(tidy(page.extract_text()).translate(_LIGATURES).strip() for page in reader.pages)
        title = reader.metadata.title if reader.metadata else None
    except FileNotDecryptedError as error:
        raise UnreadableError("it is encrypted (save a copy without the password)") from error
    except Exception as error:  # A damaged file makes pypdf raise almost any built-in exception.
        raise UnreadableError(f"it is damaged, or not a PDF ({str(error)[:100]})") from error
    if not any(pages):
        raise UnreadableError("it has no text layer (if it is a scan, run OCR on it)")
    title = tidy(title).strip() if isinstance(title, str) else ""
    return Content("" if _PLACEHOLDER.fullmatch(title) else title, pages)
