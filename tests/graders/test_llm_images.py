import base64
from io import BytesIO

import pytest
from llama_index.core.schema import ImageDocument, ImageNode, MediaResource, Node, NodeWithScore
from PIL import Image

from llama_index_crag import CorrectivePostprocessor, Limits, Verdict
from llama_index_crag.graders import CachedGrader, CascadeGrader, LLMGrader
from tests.support.llms import ScriptedLLM, grading_reply, script
from tests.support.nodes import image_node, nodes, png
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, WordGrader
from tests.support.servers import FakeOpenAI, Raw
from tests.support.versions import IS_CORE_0_12

GRADERS = {
    "alone": LLMGrader,
    "cascade": lambda llm: CascadeGrader(WordGrader(), LLMGrader(llm)),
    "cached": lambda llm: CachedGrader(CascadeGrader(WordGrader(), LLMGrader(llm))),
}


def images_in(request):
    content = request.body["messages"][0]["content"]
    urls = [] if isinstance(content, str) else [part["image_url"]["url"] for part in content if "image_url" in part]
    return [Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def red_answers(request):
    if images := images_in(request):
        return f"P1: {int(images[0].getpixel((0, 0)) == (255, 0, 0))}"
    return grading_reply(request.prompt, "sesame")


def on_images(reply):
    return lambda request: reply if images_in(request) else red_answers(request)


@pytest.fixture
def server():
    with FakeOpenAI(red_answers) as fake:
        yield fake


@pytest.fixture(params=GRADERS)
def corrector(request, server):
    return CorrectivePostprocessor(GRADERS[request.param](server.llm()))


def ids(correction):
    return [node.node_id for node in correction.nodes]


def has_graded_the_texts(correction):
    verdicts = [correction.verdict, *(grade.verdict for grade in correction.grades[-2:])]
    return verdicts == [Verdict.CORRECT, Verdict.CORRECT, Verdict.INCORRECT]


@pytest.mark.slow
@pytest.mark.parametrize("caption", ["", "Figure 2"])
@pytest.mark.parametrize("text", [GOOD, WEAK, BAD])
def test_an_irrelevant_image_is_discarded_and_a_relevant_one_kept(corrector, call, text, caption):
    given = [image_node("blue", caption), *nodes(text), image_node("red", caption)]
    [batched] = call(corrector, "correct_many", [(QUESTION, given)])
    for correction in (batched, call(corrector, "correct", QUESTION, given)):
        assert "red" in ids(correction) and "blue" not in ids(correction)
        assert (correction.verdict, correction.warnings) == (Verdict.CORRECT, ())


@pytest.mark.models
def test_the_default_cascade_grades_images(server):
    given = [image_node("blue"), image_node("red"), *nodes(GOOD)]
    assert ids(CorrectivePostprocessor(llm=server.llm()).correct(QUESTION, given)) == ["red", "n0"]


def test_a_sure_cascade_sends_only_the_image_and_its_first_grader_gets_only_text(server):
    first = WordGrader()
    CorrectivePostprocessor(CascadeGrader(first, LLMGrader(server.llm()))).correct(
        QUESTION, [*nodes(GOOD), image_node("blue")]
    )
    assert first.calls == [(QUESTION, [GOOD])]
    assert [GOOD in prompt for prompt in server.prompts] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("reply", [Raw(400, {"error": {"message": "no image input"}}), Raw(500), 'P1: "unseen"'])
@pytest.mark.parametrize("caption", ["", "Figure 2"])
def test_an_image_that_the_llm_does_not_judge_passes(server, corrector, call, reply, caption):
    server.reply = on_images(reply)
    for place in range(2):
        correction = call(corrector, "correct", QUESTION, [image_node("blue", caption), *nodes(GOOD, BAD)])
        assert ids(correction) == ["blue", "n0", "n1"] and has_graded_the_texts(correction)
        assert place or "An image was not graded" in correction.warnings[0]
    rejects_images = getattr(reply, "status", None) == 400
    assert sum(bool(images_in(request)) for request in server.requests) == (1 if rejects_images else 2)


@pytest.mark.slow
@pytest.mark.parametrize("broken", [{"image": "aGk="}, {"image_path": "missing.png"}, {}])
def test_an_unreadable_image_passes_and_the_others_are_graded(corrector, call, broken):
    images = [NodeWithScore(node=ImageNode(id_="broken", **broken)), image_node("blue")]
    correction = call(corrector, "correct", QUESTION, [*images, *nodes(GOOD, BAD)])
    assert ids(correction) == ["broken", "n0", "n1"] and has_graded_the_texts(correction)
    assert "cannot be read" in correction.warnings[0]
    assert "broken" in ids(call(corrector, "correct", QUESTION, images))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["alone", "cached"])
def test_an_image_call_that_hangs_leaves_the_texts_their_grades_at_the_deadline(server, call, name):
    server.reply = on_images(Raw(delay=60))
    llm = server.llm()
    llm.complete(QUESTION)
    corrector = CorrectivePostprocessor(GRADERS[name](llm), limits=Limits(deadline=2))
    correction = call(corrector, "correct", QUESTION, [image_node("blue"), *nodes(GOOD, BAD)])
    assert ids(correction) == ["blue", "n0", "n1"] and has_graded_the_texts(correction)


def test_an_llm_that_cannot_see_is_not_asked(server):
    blind = ScriptedLLM(script("sesame"))
    for grader in (LLMGrader(blind), LLMGrader(server.llm(), images=False)):
        correction = CorrectivePostprocessor(grader).correct(QUESTION, [image_node("blue"), *nodes(GOOD)])
        assert (ids(correction), correction.warnings) == (["blue", "n0"], ())
    assert len(blind.prompts) == len(server.requests) == 1


def test_the_cache_tells_images_apart_by_their_content(server, tmp_path):
    path, grader, found = tmp_path / "chart.png", CachedGrader(LLMGrader(server.llm())), []
    for colour in ("red", "blue", "red"):
        path.write_bytes(png(colour))
        found += grader.grade(QUESTION, [NodeWithScore(node=ImageNode(id_="same", image_path=str(path)))])
    assert ([grade.score for grade in found], len(server.requests)) == ([1, 0, 1], 2)


def test_a_batch_tells_apart_images_with_one_id(server):
    pairs = [(QUESTION, [image_node(colour, id_="same")]) for colour in ("red", "blue")]
    assert [row[0].score for row in LLMGrader(server.llm()).grade_many(pairs)] == [1, 0]


def test_every_kind_of_image_node_is_read(server):
    encoded = base64.b64encode(png("red"))
    with FakeOpenAI(Raw(body=png("red"))) as host:
        kinds = [
            ImageDocument(image=encoded),
            Node(image_resource=MediaResource(data=png("red"))),
            ImageNode(image_url=f"{host.url}/chart.png"),
        ]
        if not IS_CORE_0_12:  # It cannot read a data URL.
            kinds.append(ImageNode(image_url=f"data:image/png;base64,{encoded.decode()}"))
        grades = LLMGrader(server.llm()).grade(QUESTION, [NodeWithScore(node=kind) for kind in kinds])
    assert [grade.score for grade in grades] == [1] * len(kinds)


def test_a_large_transparent_chart_is_sent_smaller_and_on_white(server):
    chart = ImageNode(image=base64.b64encode(png((0, 0, 0, 0), (3136, 20))).decode())
    LLMGrader(server.llm()).grade(QUESTION, [NodeWithScore(node=chart)])
    [sent] = images_in(server.requests[0])
    assert (sent.size, sent.getpixel((0, 0))) == ((1568, 10), (255, 255, 255))
