"""Checking the options that users give, and finding the cache folder that they chose."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints
from urllib.parse import urlsplit

from platformdirs import user_cache_path
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

F = TypeVar("F", bound=Callable[..., Any])
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
SecondsOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


def _reject_blank(text: str) -> str:
    if not text.strip():
        raise PydanticCustomError("blank", "Input should not be blank")
    return text


NotBlank = Annotated[str, AfterValidator(_reject_blank)]
_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)


class OptionError(TypeError, ValueError):
    """An argument is of the wrong kind, or out of range."""


def checked(target: F) -> F:
    """Have pydantic check the arguments of a function, or of a class's constructor, against their annotations.

    Unlike `validate_call`, this passes the arguments on as they came, since a copy of a user's list or 30.0 for their
    30 could change a grader's version. Its error names the option, and shows no text that may be a key.
    """
    if isinstance(target, type):
        target.__init__ = checked(target.__init__)  # type: ignore[misc]
        return cast(F, target)
    owner = target.__qualname__.removesuffix(".__init__")
    parameters = inspect.signature(target).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @cache
    def adapter_for(name: str) -> TypeAdapter[Any]:
        # In a list, because pydantic takes no config for a type that is itself a model or a dataclass.
        annotation = get_type_hints(target, include_extras=True).get(name, Any)
        return TypeAdapter(list[annotation], config=_STRICT)  # type: ignore[valid-type]

    @wraps(target)
    def check_and_call(*args: Any, **kwargs: Any) -> Any:
        for name, value in [*zip(positional, args, strict=False), *kwargs.items()]:
            try:
                adapter_for(name).validate_python([value])
            except ValidationError as error:
                raise OptionError(f"{owner}({name}=...): {_describe_problem(error, value)}") from None
        return target(*args, **kwargs)

    return cast(F, check_and_call)


def _describe_problem(error: ValidationError, value: object) -> str:
    # Pydantic offers a dictionary in place of a model, but nothing here would convert one.
    messages = (problem["msg"].replace("a valid dictionary or", "an") for problem in error.errors())
    wanted = dict.fromkeys(message.removeprefix("Input ") for message in messages)
    is_misspelt_choice = error.errors()[0]["type"] == "literal_error" and isinstance(value, str) and len(value) < 20
    is_safe = is_misspelt_choice or isinstance(value, int | float | None)
    given = repr(value) if is_safe else f"this {type(value).__name__}"
    return f"it {', or '.join(wanted)}; got {given}."


def parameter_names(function: Callable[..., Any]) -> set[str]:
    """The names that the function takes as keywords."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name for p in inspect.signature(function).parameters.values() if p.kind in named} - {"self"}


def reject_unknown(given: Iterable[str], known: set[str], hints: Mapping[str, str]) -> None:
    """Raise TypeError for an unknown option. `hints` are for names that are no misspelling, but belong elsewhere."""
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1, cutoff=0.75)
            hint = hints.get(name) or (f"Did you mean {close[0]!r}?" if close else "")
            raise TypeError(f"Unknown option {name!r}. {hint}".rstrip())


def check_url(name: str, url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{name} must start with https:// or http:// and name a host.")
    if "@" in parts.netloc:
        raise ValueError(f"{name} must not hold a user name or password, which a pickle would keep.")
    return url.strip()


def cache_dir() -> Path:
    """`CRAG_CACHE_DIR` if set, else a folder in the user's cache. It is not created here."""
    chosen = os.environ.get("CRAG_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else user_cache_path("llama-index-crag", appauthor=False)
