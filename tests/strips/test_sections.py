"""The default trimming, under which a block stays unless there is good reason to drop it."""

import pytest

from llama_index_crag import CorrectivePostprocessor, Refiner, Verdict
from llama_index_crag.graders import LocalGrader
from llama_index_crag.strips import GAP, Passage, recompose
from llama_index_crag.strips.context import pieces_of
from llama_index_crag.strips.refiner import SHORT_PASSAGE
from tests.support.nodes import nodes
from tests.support.parts import FixedSource, WordGrader, texts

PADDING = "\n\n".join(["The tram stops beside the old harbour wall, near to the fish market and the ferry."] * 20)
FIRST = "The office is in town."


def refined(*given, unit="section", lightly=False):
    """A strip scores 1 if it says "match", 0.1 if it says "faint", and otherwise 0."""
    verdicts = [Verdict.CORRECT if "match" in text else Verdict.INCORRECT for text in given]
    passages = [Passage(text, score=0.1 + 0.4 * v.rank, verdict=v) for text, v in zip(given, verdicts, strict=True)]

    def score(some):
        return [[max("match" in p.text[a:b], ("faint" in p.text[a:b]) / 10) for a, b in p.strips] for p in some]

    kept = Refiner(unit=unit).choose(passages, score, lightly=lightly, subjects=["match"])
    return [recompose(passage.text, each.spans) for passage, each in zip(passages, kept, strict=True)]


def test_only_a_long_irrelevant_node_after_the_first_is_dropped():
    given = PADDING, "A match is free.", PADDING[:SHORT_PASSAGE].strip(), PADDING
    assert refined(*given) == [*given[:3], ""]
    assert refined(*given, unit="block") == ["", given[1], "", ""]


def test_a_long_node_loses_only_the_blocks_far_from_anything_relevant():
    _, kept = refined(FIRST, f"{PADDING}\n\nA match is free.\n\n{PADDING}\n\nA faint hint.\n\n{PADDING}")
    assert "A match is free." in kept and "A faint hint." in kept
    assert kept.count(GAP) == 3 and len(kept) < len(PADDING)


def test_a_section_stays_whole_with_its_heading_and_its_subsections():
    section = f"## Tickets\n\nA match is free.\n\n{PADDING}\n\n### Children\n\n{PADDING}"
    _, kept = refined(FIRST, f"# Club\n\n## Travel\n\n{PADDING}\n\n{section}\n\n## Food\n\n{PADDING}")
    assert section in kept and "# Club" in kept and "## Food" not in kept and kept.count(GAP) == 2


@pytest.mark.parametrize("is_in_another_node", [False, True])
@pytest.mark.parametrize(
    ("answer", "tied"),
    [
        ("Clause 8.4: a match costs ten pounds.", "From today, read twelve in clause 8.4."),
        ("## 8.4 Prices\n\nA match costs ten pounds.", "From today, read twelve in clause 8.4."),
        ("A match is free, but see note 17.", "17. Not on public holidays."),
        ("A match is free for each Junior Member.", "Anyone under sixteen is a Junior Member."),
        ("A match is free for each Junior Member.", '"Junior Member" means anyone under sixteen.'),
    ],
    ids=["amendment", "numbered heading", "footnote", "term", "term first"],
)
def test_text_that_is_tied_to_the_answer_stays(answer, tied, is_in_another_node):
    given = f"{answer}\n\n{PADDING}", f"{PADDING}\n\n{tied}\n\nThat is all.\n\n{PADDING}"
    given = given if is_in_another_node else ["\n\n".join(given)]
    assert tied in refined(FIRST, *given)[-1] and tied not in refined(FIRST, *given, unit="block")[-1]


def test_a_name_that_is_everywhere_ties_nothing():
    assert refined(FIRST, "A match is free at Elland.", PADDING.replace("the ferry", "Elland"))[2] == ""


def test_a_broad_request_keeps_every_node_whole():
    assert refined(FIRST, "A match is free.", PADDING, lightly=True)[2] == PADDING


def test_search_results_are_still_trimmed_by_block(call):
    page = f"{PADDING}\n\nThe dahl contains sesame.\n\n{PADDING}"
    corrector = CorrectivePostprocessor(WordGrader(), FixedSource(page))
    assert texts(call(corrector, "correct", "Does the dahl contain sesame?", nodes(page))) == [page]
    [result] = texts(call(corrector, "correct", "Does the dahl contain sesame?", []))
    assert "contains sesame" in result and len(result) < len(PADDING)


def test_pieces_cover_a_passage_once_and_bring_their_heading():
    passage = Passage(f"# Travel\n\n{PADDING}")
    pieces = pieces_of(passage)
    assert len(pieces) > 2 and [i for piece in pieces for i in piece.strips] == list(range(len(passage.strips)))
    assert all({0, *piece.strips} <= piece.with_context < set(range(len(passage.strips))) for piece in pieces)


CARE = "Keep a cloth at hand, and take care that nothing drips on the floor or on the worktop while you do so. " * 3
STEPS = ["Switch off the mains", "Close the blue tap", "Undo the two screws", "Lift out the cartridge", "Push it home"]


def procedure(layout):
    steps = [layout.format(n=n, step=step, care=CARE) for n, step in enumerate(STEPS, 1)]
    return ["# Changing the water filter\n\n" + "\n\n".join(steps[:2]), "\n\n".join(steps[2:4]), steps[4]]


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "given", "needed"),
    [
        ("How do I change the water filter?", procedure("## Step {n}: {step}\n\n{care}"), STEPS),
        ("How do I change the water filter?", procedure("**{step}**\n\n{care}"), STEPS),
        ("How do I change the water filter?", procedure("{step}. {care}"), STEPS),
        (
            "What was decided at the most recent meeting?",
            ["Meeting of 4 March 2024: we decided to paint the hall.", PADDING, "9 June 2025. The roof comes first."],
            ["The roof comes first"],
        ),
        (
            "How much is the deposit?",
            [FIRST, "Section 5.1. The deposit is 900 pounds.", f"{PADDING}\n\nRead 1,200 in 5.1.\n\n{PADDING}"],
            ["900 pounds", "1,200"],
        ),
        (
            "apply new settings while it keeps running",
            [f"Send SIGHUP to the daemon.\n\n{PADDING}", "New settings are listed while the installer is running."],
            ["SIGHUP"],
        ),
    ],
    ids=["steps as headings", "steps in bold", "steps as paragraphs", "newest note", "amendment", "first node"],
)
def test_the_local_grader_keeps_what_plain_retrieval_had(question, given, needed):
    evidence = "\n".join(texts(CorrectivePostprocessor(LocalGrader()).correct(question, nodes(*given))))
    assert [each for each in needed if each not in evidence] == []
