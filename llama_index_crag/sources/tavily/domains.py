"""Checking results against the domain lists, which Tavily may treat as a preference."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

_HOST = re.compile(r"[a-z0-9_.-]{1,253}")


def domain_list(name: str, domains: Sequence[str] | None, limit: int) -> tuple[str, ...]:
    listed = (domains,) if isinstance(domains, str) else tuple(domains or ())
    if len(listed) > limit or not all(isinstance(domain, str) and _domain(domain) for domain in listed):
        raise ValueError(f"{name} must be a list of at most {limit} domain names, such as ['example.org'].")
    return tuple(domain.strip() for domain in listed)


def allowed(url: str, included: Sequence[str], excluded: Sequence[str]) -> bool:
    """By host name, subdomains included. An excluded entry with a path is left to Tavily."""
    host = _host(url)
    whole_sites = [entry for entry in excluded if "/" not in entry.split("://")[-1].rstrip("/")]
    return (not included or _within(host, included)) and not _within(host, whole_sites)


def _within(host: str, entries: Sequence[str]) -> bool:
    return any(f".{host}".endswith(f".{_domain(entry)}") for entry in entries)


def _domain(entry: str) -> str:
    return _host("https://" + entry.strip().split("://", 1)[-1].removeprefix("*").removeprefix("."))


def _host(url: str) -> str:
    try:
        # A browser reads a backslash as a slash, and so ends the host there.
        parts = urlsplit(url.replace("\\", "/"))
        host = (parts.hostname or "")[:254].removesuffix(".").encode("idna").decode()
    except ValueError:
        return ""
    return host if parts.scheme in ("http", "https") and _HOST.fullmatch(host) else ""
