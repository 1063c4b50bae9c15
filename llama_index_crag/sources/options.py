"""Checking the options that the built-in sources share."""

from collections.abc import Sequence
from typing import Any, Self
from urllib.parse import urlsplit


class Credential:
    """A key or a header's value. Copies share it, no repr shows it, and it is empty after pickling."""

    __slots__ = ("value",)

    def __init__(self, value: str = "") -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Credential, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def whole(name: str, value: int, least: int, most: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}; got {value!r}.")
    return value


def one_of(name: str, value: str | None, choices: Sequence[str]) -> str | None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    return value


def address(name: str, url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{name} must start with https:// or http:// and name a host.")
    if "@" in parts.netloc:
        raise ValueError(f"{name} must not hold a user name or password, which a pickle would keep.")
    return url.strip()
