"""Telling a reasoning model's answer from its drafts."""

import re

_OPEN = re.compile(r"<(?:think|thinking|thought|reasoning)>|\[THINK\]", re.IGNORECASE)
_CLOSE = re.compile(
    r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>", re.IGNORECASE
)


def without_thinking(reply: str) -> str:
    """The reply without its thinking blocks. Some servers drop the opening tag; an unclosed block runs to the end."""
    *closed, last = _CLOSE.split(reply)
    before = [part[: opening.start()] for part in closed if (opening := _OPEN.search(part))]
    return "".join([*before, _OPEN.split(last, maxsplit=1)[0]])
