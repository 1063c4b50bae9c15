"""Runs the manual's Python blocks and the notebook, compares what they print, and follows the manual's links.

The blocks of a page run in order, in a folder that holds a copy of examples/. Except in the tutorial, `index`, `llm`
and `question` are defined. Tavily, Wikipedia and OpenAI are loopback stand-ins, and Redis is the test's own server.
"""

import ast
import asyncio
import doctest
import inspect
import re
import shutil
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import nbformat
import pytest
from llama_index.core import Settings

from llama_index_crag import Privacy, Refiner
from llama_index_crag.encoder.embedding import LocalEmbedding
from llama_index_crag.sources.tavily import connect
from tests.support.api import supported_names
from tests.support.llms import ScriptedLLM, script
from tests.support.manual import assert_prints, blocks, broken_links, links
from tests.support.redis import redis_server
from tests.support.servers import FakeOpenAI, FakeTavily, FakeWiki, result

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")])
TUTORIAL = ROOT / "docs/tutorial.md"
TUNING = ROOT / "docs/guides/tuning.md"  # Its blocks need its commands' files, so test_walkthrough.py runs both.
QUESTION = "Does the lentil dahl contain sesame?"
ANSWER = "The lentil dahl contains sesame."
WEB = "A slice of lemon tart has 310 calories."
REDIS_URL = re.compile(r"redis://[^\"']+")


def name(page):
    return page.relative_to(ROOT).as_posix()


def execute(code, filename, names):
    """As a notebook would: `await` may stand at the top level."""
    outcome = eval(compile(code, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)


def index_of_the_tutorial():
    names = {}
    execute(blocks(TUTORIAL.read_text("utf-8"))[0].code, str(TUTORIAL), names)
    return names["index"]


@pytest.fixture
def world(monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("llama_index_crag.tuning.trials.cache_dir", lambda: tmp_path)
    reply = script("sesame", answer=ANSWER)
    llm = ScriptedLLM(reply)
    monkeypatch.setattr(Settings, "_llm", llm)
    monkeypatch.setattr(Settings, "_embed_model", LocalEmbedding())
    # A real module, since dataclasses and Pydantic look a class's annotations up in its module.
    monkeypatch.setitem(sys.modules, "snippet", ModuleType("snippet"))
    with FakeTavily([result(WEB)]) as tavily, FakeWiki(WEB) as wiki, FakeOpenAI(lambda r: reply(r.prompt)) as openai:
        monkeypatch.setattr("llama_index_crag.sources.tavily.connect", lambda key, base_url: connect(key, tavily.url))
        monkeypatch.setattr("llama_index_crag.sources.wikipedia.check_url", lambda option, url: wiki.url)
        monkeypatch.setenv("TAVILY_API_KEY", "tvly-test-key")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-key")
        monkeypatch.setenv("OPENAI_API_BASE", openai.url)
        monkeypatch.setenv("CRAG_INDEX_DIR", str(tmp_path / "indexes"))
        yield SimpleNamespace(llm=llm, names=vars(sys.modules["snippet"]))


@pytest.mark.models
@pytest.mark.parametrize("page", [p for p in PAGES if p != TUNING and blocks(p.read_text("utf-8"))], ids=name)
def test_the_snippets_run_and_print_what_is_shown(page, world, tmp_path, capsys):
    if page != TUTORIAL:
        world.names.update(index=index_of_the_tutorial(), llm=world.llm, question=QUESTION)
    text = page.read_text("utf-8")
    with ExitStack() as servers:
        if any(REDIS_URL.search(block.code) for block in blocks(text)):
            text = REDIS_URL.sub(servers.enter_context(redis_server(tmp_path)).url, text)
        for block in blocks(text):
            if block.runs:
                execute(block.code, str(page), world.names)
                printed = capsys.readouterr().out
                if block.output is not None or page == TUTORIAL:
                    assert_prints(block.output or "", printed)
            else:
                ast.parse(block.code, str(page))


@pytest.mark.models
def test_the_notebook_runs(world, monkeypatch, capsys):
    monkeypatch.chdir("examples")
    monkeypatch.delenv("OPENAI_API_KEY")
    notebook = nbformat.read("quickstart.ipynb", as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            execute(cell.source, f"cell {cell.id}", world.names)
    out = capsys.readouterr().out
    assert "contains sesame and mustard" in out and "does not hold the whole answer" in out
    assert "incorrect -> correct" in out and "310 calories" in out
    assert not world.llm.prompts


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links((ROOT / "README.md").read_text("utf-8"))}
    assert {name(page) for page in ROOT.glob("docs/**/*.md")} - listed == set()


def test_the_reference_lists_each_supported_name_once():
    def look_up(path):
        module, _, attribute = path.rpartition(".")
        return getattr(import_module(module), attribute)

    importable, _ = (ROOT / "docs/reference/api.md").read_text("utf-8").split("## Types that you receive")
    listed = re.findall(r"^::: (\S+)", importable, re.MULTILINE)
    assert set(listed) <= supported_names()
    assert sorted(id(look_up(path)) for path in listed) == sorted({id(look_up(path)) for path in supported_names()})


@pytest.mark.parametrize("documented", [Privacy, Refiner])
def test_the_examples_in_docstrings_hold(documented):
    failed, attempted = doctest.testmod(inspect.getmodule(documented))
    assert attempted and not failed


def test_an_output_may_differ_only_in_ids_times_and_the_last_digit_of_a_score():
    shown = "0.84 answers [37467868], 2 nodes, 12 ms"
    assert_prints(shown, "0.85 answers [7de3f0d0], 2 nodes, 340 ms")
    for old, new in [("0.84", "0.74"), ("answers", "may help"), ("2 nodes", "3 nodes")]:
        with pytest.raises(AssertionError):
            assert_prints(shown, shown.replace(old, new))


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b.c`, d\n[ok](#a-bc-d) [ok](page.md) [`x`](gone.md) [y](page.md#gone) `f[0](x)`\n")
    assert broken_links(page) == ["gone.md", "page.md#gone"]


def test_only_a_block_right_after_a_reason_is_left_out():
    block = "```python\n1 / 0\n```\n\n"
    found = blocks(f"The tests do not run this block, since it divides by zero.\n\n{block}{block}")
    assert [block.runs for block in found] == [False, True]
    with pytest.raises(ZeroDivisionError):
        execute(found[1].code + "await None", "page", {})
