"""Builds the sdist, and the wheel from it, as a release does."""

import re
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

import llama_index_crag
from tests.support.manual import links

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder)
    return folder


@pytest.fixture
def wheel(dist):
    [path] = dist.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.mark.slow
def test_both_pass_twine(dist):
    assert python("-m", "twine", "check", "--strict", *dist.iterdir()).count("PASSED") == 2


@pytest.mark.slow
def test_the_wheel_has_the_whole_package_and_claims_no_namespace(wheel):
    files = (path for path in (ROOT / "llama_index_crag").rglob("*") if path.is_file())
    package = {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    portion = {f"llama_index/postprocessor/crag/{name}" for name in ("__init__.py", "py.typed")}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package | portion


@pytest.mark.slow
def test_the_description_has_no_link_that_needs_the_repository(wheel):
    [name] = (name for name in wheel.namelist() if name.endswith("/METADATA"))
    description = message_from_bytes(wheel.read(name)).get_payload()
    assert "docs/benchmarks.md" in description
    assert links(description) == []


@pytest.mark.slow
def test_the_namespace_works_from_the_wheel_beside_core(wheel, tmp_path):
    wheel.extractall(tmp_path)
    code = (
        "import llama_index.core, llama_index.llms.openai, llama_index.postprocessor.crag as crag, sys;"
        "print(crag.__file__, sys.modules[crag.CorrectiveQueryEngine.__module__].__file__, sep='\\n')"
    )
    assert [Path(line).is_relative_to(tmp_path) for line in python("-c", code, cwd=tmp_path).splitlines()] == [True] * 2


def test_the_namespace_has_the_same_objects():
    from llama_index.postprocessor import crag

    assert {"CorrectivePostprocessor", "CorrectiveQueryEngine"} <= set(crag.__all__)
    assert all(getattr(crag, name) is getattr(llama_index_crag, name) for name in crag.__all__)


def test_the_readme_states_the_lowest_core():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    [lowest] = re.findall(r"llama-index-core>=([\d.]+)", " ".join(dependencies))
    assert f"`llama-index-core` {lowest} or later" in " ".join((ROOT / "README.md").read_text("utf-8").split())


def test_the_changelog_has_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\n## {version}" in (ROOT / "CHANGELOG.md").read_text("utf-8")
