"""A program written against the first release keeps working. Never write `surface.json` anew."""

import json
from pathlib import Path

import pytest

from llama_index_crag.graders import LocalGrader
from tests.released import surface
from tests.support.service import running

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NEW_DEFAULTS = {
    ("llama_index_crag.graders:LocalGrader", "reader"),
    ("llama_index_crag:CheckAnswer", "timeout"),
    ("llama_index_crag.checking:CheckAnswer", "timeout"),
    ("llama_index_crag:CorrectiveQueryEngine", "refusal"),
    ("llama_index_crag:CorrectiveQueryEngine.from_args", "refusal"),
    ("llama_index.postprocessor.crag:CorrectiveQueryEngine", "refusal"),
}
"""Those that CHANGELOG.md explains."""


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_name_is_there_and_takes_the_same_arguments(path):
    found, released = surface.resolve(path), RELEASED["names"][path]
    if released is None:
        return
    today = surface.parameters_of(found)
    kinds, defaults = ({parameter[0]: parameter[column] for parameter in today} for column in (1, 2))
    for place, (name, kind, default) in enumerate(released):
        assert name in kinds
        if kind in BY_POSITION:
            assert today[place][:2] == [name, kind]
        if default != "required" and (path, name) not in NEW_DEFAULTS:
            assert defaults[name] == default
    added = [name for name in kinds if name not in [parameter[0] for parameter in released]]
    assert [name for name in added if defaults[name] == "required" and not kinds[name].startswith("VAR_")] == []


def test_every_flag_is_there_and_none_became_required():
    today = surface.flags()
    for flag, released in RELEASED["flags"].items():
        assert today[flag]["nargs"] == released["nargs"], flag
        assert not today[flag]["choices"] or set(released["choices"]) <= set(today[flag]["choices"]), flag
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    required = {flag for flag in today if today[flag]["required"] and flag.split()[0] in commands}
    assert required <= {flag for flag, released in RELEASED["flags"].items() if released["required"]}


def test_the_example_service_has_every_route_and_field(tmp_path):
    # `ValidationError` is FastAPI's own schema, whose fields depend on its release.
    ours = {name for name in RELEASED["routes"] if not name.startswith("ValidationError.")}
    with running(tmp_path) as service:
        assert ours <= set(surface.routes(service.http.get("/openapi.json").json()))


def test_the_graders_have_the_versions_that_calibrations_and_cached_grades_hold():
    assert surface.grader_versions() == RELEASED["versions"]


def test_the_local_grader_has_the_versions_that_its_calibrations_hold():
    """These change only with a refit, which needs a migration in `load_calibration`."""
    assert LocalGrader().version == "LocalGrader-35e59690e5e104e5d90af0bdf681240b"
    assert LocalGrader(judge=None).version == "LocalGrader-32dadd0094266a6eab79305b14ddb4a9"
