"""Keeping keys out of errors, logs and pickles. It does not import pydantic, for which `crag --help` would wait."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

from llama_index_crag.text.clean import one_line

KEY_SHAPE = re.compile(
    r"(?<![\w-])(?:(?:sk|pk|rk|tvly|gsk|hf|xai|pplx|gh[pousr]|github_pat|glpat|xox[a-z]|npm|pypi|whsec)[-_]"
    r"(?=[\w-]{0,80}[A-Z0-9])(?=[\w-]{0,80}[^\W_]{12})[\w-]+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{20,}|eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}KEY-----)?"
    r"|(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,200}(?P<at>@)",
    re.ASCII,
)
"""What is surely a key, or the login in a URL. It is removed from outgoing queries and from messages."""
# A message loses little by one blank too many, so there a key may also be short, partly masked or merely labelled.
_KEY_IN_MESSAGE = re.compile(
    r"(?!HF_[A-Z_]+\b)"  # The name of a variable, such as HF_ENDPOINT.
    r"(?i:\b(?:sk|tvly|gsk|hf|xai|pplx)[-_][\w*-]{6,}|\bAIza[\w-]{20,}"
    r"|(?P<label>\bBearer |(?:api[-_ ]?key|[-_]token|secret|password)['\"]?(?:=|: ?)['\"]?|[?&](?:key|token)=)"
    rf"[\w*.~+/=%-]{{6,}})|(?a:{KEY_SHAPE.pattern})"
)
_KEY_NAME = re.compile(r"(?:^|[-_])(?:key|apikey|token|secret|password|authorization|credentials?)$", re.IGNORECASE)
_CLIENT_NAMES = ("_client", "_api_client")
_BLANK = "[key]"
_MAX_READ = 4000
_MAX_SHOWN = 300


def describe_error(error: BaseException, *keys: str | None) -> str:
    """The error as `Type: message`, cleaned by `redact`."""
    try:
        message = str(error)
    except Exception:
        message = ""
    name = type(error).__name__
    return redact(f"{name}: {message}" if message.strip() else name, *keys)


def redact(message: str, *keys: str | None) -> str:
    """The message on one line of at most 300 characters, with `keys` and anything shaped like a key blanked."""
    line = one_line(without_keys(message, *keys, shortest=4)[:_MAX_READ])
    line = _KEY_IN_MESSAGE.sub(lambda hit: f"{hit['label'] or ''}{_BLANK}{hit['at'] or ''}", line)
    return line if len(line) <= _MAX_SHOWN else line[: _MAX_SHOWN - 1] + "…"


def without_keys(text: str, *keys: str | None, shortest: int = 12) -> str:
    """The whole text with `keys` blanked. A key below `shortest` is a placeholder, and may be an ordinary word."""
    for key in sorted((key.strip() for key in keys if key), key=len, reverse=True):
        if len(key) >= shortest:
            text = text.replace(key, _BLANK)
    return text


def is_key(name: object, value: object) -> bool:
    """Whether a field or header holds a key: it is a `SecretStr`, or text under a name such as `api_key`."""
    return hasattr(type(value), "get_secret_value") or (isinstance(value, str) and bool(_KEY_NAME.search(str(name))))


def keys_in(holder: object) -> list[str]:
    """The keys in an LLM, a reranker or a mapping, at any depth of its attributes, clients and headers."""
    unread: list[Any] = [holder]
    keys = []
    seen = {}  # It holds each object too, so that no id is used again.
    while unread:
        part = unread.pop()
        if id(part) in seen or not _has_fields(part):
            continue
        seen[id(part)] = part
        fields = part if isinstance(part, Mapping) else vars(part) | (part.__pydantic_private__ or {})
        for name, value in fields.items():
            if is_key(name, value):
                keys.append(value)
            elif _has_fields(value):
                unread.append(value)
            elif name in _CLIENT_NAMES and id(value) not in seen:
                # Anthropic's and Google's integrations keep the key in their client alone.
                seen[id(value)] = value
                unread.append(dict(getattr(value, "__dict__", {})))
    return [key.removeprefix("Bearer ") if isinstance(key, str) else key.get_secret_value() for key in keys]


def _has_fields(value: object) -> bool:
    """Whether it is a mapping or a pydantic model."""
    return isinstance(value, Mapping) or hasattr(type(value), "__pydantic_private__")


class CopiedShallowly:
    """Any copy, even a deep one, shares the attributes. By default it would lose the keys, as a pickle does."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()


class PickledAsNew:
    """A pickle holds only the constructor's arguments that `_pickled` names, so no state, lock or password."""

    _pickled: ClassVar[tuple[str, ...]] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **{name: getattr(self, name) for name in self._pickled}), ()
