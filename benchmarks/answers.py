"""Final answers on Natural Questions, through the engine and embedded Qdrant.

The index holds the passages of half of the titles, and the "web" those of all. Each gives its top three by
all-MiniLM-L6-v2. The generator is flan-t5-base, with one template for every row, which lets it refuse. An answer is
right if it holds an accepted one. Every figure is for 100 questions.
Embeddings and generations are kept in the user's cache folder, so a second run is quicker.
"""

import hashlib
import json
import sqlite3
import uuid
from contextlib import closing
from functools import cache

from llama_index.core import PromptTemplate, StorageContext, VectorStoreIndex
from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import MetadataMode, TextNode
from model_cache import add_cache_argument
from suites import arguments, holds_answer, percent, print_table, read_suite
from tqdm import tqdm

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, Policy, corrections_of
from llama_index_crag.answer.refusal import read_refusal
from llama_index_crag.encoder.embedding import LocalEmbedding
from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.scheduler import usable_cores
from llama_index_crag.encoder.spec import EMBEDDER, ModelSpec
from llama_index_crag.runtime.options import cache_dir
from llama_index_crag.sources import RetrieverSource

GENERATOR, REVISION = "google/flan-t5-base", "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2"
REFUSAL = "unanswerable"
TEMPLATE = PromptTemplate(
    "Read this and answer the question. If the question is unanswerable, "
    f'say "{REFUSAL}".\n\n{{context_str}}\n\nQuestion: {{query_str}}'
)
TOP_K, MAX_NEW_TOKENS = 3, 24


def remembered(kind, texts, compute, batch):
    """`compute` of each text, in batches of like length, run only for those that an earlier run has not stored."""
    keys = {text: hashlib.sha256(f"{kind}\n{text}".encode()).hexdigest() for text in texts}
    cache_dir().mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(cache_dir() / "benchmark-answers-v1.sqlite")) as store:
        store.execute("create table if not exists results (key text primary key, value text)")
        known = dict(store.execute("select key, value from results"))
        missing = sorted((text for text, key in keys.items() if key not in known), key=len)
        for start in tqdm(range(0, len(missing), batch), desc=kind, disable=None if len(missing) > batch else True):
            part = missing[start : start + batch]
            fresh = {keys[text]: json.dumps(value) for text, value in zip(part, compute(part), strict=True)}
            with store:
                store.executemany("insert or replace into results values (?, ?)", fresh.items())
            known |= fresh
    return [json.loads(known[keys[text]]) for text in texts]


@cache
def load_generator():
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.set_num_threads(usable_cores())
    model = AutoModelForSeq2SeqLM.from_pretrained(GENERATOR, revision=REVISION).eval()
    return AutoTokenizer.from_pretrained(GENERATOR, revision=REVISION), model


def generate(prompts):
    """For each prompt, its answer and its length in tokens. Decoding is greedy, and no prompt is cut."""
    tokenizer, model = load_generator()
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, verbose=False)
    outputs = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    lengths = inputs.attention_mask.sum(1).tolist()
    return list(zip(tokenizer.batch_decode(outputs, skip_special_tokens=True), lengths, strict=True))


class Generator(CustomLLM):
    """flan-t5-base. It notes the length in tokens of each prompt."""

    lengths: list[int]

    @property
    def metadata(self):
        return LLMMetadata(context_window=100_000)

    def complete(self, prompt, formatted=False, **options):
        [(text, length)] = remembered(f"{GENERATOR} {MAX_NEW_TOKENS}", [prompt], generate, 1)
        self.lengths.append(length)
        return CompletionResponse(text=text)

    def stream_complete(self, prompt, formatted=False, **options):
        yield self.complete(prompt)


class Union(BaseRetriever):
    def __init__(self, *retrievers):
        super().__init__()
        self.retrievers = retrievers

    def _retrieve(self, query_bundle):
        return list({n.node_id: n for each in self.retrievers for n in each.retrieve(query_bundle)}.values())


def is_indexed(title):
    return hashlib.sha256(title.encode()).digest()[0] % 2 == 0


def retrievers(cases):
    """Of the index, and of the web."""
    from llama_index.vector_stores.qdrant import QdrantVectorStore
    from qdrant_client import QdrantClient

    passages = dict.fromkeys((p["title"], p["text"]) for case in cases for p in case["passages"])
    nodes = [
        TextNode(id_=str(uuid.UUID(int=place)), text=text, metadata={"title": title})
        for place, (title, text) in enumerate(passages)
    ]
    embedder, (model,) = LocalEmbedding(), load_models(ModelSpec(EMBEDDER, "embedding"))
    texts = [node.get_content(MetadataMode.EMBED) for node in nodes]
    vectors = remembered(f"embedding {model.fingerprint}", texts, embedder.get_text_embedding_batch, 64)
    for node, vector in zip(nodes, vectors, strict=True):
        node.embedding = vector
    client = QdrantClient(":memory:")
    for name, held in (("index", [node for node in nodes if is_indexed(node.metadata["title"])]), ("web", nodes)):
        storage = StorageContext.from_defaults(vector_store=QdrantVectorStore(name, client=client))
        yield VectorStoreIndex(held, storage_context=storage, embed_model=embedder).as_retriever(similarity_top_k=TOP_K)


def figures(name, engine, generator, cases):
    generator.lengths.clear()
    endings, searches = [], 0
    for case in tqdm(cases, desc=name, disable=None):
        response = engine.query(case["question"])
        is_right = holds_answer(str(response), case["answers"])
        endings.append("refused" if read_refusal(str(response), [REFUSAL]) else "right" if is_right else "wrong")
        searches += isinstance(engine.retriever, Union) + sum(len(each.hops) for each in corrections_of(response))
    counts = {"searches": searches, "calls": len(generator.lengths), "prompt tokens": sum(generator.lengths)}
    return {kind: percent(ending == kind for ending in endings) for kind in ("right", "wrong", "refused")} | {
        name: round(100 * count / len(cases)) for name, count in counts.items()
    }


def main():
    parser = arguments(__doc__, limit=200)
    parser.add_argument(
        "--corpus", type=int, help="index the passages of only the first N questions, for a quick trial"
    )
    add_cache_argument(parser)
    args = parser.parse_args()
    suite = read_suite(args.data, "nq")
    cases = suite[: args.limit]
    index, web = retrievers(suite[: args.corpus])
    CorrectivePostprocessor().warmup()
    generator = Generator(lengths=[])
    options = {"llm": generator, "text_qa_template": TEMPLATE}

    def corrective(fallback, **policy):
        corrector = CorrectivePostprocessor(fallback=fallback, policy=Policy(**policy))
        return CorrectiveQueryEngine.from_args(index, corrector=corrector, refusal=REFUSAL, **options)

    source = RetrieverSource(web, "web")
    engines = {
        "plain RAG": RetrieverQueryEngine.from_args(index, **options),
        "always search": RetrieverQueryEngine.from_args(Union(index, web), **options),
        "search first (default)": corrective(source),
        "answer_then_search": corrective(source, ambiguous="answer_then_search"),
        "search_on_refusal=False": corrective(source, search_on_refusal=False),
        "no fallback": corrective(None),
    }
    print_table(
        f"{len(cases)} questions", {name: figures(name, each, generator, cases) for name, each in engines.items()}
    )


if __name__ == "__main__":
    main()
