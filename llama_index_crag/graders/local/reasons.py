"""The reason given with a local grade. It is worded from the verdict, so that the two cannot disagree."""

from llama_index_crag.graders.local.scoring import Signals
from llama_index_crag.verdict import Verdict


def reason_for(verdict: Verdict, signals: Signals) -> str:
    if verdict is Verdict.CORRECT:
        return "the judge finds the answer in it" if signals.get("judge", 0.0) > 0 else "matches the question closely"
    if verdict is Verdict.INCORRECT and signals["off_topic"]:
        return "off topic"
    if signals["rival"]:
        return "about another year or number than the question's"
    if verdict is Verdict.INCORRECT:
        return "nothing in it seems to answer"
    if signals["other_part_missing"]:
        return "bears on one part of the question, but no node clearly answers them all"
    if signals["only_headings"]:
        return "has only a heading"
    if signals["echo"]:
        return "repeats the question, with no clear answer"
    if signals["beyond_models"]:
        return "the local models cannot rule it out"
    if signals["unjudged"]:
        return "related, but other nodes were more promising"
    return "related, but the answer is not clear"
