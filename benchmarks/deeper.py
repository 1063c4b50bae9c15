"""How much marked evidence the deeper look finds, and what it costs in text, calls and time.

All the passages of a suite make one index. The generator is a stand-in that refuses exactly when its prompt lacks some
marked evidence, and names no query. "no answer" asks each question of the index without the passages that answer it.
"""

import re
import time
from statistics import fmean, median

from final_answers import INDEX_SUITES, choose_questions, evidence_of
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.postprocessor import SentenceTransformerRerank
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import VectorIndexRetriever
from model_cache import add_cache_argument
from suites import arguments, percent, print_table

from llama_index_crag import DEFAULT_REFUSAL, CorrectiveQueryEngine, Policy, correction_of
from llama_index_crag import CorrectivePostprocessor as Corrector
from llama_index_crag.encoder.spec import CROSS_ENCODER
from llama_index_crag.graders.local.windows import forget_texts


def letters(text):
    return re.sub(r"\W+", "", text)


class StandIn(CustomLLM):
    evidence: list[str]
    sizes: list[int]

    @property
    def metadata(self):
        return LLMMetadata(context_window=128_000)

    def complete(self, prompt, formatted=False, **options):
        self.sizes.append(len(prompt))
        is_whole = all(letters(span) in letters(prompt) for span in self.evidence)
        return CompletionResponse(text="Found." if is_whole else DEFAULT_REFUSAL)

    def stream_complete(self, prompt, formatted=False, **options):
        yield self.complete(prompt)


def without_answer(question):
    spans, nodes = evidence_of(question.case), question.index.docstore.docs
    ids = [key for key, node in nodes.items() if not any(span in node.text for span in spans)]
    return VectorIndexRetriever(question.index, node_ids=ids)


def plain(top_k):
    return lambda q, llm: RetrieverQueryEngine.from_args(q.index.as_retriever(similarity_top_k=top_k), llm)


ENGINES = {
    "plain, top 2": plain(2),
    "plain, top 5": plain(5),
    "plain, top 20": plain(20),
    "ours": lambda q, llm: CorrectiveQueryEngine.from_index(q.index, llm=llm),
    "ours, first look only": lambda q, llm: CorrectiveQueryEngine.from_index(
        q.index, Corrector(policy=Policy(search_on_refusal=False)), llm=llm
    ),
    "ours, no answer": lambda q, llm: CorrectiveQueryEngine.from_args(without_answer(q), llm),
}


def ask(build, question):
    """Whether it was answered, and the characters of each prompt."""
    llm = StandIn(evidence=evidence_of(question.case), sizes=[])
    return str(build(question, llm).query(question.case["question"])) == "Found.", llm.sizes


def quality(questions):
    results = {name: [ask(build, question) for question in questions] for name, build in ENGINES.items()}
    base = results["plain, top 2"]
    return {
        name: {
            "answered": percent(found for found, _ in own),
            "lost": percent(had and not found for (had, _), (found, _) in zip(base, own, strict=True)),
            "text": f"{sum(sum(sizes) for _, sizes in own) / sum(sum(sizes) for _, sizes in base):.2f}x",
            "calls": f"{fmean(len(sizes) for _, sizes in own):.2f}",
        }
        for name, own in results.items()
    }


def speed(questions):
    """Our retrieval and correction of unseen text where it looks deeper, beside a reranked top 20."""
    reranker, pairs = SentenceTransformerRerank(model=CROSS_ENCODER, device="cpu"), []
    for question in questions:
        text, llm = question.case["question"], StandIn(evidence=[], sizes=[])
        engine = CorrectiveQueryEngine.from_index(question.index, llm=llm)
        if not correction_of(engine.retrieve(text)).looks:  # This also builds the keyword index.
            continue
        forget_texts()
        started = time.perf_counter()
        engine.retrieve(text)
        between = time.perf_counter()
        reranker.postprocess_nodes(question.index.as_retriever(similarity_top_k=20).retrieve(text), query_str=text)
        pairs.append((between - started, time.perf_counter() - between))
    ours, theirs = (median(times) for times in zip(*pairs, strict=True))
    return {"questions": len(pairs), "ours ms": round(1000 * ours), "reranker ms": round(1000 * theirs)} | {
        "ratio": f"{ours / theirs:.2f}"
    }


def main():
    parser = arguments(__doc__, limit=40)
    parser.add_argument("--suites", nargs="*", default=INDEX_SUITES)
    parser.add_argument("--speed", action="store_true", help="measure time instead, and use no --cache with it")
    add_cache_argument(parser)
    args = parser.parse_args()
    questions = list(choose_questions(args.data, {}, dict.fromkeys(args.suites, args.limit)))
    if args.speed:
        print_table("with a deeper look", {"all": speed(questions)})
    else:
        print_table(f"{len(questions)} questions", quality(questions))


if __name__ == "__main__":
    main()
