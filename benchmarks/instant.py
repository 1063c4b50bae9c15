"""A grader and a source that take no time, and ordinary nodes, so that what is timed is the package's own work."""

import random

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.graders import Grade, Grader
from llama_index_crag.sources import Source

QUESTION = "When does the harbour office open?"
ANSWER = "The harbour office opens at nine."
_VOCABULARY = (
    "the a of in and with for after near ferry crew cargo winter summer ticket station pilot bridge river town market "
    "council report timber museum engine carried built repaired served crossed joined northern older public narrow"
)


def prose(characters, seed):
    """Sentences of ordinary length, of which no two are likely to be the same."""
    draw, words, sentences = random.Random(seed), _VOCABULARY.split(), []
    while characters > 0:
        sentences.append(" ".join(draw.choices(words, k=draw.randint(10, 24))).capitalize() + ".")
        characters -= len(sentences[-1]) + 1
    return " ".join(sentences)


def node_of(text, **metadata):
    return NodeWithScore(node=TextNode(text=text, metadata=metadata))


def retrieval(count, characters, seed, score):
    """New nodes, so that no cache helps. The first holds the answer; `InstantGrader` gives each of them `score`."""
    texts = [prose(characters, f"{seed} {at}") for at in range(count)]
    return [node_of(f"{ANSWER} {text}" if at == 0 else text, score=score) for at, text in enumerate(texts)]


class InstantGrader(Grader):
    """Reads each node's grade from its metadata. A node without one, such as a search result, is Correct."""

    def grade(self, question, nodes):
        return [Grade(node.node.metadata.get("score", 0.95)) for node in nodes]

    async def agrade(self, question, nodes):
        return self.grade(question, nodes)


class InstantSource(Source):
    def __init__(self):
        self.name, self.results = "instant", []

    def search(self, query):
        return self.results

    async def asearch(self, query):
        return self.results
