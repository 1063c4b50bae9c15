"""Reading Word, PowerPoint and Excel files, with anydoc.

Only `anydoc.to_document` is called, which works on this machine alone.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import anydoc
from anydoc import Block, Inline

from llama_index_crag.readers.content import Content, check_length
from llama_index_crag.readers.html import list_label
from llama_index_crag.readers.office_package import END_OF_SLIDE, Package, end_slide
from llama_index_crag.readers.plain import opening_title
from llama_index_crag.readers.signs import spell_out
from llama_index_crag.readers.tables import EMPTY, Cell, format_sheet, format_table
from llama_index_crag.text.formats import UnreadableError, tidy

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_LIST_STYLES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


def read_word(data: bytes) -> Content:
    """The text with its tracked changes accepted. A footnote follows the paragraph that refers to it."""
    with _opened(data) as package:
        document = anydoc.to_document(package.edited(), "docx")
    text = _finished(_Writer(document).blocks(document.blocks))
    return Content(opening_title(text), (text,))


def read_slides(data: bytes) -> Content:
    """Each slide with its speaker's notes. A hidden slide is left empty, so that the others keep their numbers."""
    with _opened(data) as package:
        slides = package.slides()
        for slide in slides:
            end_slide(slide)
        document = anydoc.to_document(package.edited(), "pptx")
        writer = _Writer(document)
        pages = tuple(
            "" if slide.get("show") in ("0", "false") else _finished(writer.blocks(blocks))
            for slide, blocks in zip(slides, _blocks_by_slide(document.blocks), strict=True)
        )
    return Content("", pages, tuple({"slide": number} for number in range(1, len(pages) + 1)))


def _blocks_by_slide(blocks: Sequence[Block]) -> list[list[Block]]:
    slides: list[list[Block]] = [[]]
    for block in blocks:
        if any(inline.text == END_OF_SLIDE for inline in block.content or ()):
            slides.append([])
        elif block.kind == "block_quote" and len(slides) > 1 and not slides[-1]:
            slides[-2].append(block)  # The notes come as a quotation, after the slide's last box.
        else:
            slides[-1].append(block)
    return slides[:-1]


def read_workbook(data: bytes) -> Content:
    """Each visible sheet under its name. A number reads as its cell shows it, and a date as 2025-03-04."""
    with _opened(data) as package:
        document = anydoc.to_document(package.edited(), "xlsx")
    writer = _Writer(document)
    sheets: dict[str, str] = {}
    name = next(iter(package.sheet_names()), "")  # anydoc names the sheets only if there are several.
    for block in document.blocks:
        if block.kind == "heading":
            name = writer.inlines(block.content or ())
        elif block.table and (text := format_sheet(writer.grid(block.table))):
            sheets[name] = f"{sheets.get(name, f'## {name}')}\n\n{text}"
    return Content("", tuple(map(_finished, sheets.values())), tuple({"sheet": name} for name in sheets))


@contextmanager
def _opened(data: bytes) -> Iterator[Package]:
    """The file's parts. Whatever goes wrong with them in the block becomes an `UnreadableError`."""
    if data.startswith(_COMPOUND_FILE):
        raise UnreadableError("it is encrypted, or in a format from before 2007 (save a copy without a password)")
    try:
        yield Package(data)
    except UnreadableError:
        raise
    except anydoc.ResourceLimitError as error:
        raise UnreadableError(f"it is over the limit of its reader, {error.limit} (split it)") from error
    except Exception as error:  # Damage shows as an error from zipfile, zlib, lxml or anydoc, or as a missing part.
        raise UnreadableError(f"it is damaged, or not what its extension says ({str(error)[:100]})") from error


def _finished(markdown: str) -> str:
    return "\n".join(line.rstrip() for line in spell_out(tidy(markdown)).split("\n")).strip()


class _Writer:
    """Writes anydoc's blocks as Markdown. Its own writer splits numbers by emphasis, and leaves merged cells empty."""

    def __init__(self, document: anydoc.Document) -> None:
        self._notes = {note.id: note for note in document.notes}
        self._labels: dict[str, str] = {}
        self._counts = Counter[str]()
        self._unwritten_notes: list[str] = []
        self._length = 0

    def blocks(self, blocks: Sequence[Block]) -> str:
        """The blocks, each followed by the notes that it refers to."""
        texts = []
        for block in blocks:
            texts.append(self._block(block))
            while self._unwritten_notes:
                note = self._unwritten_notes.pop(0)
                texts.append(f"[note {self._labels[note]}] {self._nested(self._notes[note].blocks, ' ')}")
        return "\n\n".join(filter(None, texts))

    def _nested(self, blocks: Sequence[Block], gap: str) -> str:
        return gap.join(filter(None, map(self._block, blocks)))

    def _block(self, block: Block) -> str:
        if table := block.table:
            if len(table.grid) == 1:  # A box around text, or text in columns.
                return "\n\n".join(self._nested(slot.cell.blocks, "\n\n") for slot in table.grid[0] if slot.cell)
            return format_table(self.grid(table))
        if listing := block.list:
            return "\n".join(self._items(listing))
        if block.blocks:
            return self._nested(block.blocks, "\n\n")
        if block.text:
            return f"$${block.text}$$" if block.kind == "math" else f"```\n{block.text}\n```"
        text = self.inlines(block.content or ()).strip()
        return f"{'#' * block.level} {' '.join(text.split())}" if block.level and text else text

    def _items(self, listing: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(listing.items, listing.start):
            label = list_label(number, _LIST_STYLES.get(listing.marker, "")) + "."
            label = "-" if listing.marker == "bullet" else item.marker_label or label
            if text := self._nested(item.blocks, "\n"):
                yield f"{label} " + text.replace("\n", "\n  ")

    def grid(self, table: anydoc.Table) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        for slots in table.grid:
            row: list[Cell] = []
            rows.append(row)  # Now, since a merged cell may begin earlier in this row.
            for slot in slots:
                if cell := slot.cell:
                    blocks = cell.blocks
                    row.append(Cell(self._nested(blocks, " ")) if blocks else EMPTY)
                else:
                    row.append(rows[slot.origin_row or 0][slot.origin_col or 0])
        return rows

    def inlines(self, inlines: Sequence[Inline]) -> str:
        texts = []
        for is_struck, run in groupby(inlines, lambda inline: bool(inline.style and inline.style.strike)):
            text = "".join(map(self._inline, run))
            texts.append(f"~~{text}~~" if is_struck and text.strip() else text)
        self._length += sum(map(len, texts))
        check_length(self._length)
        return "".join(texts)

    def _inline(self, inline: Inline) -> str:
        match inline.kind:
            case "link":
                return self.inlines(inline.content or ())
            case "line_break":
                return "\n"
            case "checkbox":
                return "[x] " if inline.checked else "[ ] "
            case "image":
                return f" {inline.alt} " if inline.alt else ""
            case "math":
                return f"${inline.text}$"
            case "note_ref" if inline.note_id in self._notes:
                return f" [note {self._label_of(inline.note_id)}]"
        return inline.text or ""

    def _label_of(self, note: str) -> str:
        """Word counts footnotes in digits, and endnotes in Roman numerals."""
        if note not in self._labels:
            kind = self._notes[note].kind
            self._counts[kind] += 1
            self._labels[note] = list_label(self._counts[kind], "i" if kind == "endnote" else "")
            self._unwritten_notes.append(note)
        return self._labels[note]
