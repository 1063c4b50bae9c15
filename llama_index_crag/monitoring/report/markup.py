"""Text and links as HTML that can do nothing but show them."""

import html
import re

from llama_index_crag.monitoring.report.sections import Link

# Control characters, direction overrides, and what neither UTF-8 nor XML can hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_WEB = re.compile(r"https?://\S+", re.IGNORECASE | re.ASCII)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


def escape(text: str) -> str:
    return html.escape(printable(text))


def is_web_address(url: str) -> bool:
    return _WEB.fullmatch(printable(url)) is not None


def anchor(link: Link) -> str:
    text = escape(link.text or link.url)
    return f'<a href="{escape(link.url)}" rel="noreferrer">{text}</a>' if is_web_address(link.url) else text
