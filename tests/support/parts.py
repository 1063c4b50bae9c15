"""A grader and a source as a user would write them, and a retriever with fixed nodes."""

from llama_index.core.retrievers import BaseRetriever

from llama_index_crag.graders import Grade, Grader
from llama_index_crag.sources import Source
from tests.support.nodes import node

GOOD = "The dahl contains sesame oil."
WEAK = "The dahl may be served with rice."
BAD = "Our vans run on electricity."
QUESTION = "Does the dahl contain sesame?"


class WordGrader(Grader):
    """Scores a node by the first of its words that it holds, and 0 without any."""

    def __init__(self, **scores):
        self.scores = scores or {"unreadable": None, "sesame": 0.9, "dahl": 0.5}
        self.calls = []

    def grade(self, question, nodes):
        texts = [n.node.get_content() for n in nodes]
        self.calls.append((question, texts))
        return [next((Grade(s, f"has {w}") for w, s in self.scores.items() if w in t), Grade(0, "no")) for t in texts]


class BrokenGrader(Grader):
    def grade(self, question, nodes):
        raise RuntimeError("out of memory")


class FixedSource(Source):
    def __init__(self, *texts, name="web", error=None):
        self.texts, self.name, self.error, self.queries = texts, name, error, []

    def search(self, query):
        self.queries.append(query)
        if self.error:
            raise self.error
        return [
            node(text, f"{self.name}{i}", title=f"Page {i}", url=f"https://example.org/{self.name}/{i}")
            for i, text in enumerate(self.texts)
        ]


class FixedRetriever(BaseRetriever):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def _retrieve(self, query_bundle):
        return self.nodes


def texts(correction):
    return [n.node.get_content() for n in correction.nodes]
