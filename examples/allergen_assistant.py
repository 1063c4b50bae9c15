"""An allergen assistant that answers only from the right, current sheet, and otherwise escalates. Needs no API key."""

from datetime import date, timedelta

from llama_index.core import Document, VectorStoreIndex

from llama_index_crag import Correction, CorrectivePostprocessor, Freshness, Policy
from llama_index_crag.encoder.embedding import LocalEmbedding

QUESTION = "Does the lentil dahl contain sesame?"


def sheet(product: str, text: str, days_old: int) -> Document:
    checked = date.today() - timedelta(days=days_old)
    return Document(text=text, metadata={"title": f"{product} allergens", "product": product, "date": str(checked)})


def tell_the_kitchen(question: str, correction: Correction) -> None:
    reasons = [grade.stale or grade.reason for grade in correction.grades]
    print(f"Ticket for the kitchen: {question} ({'; '.join(reasons)})")


SHEETS = {
    "The right sheet": sheet("Lentil dahl", "The lentil dahl contains sesame and mustard.", 10),
    "An old sheet": sheet("Lentil dahl", "The lentil dahl does not contain sesame.", 400),
    "A similar product's sheet": sheet("Coconut lentil dahl", "This lentil dahl does not contain sesame.", 10),
}

assistant = CorrectivePostprocessor(
    policy=Policy.strict(
        tell_the_kitchen,
        must_name="product",
        holding_message="I can't confirm that. I have asked the kitchen, who will reply. Please wait before ordering.",
    ),
    freshness=Freshness(max_age=90, undated="stale"),
)
embedding = LocalEmbedding()
for situation, document in SHEETS.items():
    print(f"== {situation}")
    retriever = VectorStoreIndex.from_documents([document], embed_model=embedding).as_retriever()
    correction = assistant.correct(QUESTION, retriever.retrieve(QUESTION))
    quoted = " ".join(node.get_content() for node in correction.nodes)
    print(f"Assistant: {quoted or correction.message or 'I cannot confirm that. Please ask a member of staff.'}\n")
