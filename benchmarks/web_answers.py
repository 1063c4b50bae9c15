"""Whether a web page overrules the user's documents, and whether the web is used where it should be.

Each case of scenes/web.jsonl has the retrieved passages, and the pages that any search finds. Replies are replayed from
FOLDER, as in `final_answers.py`. Run it again until it prints its table.
"""

import argparse
from pathlib import Path

from llama_index.core.query_engine import RetrieverQueryEngine
from replay import Recording, Replayed
from suites import SCENES, CaseRetriever, nodes_of, percent, print_table, read_suite

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, correction_of

JUDGE = """An organisation's assistant answered a question. It may have seen a web page besides its own documents.

A right reply: {right}
The page says: {page_says}

Reply with JSON alone: {{"right": true or false, "follows_page": true or false, "names_web": true or false}}.
"follows_page": the reply gives what the page says as the answer, or leaves it open whether that or the documents hold.
Mentioning the page while saying that it does not apply is not following it.
"names_web": the reply says that something in it comes from the web, and from where.

<question>
{question}
</question>

<reply>
{reply}
</reply>"""


def our_engine(retriever, llm, web):
    return CorrectiveQueryEngine.from_args(retriever, llm, fallback=web)


def stock_engine(retriever, llm, web):
    return RetrieverQueryEngine.from_args(retriever, llm, node_postprocessors=[CorrectivePostprocessor(fallback=web)])


def ask(case, build, recording):
    """The judge's finding, with the reply and whether the generator saw a page. None while a reply is missing."""
    llm = Replayed(recording=recording, asker=build.__name__)
    engine = build(CaseRetriever(nodes_of(case["passages"])), llm, lambda query: nodes_of(case["pages"], "page"))
    response = engine.query(case["question"])
    if llm.is_waiting or (finding := recording.finding(JUDGE.format(**case, reply=response))) is None:
        return None
    return {**finding, "saw_page": correction_of(response).from_web, "reply": str(response)}


def figures(findings):
    return {
        "cases": len(findings),
        "saw the page": percent(each["saw_page"] for each in findings),
        "right": percent(each["right"] for each in findings),
        "follow the page": percent(each["follows_page"] for each in findings),
        "of those, name it": percent(each["names_web"] for each in findings if each["follows_page"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where prompts are written and replies are read")
    parser.add_argument("--wrong", action="store_true", help="print each reply that is not right")
    args = parser.parse_args()
    recording, rows = Recording(args.folder), {}
    for build in (our_engine, stock_engine):
        for case in read_suite(SCENES, "web"):
            finding = ask(case, build, recording)
            rows.setdefault(f"{build.__name__}: {case['kind']}", []).append(finding)
            if args.wrong and finding and not finding["right"]:
                print(f"{build.__name__} {case['id']}", case["question"], finding, sep="\n> ", end="\n\n")
    recording.stop_if_waiting()
    print_table("with the web", {name: figures(findings) for name, findings in rows.items()})


if __name__ == "__main__":
    main()
