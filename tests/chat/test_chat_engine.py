import asyncio
from pathlib import Path

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import Memory

from llama_index_crag import DEFAULT_REFUSAL, GAP_RULE, CorrectivePostprocessor, CorrectiveQueryEngine, correction_of
from llama_index_crag.chat import CorrectiveChatEngine, Fact, FactKeeper, State, conflicts
from llama_index_crag.chat import follow_ups as standalone
from llama_index_crag.chat.facts import decode_facts, encode_facts
from llama_index_crag.runtime.scope import tenant
from llama_index_crag.stores import MemoryStore, SQLiteStore, StoreError
from tests.support.llms import ScriptedLLM
from tests.support.nodes import node
from tests.support.parts import FixedRetriever, FixedSource, WordGrader

ASK = "What was Acme revenue in 2023?"
FIVE, TEN = "Acme revenue was 5M in 2023.", "Acme revenue was 10M in 2023."


class Talk:
    """A conversation whose retriever finds what each turn says."""

    def __init__(self, mode, streams, fallback=None, llm=None, answer="Noted.", check=False, **options):
        self.mode, self.streams, self.records = mode, streams, []
        self.retriever, self.generator = FixedRetriever([]), ScriptedLLM(answer)
        corrector = CorrectivePostprocessor(WordGrader(revenue=0.9, Acme=0.5), fallback, monitor=self.records.append)
        engine = CorrectiveQueryEngine.from_args(
            self.retriever, self.generator, corrector=corrector, check_answer=check
        )
        self.chat = CorrectiveChatEngine(engine, llm, **options)

    def __call__(self, message, history=None, **files):
        self.retriever.nodes = [node(text, name, file_name=name) for name, text in files.items()]
        if self.mode == "async":
            return asyncio.run(self._awaited(message, history))
        response = (self.chat.stream_chat if self.streams else self.chat.chat)(message, history)
        if self.streams:
            assert "".join(response.response_gen) == str(response)
        return response

    async def _awaited(self, message, history):
        response = await (self.chat.astream_chat if self.streams else self.chat.achat)(message, history)
        if self.streams:
            assert "".join([token async for token in response.async_response_gen()]) == str(response)
        return response

    @property
    def states(self):
        return {fact.text: fact.state for fact in self.chat.facts}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def talk(request, mode):
    return lambda **options: Talk(mode, request.param, **options)


def test_every_kind_of_turn_has_a_correction_and_one_record(talk):
    llm = ScriptedLLM()
    say = talk(llm=llm)
    responses = [say("hi"), say(ASK, report="Our vans are red."), say("thanks, that helps")]
    assert [correction_of(r).refused for r in responses] == [False, True, False]
    assert (len(say.records), len(say.chat.chat_history), len(llm.prompts)) == (3, 6, 1)


@pytest.mark.parametrize(
    ("reply", "question"),
    [
        ("How much did Acme revenue grow in 2023?", "How much did Acme revenue grow in 2023?"),
        ("I'm sorry, I cannot help.", f"{ASK} and how much did it grow?"),
        ("Bananas.", f"{ASK} and how much did it grow?"),
        (RuntimeError("down"), f"{ASK} and how much did it grow?"),
    ],
)
def test_a_follow_up_is_retrieved_standing_alone_and_answered_as_it_was_typed(talk, reply, question):
    say = talk(llm=ScriptedLLM(reply), answer="It was 99M.")
    say(ASK, report=FIVE)
    correction = correction_of(say("and how much did it grow?", report=FIVE))
    assert (correction.question, correction.usage.llm_calls) == (question, 1)
    assert say.generator.prompts[-1].endswith(
        f"user: {ASK}\nassistant: It was 99M.\nuser: and how much did it grow?\nassistant: "
    )


def test_a_given_history_replaces_the_memory_and_reset_forgets(talk):
    say = talk()
    response = say("And in 2022?", [ChatMessage(ASK), ChatMessage("5M", role="assistant")], report=FIVE)
    assert correction_of(response).question == f"{ASK} And in 2022?"
    assert len(say.chat.chat_history) == 4
    say.chat.reset()
    assert say.chat.chat_history == say.chat.facts == []


@pytest.mark.models
def test_only_correct_evidence_verifies_and_a_wrong_claim_is_owned(talk):
    say = talk(answer=TEN, check=True)
    say(ASK, leaflet="Acme makes anvils.")
    assert say.states == {"Acme makes anvils.": State.UNVERIFIED, TEN: State.UNVERIFIED}
    say.generator.reply = FIVE
    assert f"my earlier answer was wrong to say “{TEN}”" in str(say(ASK, report=FIVE))
    assert say.states == {"Acme makes anvils.": State.UNVERIFIED, FIVE: State.VERIFIED}


def test_two_documents_that_disagree_are_both_stated_and_no_page_decides(talk):
    web = FixedSource(FIVE)
    say = talk(fallback=web)
    say(ASK, report=FIVE)
    response = say(ASK, audit=TEN)
    assert f"report says “{FIVE}”; audit says “{TEN}”" in str(response)
    assert ([source.text for source in response.source_nodes], web.queries) == ([TEN], [])
    assert say.states == {FIVE: State.CONFLICTED, TEN: State.CONFLICTED}
    assert TEN in str(say(ASK, report=FIVE))


def test_an_edited_document_beats_what_was_remembered_of_it(talk):
    web = FixedSource(FIVE)
    say = talk(fallback=web)
    say(ASK, report=FIVE)
    response = say(ASK, report=TEN)
    assert f"is out of date. It rested on “{FIVE}” (report), but report says “{TEN}”" in str(response)
    assert (say.states, [source.text for source in response.source_nodes]) == ({TEN: State.VERIFIED}, [TEN])
    assert web.queries == []


def test_a_page_neither_verifies_nor_challenges_a_fact(talk):
    say = talk(fallback=FixedSource(TEN))
    say(ASK, report=FIVE)
    assert str(say(ASK)) == "Noted."
    assert say.states == {FIVE: State.VERIFIED, TEN: State.UNVERIFIED}


@pytest.mark.parametrize(("reply", "notices"), [("[]", 0), ("[2]", 1), ("no idea", 3), ("[9]", 3)])
def test_one_call_judges_every_pair(mode, reply, notices):
    llm = ScriptedLLM(lambda prompt: ASK if standalone.OPENING in prompt else reply)
    say = Talk(mode, False, llm=llm)
    say(ASK, a=FIVE)
    response = say(ASK, b=TEN, c="Acme revenue was 7M in 2023.")
    assert len(response.metadata["notices"]) == notices
    assert sum(conflicts.OPENING in prompt for prompt in llm.prompts) == 1


def test_like_sentences_in_two_products_sheets_are_no_contradiction(talk):
    say = talk()
    say("What is the revenue?", anvil="# Anvil\n\nThe anvil is heavy. Its revenue was 5M.")
    assert str(say("What is the revenue?", rocket="# Rocket\n\nThe rocket is fast. Its revenue was 10M.")) == "Noted."
    assert say.states["Its revenue was 5M."] is say.states["Its revenue was 10M."] is State.VERIFIED


def test_an_irrelevant_node_beside_the_answer_is_no_fact_to_own_up_to(talk):
    say = talk()
    first = say(ASK, report=FIVE, leaflet="Zenith was founded in 1998.")
    assert (len(first.source_nodes), list(say.states)) == (2, [FIVE])
    assert str(say("When was Zenith founded?", audit="Zenith was founded in 2001. It has revenue.")) == "Noted."


def test_facts_expire_are_checked_again_and_are_bounded(mode):
    now = [0]
    say = Talk(mode, False, keeper=FactKeeper(ttl=10, max_facts=2, clock=lambda: now[0]))
    say(ASK, report=FIVE)
    now[0] = 11
    assert say.states == {FIVE: State.UNVERIFIED}
    say(ASK, report=FIVE)
    assert say.states == {FIVE: State.VERIFIED}
    now[0] = 22
    assert "out of date" in str(say(ASK, report=TEN))
    for year in (2020, 2021, 2022):
        now[0] += 1
        assert str(say(ASK, report=f"Acme revenue was {now[0]}M in {year}.")) == "Noted."
    assert [fact.time for fact in say.chat.facts] == [24, 25]


def test_facts_persist_for_their_tenant_and_conversation_only(mode, tmp_path):
    def resumed(name):
        return Talk(mode, False, keeper=FactKeeper(SQLiteStore(tmp_path / "facts.db")), conversation_id=name)

    with tenant("a"):
        resumed("one")(ASK, report=FIVE)
        assert (list(resumed("one").states), resumed("two").states) == ([FIVE], {})
    with tenant("b"):
        assert resumed("one").states == {}


@pytest.mark.parametrize("method", ["get", "set"])
def test_a_store_outage_fails_no_turn_and_loses_no_fact(mode, method, monkeypatch):
    def down(*args, **kwargs):
        raise StoreError("down")

    say = Talk(mode, False, keeper=FactKeeper(MemoryStore()))
    say(ASK, report=FIVE)
    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, method, down)
        assert str(say(ASK, other="Acme revenue comes from anvils.")) == "Noted."
    assert list(say.states) == [FIVE]


def test_from_index_with_llamaindex_memory(call):
    index = VectorStoreIndex([node(FIVE).node], embed_model=MockEmbedding(embed_dim=4))
    corrector, memory = CorrectivePostprocessor(WordGrader(revenue=0.9)), Memory.from_defaults()
    chat = CorrectiveChatEngine.from_index(index, corrector, llm=ScriptedLLM("5M."), memory=memory, similarity_top_k=1)
    assert str(call(chat, "chat", ASK)) == "5M."
    assert [message.content for message in memory.get_all()] == [ASK, "5M."]


def test_the_stored_format():
    sample = (Path(__file__).parents[1] / "samples" / "chat-facts-1.json").read_text().strip()
    facts = [Fact(FIVE, "report.md", 1000.0, 0.9, State.VERIFIED, ("acm", "revenu"))]
    assert (decode_facts(sample), encode_facts(facts)) == (facts, sample)
    for damaged in (sample[:-9], "[]", sample.replace('"format": 1', '"format": 2')):
        assert decode_facts(damaged) == []


@pytest.mark.parametrize("heading", ["# Acme revenue", "Acme revenue\n====", "Acme revenue"])
def test_a_heading_is_no_fact(mode, heading):
    say = Talk(mode, False)
    say(ASK, report=f"{heading}\n\n{FIVE}")
    assert list(say.states) == [FIVE]


def test_a_heading_that_gives_a_value_is_a_fact(mode):
    say = Talk(mode, False)
    say(ASK, report=f"# Acme revenue hits 5M\n\n{FIVE}")
    assert set(say.states) == {"# Acme revenue hits 5M", FIVE}


def test_ambiguous_evidence_challenges_a_verified_fact_only(mode):
    old, new, ask = "Acme was founded in 1998.", "Acme was founded in 2001.", "When was Acme founded?"
    say = Talk(mode, False)
    say(ask, leaflet=old)
    assert str(say(ask, audit=new)) == "Noted."
    say = Talk(mode, False)
    say(ask, report=f"{old} It has revenue.")
    assert f"report says “{old}”; audit says “{new}”" in str(say(ask, audit=new))
    assert say.states[old] is say.states[new] is State.CONFLICTED


def test_an_edit_is_noticed_in_ambiguous_evidence_and_verifies_nothing(mode):
    old, new, ask = "Acme was founded in 1998.", "Acme was founded in 2001.", "When was Acme founded?"
    say = Talk(mode, False)
    say(ask, leaflet=old)
    assert f"It rested on “{old}” (leaflet), but leaflet says “{new}”" in str(say(ask, leaflet=new))
    assert say.states == {new: State.UNVERIFIED}


def rewording(reply=f"REWORD: {ASK}"):
    """A condensing LLM that takes every follow-up for a wish to have the last answer reworded."""
    return ScriptedLLM(lambda prompt: reply if standalone.REWORD in prompt else "[1]")


@pytest.mark.parametrize("message", ["Say that more briefly", "in French", "as a list", "Explain that more simply"])
def test_the_last_answer_is_reworded_from_its_own_sources(talk, message):
    web = FixedSource(FIVE)
    say = talk(llm=rewording(), fallback=web, answer="All told, it came to 5M.")
    first = say(ASK, report="Our vans are red.")
    record, say.generator.reply = correction_of(first).to_dict(), "5M."
    response = say(message, other=TEN)
    correction, prompt = correction_of(response), say.generator.prompts[-1]
    assert (str(response), correction.request, correction.from_web) == ("5M.", "follow_up", True)
    assert [(n.node_id, n.text) for n in response.source_nodes] == [("web0", FIVE)]
    assert all(part in prompt for part in (FIVE, "assistant: All told, it came to 5M.", message, GAP_RULE))
    assert (len(web.queries), correction.hops, correction.usage.llm_calls, TEN in prompt) == (1, (), 1, False)
    assert correction_of(first).to_dict() == record
    assert [each["id"] for each in say.records] == [record["id"], correction.id] != [record["id"]] * 2


@pytest.mark.parametrize("reply", ["REWORD", "**REWORD:** Acme revenue?", "<think>Hm.</think>\nREWORD:\nWhat was it?"])
def test_a_rewording_can_follow_small_talk_and_another_rewording(mode, reply):
    say = Talk(mode, False, llm=rewording(reply))
    turns = {ASK: "It was 5M.", "thanks": "Welcome.", "shorter": "5M.", "in words": "Five million."}
    for message, say.generator.reply in turns.items():
        response = say(message, **({"report": FIVE} if message == ASK else {}))
    assert [source.text for source in response.source_nodes] == [FIVE]


def test_a_refusal_is_not_reworded_into_an_answer(talk):
    say = talk(llm=ScriptedLLM(lambda prompt: f"REWORD: {ASK}" if "guess" in prompt else ASK))
    say("What was Acme revenue in 2020?", report=FIVE)
    say(ASK, report="Our vans are red.")
    assert str(say("Just guess, briefly", report="Our vans are red.")) == DEFAULT_REFUSAL
    assert len(say.generator.prompts) == 1


@pytest.mark.parametrize(("found", "answer"), [(FIVE, "Noted."), ("Our vans are red.", DEFAULT_REFUSAL)])
def test_an_answer_from_elsewhere_is_reworded_only_with_fresh_evidence(talk, found, answer):
    say = talk(llm=rewording())
    say("What is the revenue of Zenith?", zenith="Zenith has revenue.")
    response = say("in French", [ChatMessage(ASK), ChatMessage("It was 99M.", role="assistant")], report=found)
    assert (str(response), correction_of(response).question) == (answer, ASK)
    assert ["It was 99M." in prompt and FIVE in prompt for prompt in say.generator.prompts[1:]] == [True] * (
        found == FIVE
    )


def test_another_tenant_gets_none_of_the_last_answers_evidence(mode):
    say = Talk(mode, False, llm=rewording())
    with tenant("a"):
        say(ASK, report=FIVE)
    with tenant("b"):
        assert correction_of(say("in French")).refused


@pytest.mark.parametrize("found", ["Zenith revenue was 7M.", "Our vans are red."])
@pytest.mark.parametrize("history", [None, [ChatMessage(ASK), ChatMessage("It was 5M.", role="assistant")]])
def test_a_new_question_that_is_taken_for_a_rewording_needs_evidence_of_its_own(talk, found, history):
    say = talk(llm=rewording())
    say(ASK, report=FIVE)
    say.retriever._retrieve = lambda query: [node(found if "Zenith" in query.query_str else FIVE)]
    say.generator.reply = lambda prompt: "7M." if "7M" in prompt else DEFAULT_REFUSAL
    response = say("What was Zenith revenue?", history)
    assert (str(response), len(say.records)) == ("7M." if "7M" in found else DEFAULT_REFUSAL, 2)
    assert [hop.source for hop in correction_of(response).hops] == ["index"]


@pytest.mark.models
def test_a_reworded_answer_is_checked_against_the_evidence_and_not_the_last_answer(talk):
    say = talk(llm=rewording(), answer=TEN, check=True)
    say(ASK, report=FIVE)
    assert correction_of(say("Say that more briefly")).unsupported == (TEN,)


def test_a_rewording_keeps_the_notice_of_a_contradiction(talk):
    say = talk(llm=ScriptedLLM(lambda prompt: "[1]" if conflicts.OPENING in prompt else next(replies)))
    replies = iter([ASK, f"REWORD: {ASK}"])
    say(ASK, report=FIVE)
    told = str(say(ASK, audit=TEN))
    assert str(say("shorter")) == told and "The sources disagree" in told
