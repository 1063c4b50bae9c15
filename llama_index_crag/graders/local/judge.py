"""What the judge is asked about a window, and how its reply is read."""

import re
from collections.abc import Sequence

import numpy as np

from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.spec import JUDGE_REPLIES

# Each wording follows the window's text, with the question between its two halves.
_IS_ANSWERED = ("Question:", "Does the text above contain the answer to the question? yes or no")
_IS_MENTIONED = ("Subject:", "Does the text above contain information on the subject? yes or no")
_IS_SETTLED = (
    'Based on the paragraph above can we conclude that "',
    "\"? OPTIONS: - Yes - It's impossible to say - No",
)
_SETTLED_SCALE = 0.5
"""The replies to `_IS_SETTLED` spread about twice as widely as the others."""
_QUESTION_TOKENS = 96

_YES_OR_NO = re.compile(
    r"(?P<before>(?:[^?]{0,300}[.!:,] )?)(?:is|are|was|were|do|does|did|can|could|should|will|would|has|have|may|must) "
    r"(?!you (?:please|tell|say|know|explain|show|give|list|describe|help)\b)(?![^?]*\b(?:wh(?:at|ich|o|y)|how)\b)"
    r"(?P<claim>[^?]{1,300})\?*",
    re.IGNORECASE,
)


def ask_judge(judge: Model, question: str, texts: Sequence[str], *, is_subject: bool = False) -> list[float]:
    """For each text, the judge's logit that it answers the question, or has information on the subject.

    Asked whether a text answers a yes/no question, the judge answers that question instead, so a stated "no" would look
    like no answer. It is therefore asked whether the text settles the claim either way.
    """
    claim = None if is_subject else claim_in(question)
    opening, closing = _IS_MENTIONED if is_subject else _IS_SETTLED if claim else _IS_ANSWERED
    encode = judge.tokenizer.encode
    asked = encode(claim or question).ids
    if len(asked) > _QUESTION_TOKENS:  # What is asked comes first or last in a long message.
        asked = asked[: _QUESTION_TOKENS // 2] + asked[-_QUESTION_TOKENS // 2 :]
    ending = [*encode(opening).ids, *asked, *encode(closing).ids]
    prompts = [judge.tokenizer.single(encode(text).ids[: judge.room - len(ending)] + ending) for text in texts]
    replies = [dict(zip(JUDGE_REPLIES, logits.tolist(), strict=False)) for (logits,) in judge.run(prompts)]
    if claim:
        return [_SETTLED_SCALE * float(np.logaddexp(reply["Yes"], reply["No"]) - reply["It"]) for reply in replies]
    return [reply["yes"] - reply["no"] for reply in replies]


def claim_in(question: str) -> str | None:
    """A yes/no question without its opening verb, which the judge reads as a claim. None for any other question."""
    found = _YES_OR_NO.fullmatch(question)
    return found["before"] + found["claim"] if found else None
