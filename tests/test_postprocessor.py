import copy
import pickle
import subprocess
import sys

import pytest
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.schema import TextNode

from llama_index_crag import CorrectivePostprocessor, Refiner, Verdict, correction_of
from llama_index_crag.graders import CascadeGrader, LLMGrader, LocalGrader
from tests.support.llms import ScriptedLLM, script
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WordGrader
from tests.support.responses import ask
from tests.support.servers import FakeOpenAI, FakeTavily, result


def stock_engine(text, llm, **options):
    index = VectorStoreIndex([TextNode(text=text)], embed_model=MockEmbedding(embed_dim=4))
    corrector = CorrectivePostprocessor(WordGrader(), refiner=Refiner(unit="sentence"))
    return index.as_query_engine(llm=llm, node_postprocessors=[corrector], **options)


@pytest.mark.parametrize("streaming", [False, True])
def test_as_an_option_of_the_stock_engine(mode, streaming):
    llm = ScriptedLLM("Yes.")
    response, text = ask(mode, stock_engine(f"{BAD} {GOOD}", llm, streaming=streaming), QUESTION)
    assert (text, correction_of(response).verdict) == ("Yes.", Verdict.CORRECT)
    assert GOOD in llm.prompts[0]
    assert BAD not in llm.prompts[0]
    assert "verdict" not in llm.prompts[0]


def test_without_evidence_a_notice_carries_the_correction(mode):
    llm = ScriptedLLM("I found nothing.")
    response, text = ask(mode, stock_engine(BAD, llm), QUESTION)
    assert (text, correction_of(response).refused, correction_of(response).nodes) == ("I found nothing.", True, ())
    assert "NOTICE" in llm.prompts[0]
    assert BAD not in llm.prompts[0]


def test_the_notice_can_be_turned_off(call):
    assert (
        call(CorrectivePostprocessor(WordGrader(), notice=None), "postprocess_nodes", nodes(BAD), query_str=QUESTION)
        == []
    )


def test_default_graders():
    assert isinstance(CorrectivePostprocessor().grader, LocalGrader)
    cascade = CorrectivePostprocessor(llm=ScriptedLLM()).grader
    assert (type(cascade), type(cascade.first), type(cascade.second)) == (CascadeGrader, LocalGrader, LLMGrader)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fallbak": "tavily"}, TypeError, "fallbak"),
        ({"fallback": "bing"}, ValueError, "'tavily'"),
        ({"fallback": 3}, TypeError, "a Source"),
        ({"fallback": "tavily"}, ValueError, "TAVILY_API_KEY"),
        ({"grader": ScriptedLLM()}, TypeError, "Grader"),
        ({"llm": "gpt-4o"}, TypeError, "LLM"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        CorrectivePostprocessor(**options)


def test_bad_input(call):
    corrector = CorrectivePostprocessor(WordGrader())
    with pytest.raises(ValueError, match="query_str"):
        call(corrector, "postprocess_nodes", nodes(GOOD))
    with pytest.raises(TypeError, match="NodeWithScore"):
        call(corrector, "correct", QUESTION, [TextNode(text=GOOD)])


def test_a_used_one_copies_and_pickles_without_its_keys():
    reply = script("sesame")
    with FakeOpenAI(lambda request: reply(request.prompt)) as openai, FakeTavily([result(GOOD)]) as tavily:
        llm = openai.llm(api_key="sk-secret-one")
        corrector = CorrectivePostprocessor(LLMGrader(llm), tavily.source("tvly-secret-two"), llm)
        corrector.correct(QUESTION, nodes(BAD))
        pickled = pickle.dumps(corrector)
        assert "secret-" not in f"{corrector!r} {corrector} {corrector.to_json()} {pickled}"
        for same in (copy.copy(corrector), copy.deepcopy(corrector), corrector):
            assert same.correct(QUESTION, nodes(BAD)).final_verdict is Verdict.CORRECT
    assert corrector.to_dict()["class_name"] == "CorrectivePostprocessor"


def test_an_unpickled_one_keeps_its_parts():
    loaded = pickle.loads(pickle.dumps(CorrectivePostprocessor(WordGrader(vans=1), notice=None)))
    assert (loaded.correct(QUESTION, nodes(BAD)).verdict, loaded.notice) == (Verdict.CORRECT, None)


def test_from_dict_does_not_silently_lose_the_parts():
    data = CorrectivePostprocessor(WordGrader(), notice="None.").to_dict()
    with pytest.raises(ValueError, match="Pass them again"):
        CorrectivePostprocessor.from_dict(data)
    assert CorrectivePostprocessor.from_dict(data, grader=WordGrader()).notice == "None."


@pytest.mark.slow
def test_importing_and_constructing_loads_no_runtime_and_writes_nothing(tmp_path):
    code = (
        "import sys; from llama_index_crag import *; CorrectivePostprocessor();"
        "print({'torch', 'onnx', 'onnxruntime', 'huggingface_hub', 'tavily'} & set(sys.modules))"
    )
    env = {"HOME": str(tmp_path), "CRAG_CACHE_DIR": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == "set()"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("option", "hint"), [("grader_llm", " llm="), ("fallbak", "Did you mean 'fallback'")])
def test_an_unknown_argument_names_the_right_one(option, hint):
    with pytest.raises(TypeError, match=hint):
        CorrectivePostprocessor(**{option: None})


@pytest.mark.parametrize(
    ("text", "shadow", "origin"), [(GOOD, False, "local"), (BAD, True, "local"), (BAD, False, "notice")]
)
def test_every_note_has_every_documented_key(text, shadow, origin):
    [node] = CorrectivePostprocessor(WordGrader(), shadow=shadow).postprocess_nodes(nodes(text), query_str=QUESTION)
    note = node.metadata["crag"]
    assert note.keys() - {"notice"} == {"origin", "source_id", "spans", "score", "web", "stale", "verbatim", "record"}
    assert (note["origin"], note["web"]) == (origin, False)


def test_a_function_that_returns_dicts_without_text_is_told_so():
    corrector = CorrectivePostprocessor(WordGrader(), lambda query: [{"content": GOOD}])
    assert "keys ['content']. Put each passage" in corrector.correct(QUESTION, []).hops[0].error
