"""A calibration lapses when its local grader changes, and only then."""

import json
import shlex

import pytest
from llama_index.core.llms import MockLLM
from llama_index.core.postprocessor import SimilarityPostprocessor

from llama_index_crag.cli import build_parser
from llama_index_crag.graders import (
    CachedGrader,
    CascadeGrader,
    EnsembleGrader,
    LexicalGrader,
    LLMGrader,
    LocalGrader,
    RerankerGrader,
    Thresholds,
)
from llama_index_crag.tuning import CalibrationError, calibrate, load_calibration, read_cases, write_cases
from llama_index_crag.tuning.identity import Identity, with_saved_scales

pytestmark = pytest.mark.models

CASES = [
    {"question": f"How long can {dish} be frozen for?", "answerable": yes, "passages": [text]}
    for dish in ("soup", "stew", "curry", "bread", "chilli", "lasagne")
    for yes, text in ((True, f"Our {dish} can be frozen for two months."), (False, "We deliver on Mondays."))
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("cases") / "my cases.jsonl"
    write_cases(read_cases(CASES), path)
    return calibrate(read_cases(path), grader=LocalGrader(judge=None), max_false_correct=0.5)


def saved(made, folder, **identity):
    stored = made.to_dict()
    stored["identity"] |= identity
    path = folder / "calibration.json"
    path.write_text(json.dumps(stored))
    return path


def test_a_new_file_records_the_rules_and_where_its_cases_were(made):
    stored = made.to_dict()
    assert stored["format"] == 2 and stored["identity"]["rules"] >= 1
    assert stored["cases"]["file"].endswith("my cases.jsonl") and not stored["cases"]["retrieved"]
    of_dicts = calibrate(CASES, grader=LexicalGrader()).to_dict()
    assert of_dicts["cases"]["file"] is None and of_dicts["identity"]["rules"] is None


def test_an_unchanged_grader_keeps_its_calibration(made, tmp_path, caplog):
    loaded = load_calibration(saved(made, tmp_path))
    assert not loaded.lapsed and not caplog.text
    assert loaded.grader.version == made.grader.version and loaded.summary() == made.summary()


@pytest.mark.parametrize("rules", [0, None])
def test_a_changed_grader_is_used_uncalibrated_with_one_warning(made, rules, tmp_path, caplog):
    path = saved(made, tmp_path, version="LocalGrader-earlier", rules=rules)
    before, given = path.read_text(), CachedGrader(LocalGrader(judge=None))
    loaded = load_calibration(path)
    assert loaded.lapsed and load_calibration(path, given).grader is given
    assert loaded.grader.version == LocalGrader(judge=None).version
    assert loaded.thresholds == LocalGrader(judge=None).thresholds
    assert loaded.to_dict() == json.loads(before) and path.read_text() == before
    assert loaded.comparison() == made.comparison()
    [warning] = caplog.messages
    assert "no longer hold" in warning and loaded.summary().splitlines()[0] == warning


def test_the_warning_gives_a_command_that_parses(made, tmp_path):
    path = saved(made, tmp_path, version="LocalGrader-earlier", rules=0)
    command = load_calibration(path).promises()[0].partition("run: crag ")[2]
    args = build_parser().parse_args(shlex.split(command))
    assert str(args.cases) == made.fit.cases.file
    assert (args.grader, args.max_false_correct, args.out) == ("light", 0.5, path)


def test_the_command_names_the_folder_that_was_searched(tmp_path):
    class Finds:
        def retrieve(self, question):
            return read_cases(CASES)[0].nodes()

    bare = [{"question": case["question"], "answerable": case["answerable"]} for case in CASES]
    made = calibrate(bare, grader=LocalGrader(judge=None), retriever=Finds(), folder=tmp_path)
    summary = load_calibration(saved(made, tmp_path, version="LocalGrader-earlier", rules=0)).summary()
    assert f"crag calibrate CASES --folder {tmp_path} " in summary


def test_other_settings_of_an_unchanged_grader_are_an_error(made, tmp_path):
    path = saved(made, tmp_path)
    with pytest.raises(CalibrationError, match="do not hold for other settings"):
        load_calibration(path, LocalGrader(judge=None, thresholds=Thresholds(0.9, 0.1)))


def test_a_cascade_lapses_only_onto_a_cascade_with_its_llm(made, tmp_path):
    class Another(MockLLM):
        model: str = "another"

    cascade = CascadeGrader(LocalGrader(), LLMGrader(MockLLM()))
    path = saved(made, tmp_path, kind="CascadeGrader", models=Identity.of(cascade).models, rules=0)
    loaded = load_calibration(path, cascade)
    assert loaded.lapsed and loaded.grader is cascade and "--grader cascade" in loaded.summary()
    for other in (LocalGrader(), LexicalGrader(), CascadeGrader(LocalGrader(), LLMGrader(Another()))):
        with pytest.raises(CalibrationError, match="do not hold"):
            load_calibration(path, other)


def test_saved_scales_are_found_inside_other_graders():
    def build(*scales):
        rerankers = [RerankerGrader(SimilarityPostprocessor(), scale) for scale in scales]
        return CascadeGrader(LexicalGrader(), EnsembleGrader(rerankers))

    found = with_saved_scales(build("auto", "auto"), build("auto", "logit").version)
    assert [member.scale for member in found.second.graders] == ["auto", "logit"]


@pytest.mark.models
def test_another_local_grader_is_a_mistake_and_no_lapse(made, tmp_path):
    path = saved(made, tmp_path, kind="LocalGrader", version="0", models=Identity.of(LocalGrader()).models, rules=0)
    with pytest.raises(CalibrationError, match="do not hold"):
        load_calibration(path, LocalGrader(judge=None))
