"""The gap line, with which the generator says that its context falls short, and what to search for.

The line opens the reply and is never shown. A generator that ignores it writes the answer that plain RAG would get.
"""

import regex

from llama_index_crag.correction.late_search import Gap
from llama_index_crag.text.clean import THINKING_CLOSES, clean_question, is_still_thinking, one_line, without_thinking

GAP_RULE = (
    "If the context does not hold the whole answer, open your reply with one line, [PARTIAL: a search query for what "
    "is missing] or [NONE: a search query for what is missing]. The user does not see that line, and it changes "
    "nothing else. Then reply in the user's language, as fully and helpfully as you otherwise would: give all that the "
    "context says or implies on the matter, say what you could not find, and suggest a next step."
)
"""What the engines add to LlamaIndex's stock prompts, so that the generator says when its context falls short.

A template of your own is used as it is. Put this text into it, and the engine searches for what the generator finds
missing, and knows how each question ended. Only this package's engines hide the line. The text holds no braces.
"""

_PLACEHOLDER = "a search query for what is missing"
_LONGEST_QUERY = 400
_QUERY = r"(?P<query>(?:[^\[\]\n]|\[[^\[\]\n]*+\]?)*+)"
_END = r"[*_`]{0,3}+[ \t]*+(?:[\r\n]\s*+)?"
_OPENING = rf"(?<=\A|^Response \d+: |\nResponse \d+: |(?i:{THINKING_CLOSES.pattern}))\s*+[*_`]{{0,3}}+"
# At the opening the line may be written loosely. Anywhere else only its exact form is hidden, since "[none]" is text.
_BRACKETED = (
    rf"{_OPENING}\[ ?(?P<kind>PARTIAL|NONE|(?i:partial|none)(?=[:：]))\b[ :：–—-]*+{_QUERY}\]?{_END}"
    rf"|(?:\*\*)?\[(?P<kind>PARTIAL|NONE)[:：]{_QUERY}\]?{_END}"
)
_LINE = regex.compile(_BRACKETED)
# Without its brackets, with others, or with its word translated.
_GARBLED = (
    rf"{_OPENING}(?P<garbled>)(?:[(【]?(?P<kind>PARTIAL|NONE)\**[:：](?P<query>[^\n]*+)"
    rf"|[\[【](?P<kind>[\p{{Lu}}\p{{Lo}}]{{2,20}}+)[:：](?P<query>[^\]】\n]*+)[\]】]){_END}"
)
_LINE_IF_ASKED_FOR = regex.compile(f"{_BRACKETED}|{_GARBLED}")


def gap_rule(*, is_refining: bool, is_checked: bool = False) -> str:
    """A later chunk of context need not answer by itself. And the answer check would find no evidence for advice."""
    rule = GAP_RULE.replace(", and suggest a next step", "") if is_checked else GAP_RULE
    return (
        rule.replace("the context does not hold", "the original answer and the context lack") if is_refining else rule
    )


class GapLines:
    """Finds and hides the gap lines of one reply, which may arrive a token at a time.

    A garbled line counts only if it was asked for. To another prompt, "NONE: no faults" may be the answer.
    """

    def __init__(self, *, were_asked_for: bool) -> None:
        self._pattern = _LINE_IF_ASKED_FOR if were_asked_for else _LINE
        self.reply = ""
        self._settled = 0

    def opening(self, reply: str) -> Gap | None:
        """What the line that opens this reply says, if it has one. Thinking may come before it."""
        if (line := self._pattern.match(without_thinking(reply).lstrip())) is None:
            return None
        is_garbled = line.groupdict().get("garbled") is not None
        return Gap(is_total=line["kind"].upper() == "NONE", query=_query_of(line), is_garbled=is_garbled)

    def misplaced(self, reply: str) -> Gap | None:
        """What a line further down says. The text before it may answer, so the gap is taken for a partial one."""
        line = _LINE.search(without_thinking(reply))
        return None if line is None else Gap(is_total=False, query=_query_of(line))

    @property
    def may_still_open(self) -> bool:
        """Whether the reply so far ends before its opening line is known, or known to be absent."""
        said = without_thinking(self.reply).lstrip()
        line = self._pattern.match(said, partial=True)
        return is_still_thinking(self.reply) or (line is not None and line.end() == len(said))

    def add(self, token: str, *, is_last: bool = False) -> str:
        """The text that may be shown now. What could be a part of a gap line waits for the next token."""
        self.reply += token
        shown = []
        while line := self._pattern.search(self.reply, self._settled, partial=not is_last):
            shown.append(self.reply[self._settled : line.start()])
            self._settled = line.start()
            if line.end() == len(self.reply) and not is_last:
                return "".join(shown)
            self._settled = line.end()
        shown.append(self.reply[self._settled :])
        self._settled = len(self.reply)
        return "".join(shown)


def _query_of(line: regex.Match[str]) -> str:
    return one_line(clean_question(line["query"])).replace(_PLACEHOLDER, "").strip("*\"' ")[:_LONGEST_QUERY]
