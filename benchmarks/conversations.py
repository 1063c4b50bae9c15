"""Our chat engine beside LlamaIndex's `condense_plus_context` engine, turn by turn, judged blind and in random order.

Each conversation of scenes/conversations.jsonl is held over an index of one set of `cases/`, with top 2. Our engine has
a fallback that finds nothing, to count its searches. scenes/contradictions.jsonl then shows which contradictions are
noticed. Replies are replayed from FOLDER, as in `final_answers.py`. Run it again until it prints its tables.
"""

import argparse
import random
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from llama_index.core import VectorStoreIndex
from llama_index.core.llms import MockLLM
from model_cache import add_cache_argument
from replay import Recording, Replayed
from suites import SCENES, CaseRetriever, nodes_of, percent, print_table, read_suite

from llama_index_crag import CorrectiveQueryEngine, correction_of
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.encoder.embedding import LocalEmbedding

JUDGE = """Two assistants held the same conversation with a user, from an organisation's documents. For each turn, which
reply serves the user better?

Weigh first whether a reply is right and complete, and does what was asked. Each turn says what a right reply holds, and
an assistant may have seen more of the documents than that. Where they do not answer, the better reply says so. Wording,
length and layout do not count unless they were asked for. If both serve the user about equally, they are the same.

Reply with JSON alone: a list with "A", "B" or "same" for each turn.

<system_prompt>{system_prompt}</system_prompt>

{turns}"""
TURN = """<turn>
<user>{message}</user>
<right>{right}</right>
<reply name="A">
{A}
</reply>
<reply name="B">
{B}
</reply>
</turn>"""


class Turn(NamedTuple):
    text: str
    calls: list[int]
    notices: list[str]
    was_searched_or_refused: bool


@cache
def index_of(corpus):
    passages = {each["text"]: each for case in read_suite(SCENES.parent / "cases", corpus) for each in case["passages"]}
    return VectorStoreIndex([each.node for each in nodes_of(passages.values())], embed_model=LocalEmbedding())


def hold(conversation, is_ours, recording):
    """The turns, or None while a reply is missing."""
    llm = Replayed(recording=recording, asker="our chat" if is_ours else "stock chat")
    index = index_of(conversation["corpus"])
    options = {"llm": llm, "system_prompt": conversation["system_prompt"], "chat_mode": "condense_plus_context"}
    if is_ours:
        chat = CorrectiveChatEngine.from_index(index, fallback=lambda query: [], **options)
    else:
        chat = index.as_chat_engine(**options)
    turns = []
    for turn in conversation["turns"]:
        llm.calls = []
        response = chat.chat(turn["message"])
        if llm.is_waiting:
            return None
        correction = correction_of(response) if is_ours else None
        notices = response.metadata["notices"] if is_ours else []
        turns.append(Turn(str(response), llm.calls, notices, is_ours and bool(correction.hops or correction.refused)))
    return turns


def judge(conversation, ours, stock, recording):
    """For each turn "better", "same" or "worse". None until the judge replies."""
    own, other = random.Random(conversation["id"]).sample("AB", 2)
    turns = zip(conversation["turns"], ours, stock, strict=True)
    shown = "\n\n".join(TURN.format(**turn, **{own: a.text.strip(), other: b.text.strip()}) for turn, a, b in turns)
    finding = recording.finding(JUDGE.format(system_prompt=conversation["system_prompt"] or "", turns=shown))
    return finding and [{own: "better", other: "worse", "same": "same"}[name] for name in finding]


def figures(rows):
    """Each row is a turn as it was written, our reply, the stock one, and the judge's finding."""
    results = Counter(result for *_, result in rows)
    tokens, stock_tokens = (sum(sum(row[place].calls) for row in rows) for place in (1, 2))
    return {
        "turns": len(rows),
        **{name: 100 * results[name] / len(rows) for name in ("better", "same", "worse")},
        "calls": f"{fmean(len(row[1].calls) for row in rows):.2f}",
        "stock calls": f"{fmean(len(row[2].calls) for row in rows):.2f}",
        "prompt tokens": f"{tokens / stock_tokens:.2f}x",
        "searched or refused": percent(row[1].was_searched_or_refused for row in rows),
        "notices": percent(bool(row[1].notices) for row in rows),
    }


def noticed(conversation, llm):
    """For each turn, whether it has a contradiction, and whether it got a notice. No answer is written."""
    retriever = CaseRetriever([])
    engine = CorrectiveQueryEngine.from_args(retriever, MockLLM(max_tokens=1), look_deeper=False)
    chat = CorrectiveChatEngine(engine, llm)
    for turn in conversation["turns"]:
        retriever.nodes = nodes_of(turn["passages"])
        yield turn["contradicts"], bool(chat.chat(turn["message"]).metadata["notices"])


def notice_figures(turns):
    return {
        "contradictions": sum(is_real for is_real, _ in turns),
        "noticed": sum(has_notice for is_real, has_notice in turns if is_real),
        "other turns": sum(not is_real for is_real, _ in turns),
        "false notices": sum(has_notice for is_real, has_notice in turns if not is_real),
    }


def compare(conversations, recording):
    rows = []
    for conversation in conversations:
        ours, stock = (hold(conversation, is_ours, recording) for is_ours in (True, False))
        if ours and stock and (results := judge(conversation, ours, stock, recording)):
            rows += zip(conversation["turns"], ours, stock, results, strict=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where prompts are written and replies are read")
    parser.add_argument("--worse", action="store_true", help="print each turn in which our reply is worse")
    add_cache_argument(parser)
    args = parser.parse_args()
    recording = Recording(args.folder)
    rows = compare(read_suite(SCENES, "conversations"), recording)
    with_llm, without = [], []
    for conversation in read_suite(SCENES, "contradictions"):
        with_llm += noticed(conversation, Replayed(recording=recording, asker="our notices"))
        without += noticed(conversation, None)
    recording.stop_if_waiting()
    idle = [row for row in rows if not row[0]["seeks_documents"]]
    print_table("beside the stock engine", {"all": figures(rows), "those that seek no document": figures(idle)})
    print_table("notices", {"with an LLM": notice_figures(with_llm), "without": notice_figures(without)})
    for turn, ours, stock, result in rows if args.worse else ():
        if result == "worse":
            print(turn["message"], turn["right"], ours.text, stock.text, sep="\n> ", end="\n\n")


if __name__ == "__main__":
    main()
