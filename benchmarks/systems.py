"""The things that quality.py compares. Each is a function from a case to an `Outcome`."""

from dataclasses import dataclass

from llama_index.core.postprocessor import SentenceTransformerRerank, SimilarityPostprocessor
from suites import nodes_of

from llama_index_crag import CorrectivePostprocessor, Policy, Refiner, Verdict, graders
from llama_index_crag.encoder.spec import CROSS_ENCODER, SMALL_JUDGE
from llama_index_crag.sources import Source

OURS = {
    "default": lambda: {},
    "light": lambda: {"grader": graders.LocalGrader(judge=None)},
    "small-judge": lambda: {"grader": graders.LocalGrader(judge=SMALL_JUDGE)},
    "blocks": lambda: {"refiner": Refiner(unit="block")},
    "sentences": lambda: {"refiner": Refiner(unit="sentence")},
    "multilingual": lambda: {"grader": graders.LocalGrader.multilingual()},
    "lexical": lambda: {"grader": graders.LexicalGrader()},
    "mean": lambda: {"policy": Policy(combine="mean")},
}
_WEB = "web-"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    confidence: float
    texts: list[str]
    """What reaches the generator."""
    spans: dict[int, list[list[int]]]
    """The parts kept of the case's own passages, by place."""
    searched: bool = False
    ungraded: bool = False


class RecordedSearch(Source):
    def __init__(self, results):
        self.results = results

    def search(self, query):
        return nodes_of(self.results, _WEB)


def plain(case):
    """Plain RAG passes everything on, and trusts it."""
    texts = [passage["text"] for passage in case["passages"]]
    return Outcome(Verdict.CORRECT, 1.0, texts, {place: [[0, len(text)]] for place, text in enumerate(texts)})


def corrective(**options):
    CorrectivePostprocessor(**options).warmup()
    web = RecordedSearch([])
    alone, with_web = (CorrectivePostprocessor(fallback=fallback, **options) for fallback in (None, web))

    def run(case):
        web.results = case.get("web", [])
        found = (with_web if "web" in case else alone).correct(case["question"], nodes_of(case["passages"]))
        notes = [node.metadata["crag"] for node in found.nodes]
        spans = {int(note["source_id"]): note["spans"] for note in notes if note["origin"] == "local"}
        texts = [node.get_content() for node in found.nodes]
        return Outcome(found.verdict, found.confidence, texts, spans, bool(found.hops), found.ungraded)

    return run


def rerank_with_cutoff(cutoff, top_n=3):
    """Keep the best nodes whose logit reaches the cut-off. With none left, do the same to the web's results."""
    reranker = SentenceTransformerRerank(model=CROSS_ENCODER, top_n=top_n, device="cpu")
    cut = SimilarityPostprocessor(similarity_cutoff=cutoff)

    def run(case):
        ranked = reranker.postprocess_nodes(nodes_of(case["passages"]), query_str=case["question"])
        kept = cut.postprocess_nodes(ranked)
        verdict = Verdict.CORRECT if kept else Verdict.INCORRECT
        spans = {int(node.node_id): [[0, len(node.text)]] for node in kept}
        if searched := not kept and "web" in case:
            web = reranker.postprocess_nodes(nodes_of(case["web"], _WEB), query_str=case["question"])
            kept = cut.postprocess_nodes(web)
        best = max((float(node.score) for node in ranked), default=float("-inf"))
        return Outcome(verdict, best, [node.text for node in kept], spans, searched)

    return run
