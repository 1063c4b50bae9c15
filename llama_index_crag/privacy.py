"""What may leave for a third party's search."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from llama_index_crag.cleaning import visible
from llama_index_crag.personal import personal_spans
from llama_index_crag.words import content_words

_log = logging.getLogger("llama_index_crag")


@dataclass(frozen=True)
class Privacy:
    """Applies to each query for a third party, after rewriting. The user's own retriever gets queries as they are.

    Args:
        redact: remove e-mail addresses, card and phone numbers, IBANs and key-like tokens.
        patterns: regular expressions whose matches are removed too, even with `redact=False`.
        hook: gets the redacted query, and returns the one to send or None to send nothing. If it raises, or returns
            anything else, nothing is sent. It is called synchronously, so keep it quick.
        follow_up: let the text of local documents shape a follow-up query to a third party.
    """

    redact: bool = True
    # Both may hold the very names that are to stay private.
    patterns: Sequence[str | re.Pattern[str]] = field(default=(), repr=False)
    hook: Callable[[str], str | None] | None = field(default=None, repr=False)
    follow_up: bool = False

    def __post_init__(self) -> None:
        for name in ("redact", "follow_up"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {type(value).__name__}.")
        if self.hook is not None and (not callable(self.hook) or inspect.iscoroutinefunction(self.hook)):
            raise TypeError("hook must be a plain function, not an async one, from a query to a query or None.")
        listed = (self.patterns,) if isinstance(self.patterns, str | re.Pattern) else self.patterns
        object.__setattr__(self, "patterns", tuple(_compiled(at, pattern) for at, pattern in enumerate(listed)))

    def outgoing(self, query: str, source_name: str) -> str | None:
        """The query to send to a source; None if the hook vetoes it or nothing searchable is left."""
        sent = self.redacted(query)
        if not sent.strip() or (sent != query and not content_words(sent)):
            return None
        if self.hook is None:
            return sent
        try:
            changed = self.hook(sent)
        except Exception as error:
            # Only the type: the message may quote the query.
            _log.warning("Nothing was sent to %s: the privacy hook raised %s.", source_name, type(error).__name__)
            return None
        if not isinstance(changed, str | None):
            _log.warning("Nothing was sent to %s: the privacy hook must return a query or None.", source_name)
            return None
        return changed if changed and changed.strip() else None

    def redacted(self, text: str) -> str:
        """The text without what is private. No placeholder is left, since a search would look for it."""
        if not self.redact and not self.patterns:
            return text
        text = visible(text)
        spans = [hit.span() for pattern in self.patterns for hit in re.finditer(pattern, text) if hit[0]]
        if self.redact:
            spans += personal_spans(text)
        if not spans:
            return text
        parts, at = [], 0
        for start, end in sorted(spans):
            parts.append(text[at:start])
            at = max(at, end)
        return " ".join(" ".join([*parts, text[at:]]).split())


def _compiled(place: int, pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise TypeError(f"patterns[{place}] must be a regular expression over text; got {type(pattern).__name__}.")
    try:
        return pattern if isinstance(pattern, re.Pattern) else re.compile(str(pattern))
    except re.error as error:
        raise ValueError(f"patterns[{place}] is no regular expression ({error}); use re.escape for text.") from None
