"""What the built-in web sources share: HTTP requests, and turning pages into nodes."""

import asyncio
import re
import ssl
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cache
from typing import Annotated, Any, TypeVar

import httpx
from llama_index.core.schema import NodeWithScore, TextNode
from pydantic import Field

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.calls import Calls, Work
from llama_index_crag.runtime.secrets import describe_error, redact
from llama_index_crag.sources.attempts import http_failure
from llama_index_crag.text.words import content_words

T = TypeVar("T")

MAX_REPLY = 10_000_000
"""Bytes, after decompression."""
MAX_TEXT = 50_000
"""Characters in a node."""
PageSize = Annotated[int, Field(ge=1500, le=MAX_TEXT)]
_MAX_READ = 500_000
_MAX_LABEL = 2000
_BLOCK = 1000
_HEADING = re.compile(r"#{1,6} [^\n]{1,200}")


class JsonClient(httpx.AsyncClient):
    """Gives a reply that is a JSON object, or raises a `SearchError` free of `secrets`. Each search has its own.

    `causes` explain HTTP statuses. That of 200 says what to do about a reply that is no JSON object.
    """

    def __init__(self, service: str, causes: Mapping[int, str], secrets: Sequence[str], **options: Any) -> None:
        super().__init__(verify=tls_context(), **options)
        self.service = service
        self.causes = causes
        self.secrets = secrets

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            reply = await self._send_bounded(request, options)
        except httpx.HTTPError as error:
            cause = describe_error(error, *self.secrets)
        else:
            return self._checked(reply)
        # Raised out here, so that the original error, whose request holds the key, is not attached as its context.
        raise SearchError(f"The connection to {self.service} failed: {cause}", transient=True)

    async def _send_bounded(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        body = bytearray()
        async with aclosing(await super().send(request, **{**options, "stream": True})) as reply:
            async for chunk in reply.aiter_bytes():
                body += chunk
                if len(body) > MAX_REPLY:
                    raise SearchError(f"The reply from {request.url.host} is over the limit of {MAX_REPLY:,} bytes.")
        headers = [(name, value) for name, value in reply.headers.raw if name.lower() != b"content-encoding"]
        return httpx.Response(reply.status_code, headers=headers, content=bytes(body), request=request)

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        status = reply.status_code
        body: Any = None
        with suppress(ValueError, RecursionError):
            body = reply.json()
        if status != 200:
            cause = self.causes.get(status, f"The request to {self.service} failed")
            detail = ""
            with suppress(LookupError, TypeError):  # Only Tavily explains itself in this form.
                detail = f": {redact(json_text(body['detail']['error']), *self.secrets)}"
            raise http_failure(f"{cause} (HTTP {status}{detail}).", status, reply.headers)
        if not isinstance(body, dict):
            raise SearchError(self.causes[200], transient=True)
        return reply


@cache
def tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def on_a_loop(calls: Calls, work: Work[T], timeout: float) -> T:
    """Run async requests inside `fetch`, for which a sync caller has a thread without a loop.

    A sync client times each read, so a trickling reply could hold it for ever. An async one can be cancelled.
    """
    return await calls.either(lambda: asyncio.run(asyncio.wait_for(work(), timeout)), work)


def page_node(text: str, title: str, url: str, score: float | None = None, **more: str) -> NodeWithScore:
    """A page as a node, whose id depends only on the URL and the text. What `more` holds joins its metadata."""
    labels = {"title": title, "url": url, **{name: value for name, value in more.items() if value}}
    metadata = {name: " ".join(value[:_MAX_LABEL].split()) for name, value in labels.items()}
    text = text[:MAX_TEXT]
    id_ = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{url}\n{text}"))
    return NodeWithScore(node=TextNode(id_=id_, text=text, metadata=metadata), score=score)


def json_text(value: object) -> str:
    """A value from a server's JSON as text that can be encoded; "" if it is no string."""
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def json_objects(value: object) -> list[dict[str, Any]]:
    """The objects in a value from a server's JSON that should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def excerpt(text: str, query: str, limit: int) -> str:
    """At most `limit` characters: the opening and the best-matching paragraphs, in order and under their headings."""
    blocks = list(_headed_blocks(text[:_MAX_READ]))
    asked = set(content_words(query))
    matches = [asked.intersection(content_words(f"{heading} {body}")) for heading, body in blocks]
    counts = Counter(word for match in matches for word in match)
    worth = [sum(1 / counts[word] for word in sorted(match)) for match in matches]  # A rare word counts for more.
    kept = []
    for at in sorted(range(len(blocks)), key=lambda at: (at > 0, -worth[at])):
        size = sum(map(len, blocks[at])) + 4  # With the blank lines after the heading and the body.
        if size <= limit:
            kept.append(at)
            limit -= size
    parts = []
    above = ""
    for heading, body in (blocks[at] for at in sorted(kept)):
        parts += [body] if heading == above else [heading, body]
        above = heading
    return "\n\n".join(parts)


def _headed_blocks(text: str) -> Iterator[tuple[str, str]]:
    heading = ""
    for paragraph in filter(None, map(str.strip, text.split("\n\n"))):
        if found := _HEADING.match(paragraph):
            heading = found[0]
        start = found.end() if found else 0
        while start < len(paragraph):
            end = _block_end(paragraph, start)
            if body := paragraph[start:end].strip():
                yield heading, body
            start = end


def _block_end(paragraph: str, start: int) -> int:
    end = start + _BLOCK
    if end >= len(paragraph):
        return end
    places = (paragraph.rfind(mark, start + _BLOCK // 4, end) for mark in ("\n", ". ", "。", " "))
    return next((place + 1 for place in places if place > 0), end)
