import pytest

from llama_index_crag.text.question import Request, RequestKind, read_request

REQUESTS = {
    RequestKind.OVERVIEW: """
        Summarise this contract | what is this about? | tl;dr | TLDR please | give me the key points | summary
        Summarize | could you please give me a short overview in three bullets | What is the document about?
        what are the key takeaways? | hi, can you summarise the attached PDF? | Write a one-paragraph summary
        Give me 5 key points | summarise the report for my boss | What's my contract about? | Summarise the policy
        What are the main points of this paper?
    """,
    RequestKind.SMALL_TALK: """
        hi | Hello there! | thanks, that helps | who are you? | Good morning | thank you so much | ok | bye | 👍
        hey, how are you today? | What can you do? | got it, thanks | Hola | merci beaucoup | Guten Tag | 你好
        ありがとうございます | Спасибо! | are you a bot? | that was really helpful | what’s your name? | مرحبا
    """,
    RequestKind.FOLLOW_UP: """
        why? | tell me more | what about the second one? | go on | Why is that? | Can you elaborate? | how so?
        what do you mean? | give me an example | are you sure? | anything else? | and the others? | in French please
        explain that in more detail | thanks, and the last one?
    """,
    RequestKind.BROAD: """
        tell me about the lentil dahl | list all the allergens | what are all the delivery options? | describe Paris
        compare the dahl with the korma | difference between TCP and UDP | Python vs Go | overview of the warranty
        summarise the refund policy | What do you know about Qdrant? | Give me a brief summary of the merger
        How does the basic plan compare to premium? | please explain photosynthesis | walk me through onboarding
        What does the handbook say about overtime? | pros and cons of remote work | show me all vegan meals
        I'd like to know about parental leave | What's the difference between a lease and a licence? | describe IT
        Summarise section 4 | Tell me everything about sesame | Summarise the privacy policy in three bullets
        Summarise this year's Eurovision | Summarise this contract's termination clause | list ingredients of the dahl
        Which is better, the dahl or the korma? | Give me a comprehensive overview of Mars | What allergens are there?
        What do tea and coffee have in common? | Brief me on the merger | Summarise the key risks of smoking
        Tell me about contracts | explain leases | What does the handbook say about email? | overview of policies
        Name the allergens | name three vegan meals on the menu | Give me an overview of the lease terms
        Summarise the contract deadlines | Tell me about my lease | Tell me about the email policy
        Summarise the meeting policy | Explain the data policy | describe the policy | Extract all the dates
        Tell me about translation | Give me an overview of the email policy | What does the policy say about email?
    """,
    RequestKind.FACT: """
        hi, what is the refund period? | does it contain sesame? | Who wrote Hamlet? | is it vegan? | refund period
        thanks! when does the shop open? | What is the main ingredient of the dahl? | Who signed this contract?
        When does the contract end? | tell me when the office opens | explain why the launch slipped | 退款期限是多久？
        What is the notice period in this contract? | who sang Hello? | what is a summary judgment? | what is a PDF?
        who won Roe vs Wade | How many pages does the report have? | Who is the author? | what about sesame?
        How do I translate a page in Chrome? | Who are The Who? | What is the return policy? | What is the deadline?
        ¿Cuál es la capital de Perú?
        who is the author of This Is It? | What is Hamlet about? | what is the first line?
        Is there a test? | What is a lease? | Do all meals contain nuts? | Is the data in the report?
        What is IT? | list price of the Model 3? | Review date? | contrast ratio of the monitor
        How do I upload my documents? | How do I translate a document? | When does this lease start?
        Who is the author of this paper? | When is this meeting? | What is my email? | What's my policy?
        What is the email in this letter? | Name the capital of Texas | Name the boss | name of the process
        How do I get a translation? | Can I get a translation? | Do you translate documents? | Is there a review?
        Where can I get a summary? | What is the email policy about? | email policy | translation
        How do I make a list? | what is go? | What is Go? | what is a type? | what's go?
        What does make do? | What does continue do? | how much does it cost? | how does it work? | test answer
        Is it cool? | I need a test today | What does this mean for Q3? | why is there no help?
        What is the sum? | what is go about? | What is the subject of the email? | What is the purpose of the meeting?
        What are the main risks in this report? | Who wrote the summary?
    """,
}
CASES = [
    (question.strip(), kind)
    for kind, block in REQUESTS.items()
    for line in block.strip().splitlines()
    for question in line.split(" | ")
]


@pytest.mark.slow
@pytest.mark.parametrize(("question", "kind"), CASES)
def test_kind(question, kind):
    request = read_request(question)
    assert request.kind is kind
    assert bool(request.subjects) == (kind is RequestKind.BROAD)


@pytest.mark.parametrize(
    ("question", "subjects"),
    [
        ("compare A with B", ("A", "B")),
        ("Compare the dahl, the korma and the pie in a table", ("dahl", "korma", "pie")),
        ("Python vs. Go", ("Python", "Go")),
        ("List all the allergens mentioned in this document.", ("allergens",)),
        ("Could you summarise the refund policy in two sentences, please?", ("refund policy",)),
    ],
)
def test_subjects(question, subjects):
    assert read_request(question) == Request(RequestKind.BROAD, subjects)


def test_a_very_long_request_is_graded():
    assert read_request("hi " * 100_000).kind is RequestKind.FACT


@pytest.mark.parametrize("message", ["thanks 🙏", "hi 👋"])
def test_an_emoji_does_not_make_small_talk_a_question(message):
    assert read_request(message).kind is RequestKind.SMALL_TALK
