"""Which nodes are stale: too old, or superseded by a later version."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from llama_index.core.schema import NodeWithScore
from pydantic import Field, InstanceOf

from llama_index_crag.runtime.nodes import title_of
from llama_index_crag.runtime.options import checked
from llama_index_crag.text.clean import one_line
from llama_index_crag.text.dates import read_date

_PUBLISHED = "published_date"
_MAX_DAYS = 1_000_000
_MAX_WARNINGS = 5
_LONGEST_VERSION = 40
_LABEL = re.compile(r"(?:version|ver|v|revision|rev|release|edition|issue|r)(?:[\s._:#-]+|(?=\d))")
_EARLY = ("dev", "draft", "alpha", "beta", "pre", "preview", "rc")

_Age = Annotated[timedelta, Field(gt=timedelta(0), le=timedelta(days=_MAX_DAYS))]
_Days = Annotated[float, Field(gt=0, le=_MAX_DAYS)]
_MetadataKey = Annotated[str, Field(min_length=1)]
_VersionPart = tuple[int, int, str]
# The kinds of a version's parts, in the order that makes 2rc1 < 2 < 2b < 2.1.
_PRE_RELEASE, _END, _LETTERS, _NUMBER = range(4)


@checked
@dataclass(frozen=True)
class Freshness:
    """When a node is out of date, and what to do if only such nodes answer.

    A node is *stale* if it is too old, or if a later version of its document has replaced it. It then never makes the
    verdict Correct, and its grade's `stale` holds the reason.

    Args:
        max_age: The greatest age of a fresh node, as a `timedelta` or in days. Give this, `version_key` or both.
        date_key: The metadata key of a node's date. Beware of `last_modified_date`, which copying a file can renew.
        version_key: The metadata key of a node's version. Only the highest version of each document is fresh.
        document_key: The metadata key that names a node's document. By default its title, or else its `file_name`.
        latest: Each document's current version, as a mapping or a quick function. By default the highest retrieved.
        source: The `Source`, retriever or function to search, in place of the fallback, when only stale nodes answer.
        on_failure: If that finds no answer, whether to `"refuse"`, or to `"answer"` from the stale text and say so.
        undated: Whether a node without a readable date, or without a version, is `"fresh"` or `"stale"`.
        day_first: Whether 01/02/2024 is in February. With None, such a date is stale if either reading is.
        clock: A function that gives the current time, as a `datetime` or in seconds since 1970.
    """

    max_age: _Age | _Days | None = None
    _: KW_ONLY
    date_key: _MetadataKey = "date"
    version_key: _MetadataKey | None = None
    document_key: _MetadataKey | None = None
    latest: InstanceOf[Mapping[Any, object]] | Callable[[Any], object] | None = field(
        default=None, repr=False, hash=False
    )
    source: Any = field(default=None, repr=False, hash=False)
    on_failure: Literal["refuse", "answer"] = "refuse"
    undated: Literal["fresh", "stale"] = "fresh"
    day_first: bool | None = None
    clock: Callable[[], float | datetime] = field(default=time.time, repr=False)

    def __post_init__(self) -> None:
        if self.max_age is None and self.version_key is None:
            raise ValueError("Freshness needs max_age, version_key or both; without them no node could be stale.")
        if self.version_key is None and (self.latest is not None or self.document_key is not None):
            raise ValueError("latest and document_key compare versions: name the metadata key in version_key too.")
        if isinstance(self.max_age, int | float):
            object.__setattr__(self, "max_age", timedelta(days=self.max_age))

    def assess(self, nodes: Sequence[NodeWithScore], *, checked: bool = False) -> list[str]:
        """For each node of one retrieval, the reason why it is stale, or "". The reason can be shown to a user.

        `checked` nodes are results of a search. They need no date, and `published_date` counts as one.
        """
        is_required = self.undated == "stale" and not checked
        date_keys = [self.date_key, _PUBLISHED] if checked else [self.date_key]
        too_old = [self._too_old(node, date_keys, is_required) for node in nodes]
        superseded = self._superseded(nodes, is_required)
        return ["; ".join(filter(None, reasons)) for reasons in zip(too_old, superseded, strict=True)]

    def unread(self, nodes: Sequence[NodeWithScore]) -> list[str]:
        """Return up to five warnings about dates and versions that are unreadable or ambiguous."""
        return list(dict.fromkeys(warning for node in nodes for warning in self._doubts(node)))[:_MAX_WARNINGS]

    def _doubts(self, node: NodeWithScore) -> list[str]:
        doubts = []
        value = node.node.metadata.get(self.date_key)
        if self.max_age is not None and version_text(value):
            dated = read_date(value, self.day_first)
            named = f"The date {str(value)[:40]!r} under {self.date_key!r}"
            if dated is None:
                doubts.append(f"{named} cannot be read, so its node counts as {self.undated}. Write it as YYYY-MM-DD.")
            elif dated.ambiguous:
                doubts.append(f"{named} may be {dated.shown}, so the earlier counts. Set Freshness(day_first=...).")
        if version := self._version(node):
            named = f"The version {version!r} under {self.version_key!r}"
            if self._document(node) is None:
                doubts.append(f"{named} belongs to no document, so it is not compared. Check document_key.")
            elif self.latest is None and version_rank(version) is None:
                doubts.append(f"{named} has no order, so it is not compared. Number it, or set Freshness(latest=...).")
        return doubts

    def _too_old(self, node: NodeWithScore, date_keys: Sequence[str], is_required: bool) -> str:
        if not isinstance(self.max_age, timedelta):
            return ""
        dates = (read_date(node.node.metadata.get(key), self.day_first) for key in date_keys)
        dated = next(filter(None, dates), None)
        if dated is None:
            return "no readable date" if is_required else ""
        now = self.clock()
        now = now.replace(tzinfo=now.tzinfo or UTC) if isinstance(now, datetime) else datetime.fromtimestamp(now, UTC)
        if now - dated.earliest <= self.max_age:
            return ""
        hedge = "" if now - dated.latest > self.max_age else "possibly "
        return f"dated {dated.shown}, {hedge}older than {_word_age(self.max_age)}"

    def _superseded(self, nodes: Sequence[NodeWithScore], is_required: bool) -> list[str]:
        if self.version_key is None:
            return [""] * len(nodes)
        reasons = ["no version" if is_required and not self._version(node) else "" for node in nodes]
        documents: dict[str, list[int]] = {}
        for at, node in enumerate(nodes):
            document = self._document(node) if self._version(node) else None
            if document is not None:
                documents.setdefault(str(document).casefold(), []).append(at)
        for places in documents.values():
            found = [self._version(nodes[at]) for at in places]
            try:
                judged = _compare_versions(found, self._current(nodes[places[0]]))
            except Exception as error:  # The user's function failed: its message may hold a password.
                judged = [f"version {v}, and looking up the current one failed ({type(error).__name__})" for v in found]
            for at, reason in zip(places, judged, strict=True):
                reasons[at] = reason
        return reasons

    def _version(self, node: NodeWithScore) -> str:
        return version_text(node.node.metadata.get(self.version_key)) if self.version_key else ""

    def _document(self, node: NodeWithScore) -> object:
        metadata = node.node.metadata
        # `title_of` prettifies a file's name, but users list their files as they are spelt.
        default = title_of(node, or_file=False) or metadata.get("file_name")
        name = metadata.get(self.document_key) if self.document_key else default
        return None if name == "" else name

    def _current(self, node: NodeWithScore) -> str:
        document = self._document(node)
        if isinstance(self.latest, Mapping):
            spellings = (document, str(document)) if isinstance(document, str | int) else (str(document),)
            return version_text(next((self.latest[name] for name in spellings if name in self.latest), None))
        return version_text(self.latest(document)) if self.latest else ""


def version_text(version: object) -> str:
    """The version as one short line without a label such as "v" or "Rev"; "" for none."""
    if version is None or version != version:  # A table's empty cell is NaN.
        return ""
    text = one_line(str(version).strip()[:_LONGEST_VERSION])
    label = _LABEL.match(text.lower())
    return text[label.end() :] if label else text


def version_rank(version: str) -> tuple[_VersionPart, ...] | None:
    """A key by which 1.10 follows 1.9, AA follows Z, and 2.0 follows 2.0rc1. None for a mere word, such as "final"."""
    text = version.lower().partition("+")[0]
    if not re.search(r"\d|^[a-z]{1,2}$", text):
        return None
    text = re.sub(r"(?<=\d)([ab])(?=\d)", lambda letter: "alpha" if letter[1] == "a" else "beta", text)
    parts: list[_VersionPart] = []
    for token in [*re.findall(r"\d+|[^\W\d_]+", text), ""]:
        if token.isdecimal():
            parts.append((_NUMBER, int(token), ""))
            continue
        while len(parts) > 1 and parts[-1] == (_NUMBER, 0, ""):  # 2.0 equals 2.
            parts.pop()
        if token in _EARLY:
            parts.append((_PRE_RELEASE, _EARLY.index(token), ""))
        else:
            parts.append((_LETTERS if token else _END, len(token), token))
    return tuple(parts)


def _compare_versions(found: list[str], current: str) -> list[str]:
    """Why each version of one document is stale, given the `current` one or ""."""
    ranks = {version: version_rank(version) for version in (*found, current)}
    # Ranks compare only within a scheme, numbers or letters: nothing says whether revision C came before or after 2.
    schemes = {version: rank[0][0] for version, rank in ranks.items() if rank}
    newest = {schemes[version]: version for version in sorted(schemes, key=lambda version: ranks[version] or ())}

    def reason(version: str) -> str:
        if current and (version not in schemes or schemes[version] != schemes.get(current)):
            return "" if version.casefold() == current.casefold() else f"version {version}, superseded by {current}"
        best = newest[schemes[version]] if version in schemes else version
        return "" if ranks[best] == ranks[version] else f"version {version}, superseded by {best}"

    return [reason(version) for version in found]


def _word_age(age: timedelta) -> str:
    seconds = age.total_seconds()
    units = (("day", 86_400), ("hour", 3_600), ("minute", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds % size == 0), ("second", 1))
    return f"{seconds / size:.10g} {unit}{'' if seconds == size else 's'}"
