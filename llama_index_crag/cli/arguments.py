"""The command line: its commands, their options, and the names of graders and sources.

Nothing slow is imported here. `crag.graders` and `crag.sources` load when they are first used.
"""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

import llama_index_crag as crag
from llama_index_crag.cli import terminal
from llama_index_crag.verdict import Thresholds

if TYPE_CHECKING:
    from llama_index.core.llms import LLM

    from llama_index_crag.graders import Grader
    from llama_index_crag.sources import Source

GRADERS: "dict[str, Callable[[], Grader]]" = {
    "local": lambda: crag.graders.LocalGrader(),
    "light": lambda: crag.graders.LocalGrader(judge=None),
    "multilingual": lambda: crag.graders.LocalGrader.multilingual(),
    "lexical": lambda: crag.graders.LexicalGrader(),
}
"""The names that `--grader` takes. One that needs an LLM goes in `LLM_GRADERS`."""

LLM_GRADERS: "dict[str, Callable[[LLM], Grader]]" = {
    "llm": lambda llm: crag.graders.LLMGrader(llm),
    "cascade": lambda llm: crag.graders.CascadeGrader(crag.graders.LocalGrader(), crag.graders.LLMGrader(llm)),
}

SOURCES: "dict[str, Callable[[Namespace], Source]]" = {
    "wikipedia": lambda args: crag.sources.WikipediaSource(
        args.wikipedia_language or "en",
        args.wikipedia_url,
        contact=args.wikipedia_contact,
        token=terminal.variable("CRAG_WIKI_TOKEN") if args.wikipedia_url else None,
    ),
    "tavily": lambda args: crag.sources.TavilySource(base_url=args.tavily_url),
}
"""The names that `--fallback` takes besides folders. A source's own options go in `_add_answering_options`."""

BOUNDS = {
    "max_false_correct": "The largest share of unanswerable cases that may be judged Correct.",
    "max_discarded": "The largest share of answerable cases that may be judged Incorrect.",
    "max_escalated": "The largest share of cases that the cascade grader may send to the LLM.",
    "min_precision": "The smallest share of the cases judged Correct that must be answerable.",
}
DEFAULT_MODEL = "gpt-4o-mini"
_GRADER_NAMES = (*GRADERS, *LLM_GRADERS)
_GATED_FIGURES = ("accuracy", "auc", "caught", "evidence", "intact", "found")
_FOLDER_HELP = (
    "A folder of documents, which is read with its subfolders: text, Markdown, HTML, PDF, Word, PowerPoint, Excel, "
    "CSV, TSV, notebooks and source files. A file that cannot be read is named and skipped."
)
_OUTPUT_AND_STATUS = (
    "Results go to standard output. Warnings, errors and progress bars go to standard error. The exit status is 0 "
    "after an answer or a refusal, 1 after an error, 2 after bad usage and 130 after Ctrl-C. Set CRAG_DEBUG=1 to see "
    "an error's traceback. Models and indexes are kept in the user's cache folder, or in CRAG_CACHE_DIR if that is "
    "set. CRAG_INDEX_DIR moves the indexes alone. A command never overwrites a file of another kind than it writes."
)


class Command(NamedTuple):
    """The function `run_NAME` in `module` carries the command out, and may return an exit status.

    The list of commands shows `summary`. The command's own help goes on with `details`.
    """

    module: str
    add_arguments: Callable[[ArgumentParser], None]
    summary: str
    details: str = ""


def build_parser() -> ArgumentParser:
    """The parser of the whole command line. The manual's reference of the commands is made from its help."""
    parser = ArgumentParser(
        prog="crag",
        description="Corrective RAG: grade what was retrieved, trim it, search a fallback, or refuse.",
        epilog=_OUTPUT_AND_STATUS,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="Show the version and exit.")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        description = f"{command.summary} {command.details}".strip()
        command.add_arguments(commands.add_parser(name, help=command.summary, description=description))
    return parser


def _add_ask(parser: ArgumentParser) -> None:
    _add_answering_options(parser)
    parser.add_argument("question", metavar="QUESTION", type=_question, help="The question, in quotes.")


def _add_calibrate(parser: ArgumentParser) -> None:
    _add_case_options(parser)
    add = parser.add_argument
    add(
        "--out",
        metavar="FILE",
        type=Path,
        default="calibration.json",
        help="Where to save the calibration, as JSON. An earlier calibration there is replaced. Default: %(default)s.",
    )
    add(
        "--out-html",
        metavar="FILE",
        type=Path,
        help="Also write a web page that shows the trade-off between the two kinds of mistake. The name must end in "
        ".html or .htm.",
    )
    group = parser.add_argument_group(
        "bounds",
        "Each bound is a share between 0 and 1, such as 0.1 for one case in ten. None is set by default. Those that "
        "you set hold together on new cases like yours, with 95 percent confidence.",
    )
    for name, meaning in BOUNDS.items():
        group.add_argument("--" + name.replace("_", "-"), metavar="SHARE", type=_parse_share, help=meaning)
    _add_grader_options(parser, calibration=False)


def _add_eval(parser: ArgumentParser) -> None:
    _add_case_options(parser)
    add = parser.add_argument
    add(
        "--out",
        metavar="FILE.html",
        type=_page,
        help="Also write the results as a web page, with the trade-off curve. The page shows questions and the "
        "grader's reasons.",
    )
    add(
        "--fail-under",
        metavar="[FIGURE=]PERCENT",
        type=_gate,
        action="append",
        default=[],
        help="Exit with status 1 if a figure is undefined or below this percentage, as in 80 or auc=85. The figures "
        f"are {', '.join(_GATED_FIGURES)}, and the default is accuracy. Repeat the option to check several.",
    )
    add(
        "--thresholds",
        metavar="CORRECT,INCORRECT",
        type=_thresholds,
        help="Judge the same grades by these two scores from 0 to 1, the higher first, as in 0.8,0.2. Default: the "
        "grader's own thresholds.",
    )
    add(
        "--answers",
        action="store_true",
        help="Have the LLM answer each case that has accepted answers, both as plain RAG and after the correction, "
        "and compare the results. If every case has recorded web results, always searching is compared too.",
    )
    add(
        "--stability",
        action="store_true",
        help="Grade each case again with a typo, in lower and upper case, with its passages reversed and, if there is "
        "an LLM, paraphrased. Report how many verdicts stay the same.",
    )
    add(
        "--compare",
        choices=_GRADER_NAMES,
        action="append",
        default=[],
        help="Also measure this grader, and compare it with the first on the same cases. Repeat the option for "
        "several.",
    )
    add(
        "--compare-prompt",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="Also measure the LLM as a grader with the prompt in this file. Repeat the option for several.",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--keep",
        metavar="FILE",
        type=Path,
        help="The SQLite file in which grades are kept for 90 days, so that a later run need not grade the same cases "
        "again. Default: grades.sqlite in the cache folder.",
    )
    add(
        "--no-keep", dest="keep", action="store_const", const=False, help="Grade every case afresh, and keep no grades."
    )
    _add_grader_options(parser)


def _add_generate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help=_FOLDER_HELP)
    add(
        "--out",
        metavar="CASES",
        type=Path,
        required=True,
        help="The .jsonl file to write the cases to. A file that this command wrote earlier is continued.",
    )
    add(
        "--questions",
        metavar="N",
        type=_positive,
        default=100,
        help="How many questions the file should hold in the end. A chunk gives at most one, so a small folder gives "
        "fewer. Default: %(default)s.",
    )
    _add_top_k(add, "How many chunks each case holds as its passages.")
    add(
        "--seed",
        metavar="N",
        type=int,
        default=0,
        help="The seed for the random choice of chunks. Default: %(default)s.",
    )
    _add_llm_options(parser)


def _add_label(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "log",
        metavar="LOG",
        help="A log that holds the text of questions and passages, as written by Monitor(path, text=True) or by crag "
        "ask with --log and --log-text.",
    )
    add(
        "--out",
        metavar="CASES",
        type=Path,
        default="labels.jsonl",
        help="The .jsonl file to save the labelled cases to. A file that already holds cases is continued. Default: "
        "%(default)s.",
    )
    add(
        "--count",
        metavar="N",
        type=_positive,
        default=100,
        help="How many questions to draw at random from the log and offer in this run. With --llm, it is how many "
        "should be labelled in the end, so running the command again pays for no more. Default: %(default)s.",
    )
    add(
        "--review",
        action="store_true",
        help="Offer the questions whose best grade is nearest to a threshold. They are no random sample, so a "
        "calibration's bounds do not count them. One that a later random draw reaches joins the sample, with its "
        "label.",
    )
    add(
        "--llm",
        action="store_true",
        help="Have the LLM label the questions, after saying how many calls and tokens that takes. It is sent the "
        "logged questions and passages unredacted. A label that is in the file is never changed.",
    )
    add(
        "--yes",
        action="store_true",
        help="With --llm, start without asking. The command asks only when it runs in a terminal.",
    )
    add(
        "--dry-run",
        action="store_true",
        help="With --llm, say how many calls and tokens the labelling would take, and send nothing.",
    )
    _add_llm_options(parser)


def _add_report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "log",
        metavar="LOG",
        type=Path,
        nargs="+",
        help="One or more JSON Lines logs, plain or gzipped. A record that occurs twice counts once.",
    )
    add(
        "--out",
        metavar="FILE.html",
        type=Path,
        required=True,
        help="Where to write the page. The name must end in .html or .htm. An earlier page of crag's is replaced.",
    )
    add(
        "--csv",
        metavar="FILE",
        type=Path,
        help="Also write, for a spreadsheet, every topic that the documents did not answer, with up to ten of its "
        "questions, its web pages and its nearest document. An earlier such list is replaced.",
    )
    add(
        "--tenant",
        metavar="NAME",
        help="Report on this tenant alone. Use it before you share a page, since the page's own filter hides other "
        "tenants' questions but leaves them in the file. Default: all tenants.",
    )
    add(
        "--by-words",
        action="store_true",
        help="Group questions into topics by the words that they share, without loading the embedder.",
    )


def _add_answering_options(parser: ArgumentParser) -> None:
    """The options that `ask` and `chat` share."""
    add = parser.add_argument
    add("folder", metavar="FOLDER", help=_FOLDER_HELP)
    add(
        "--explain",
        action="store_true",
        help="Also print how each chunk was graded, which searches were made, and which strips were kept.",
    )
    add(
        "--json",
        action="store_true",
        help="Print one JSON object for each answer, with the answer, its verdicts, its sources and the correction.",
    )
    add(
        "--log",
        metavar="FILE",
        help="Append a record of each question to this JSON Lines file, for crag report and crag label. A new log can "
        "be read only by its owner. An existing file must be a plain, uncompressed log.",
    )
    add(
        "--log-text",
        action="store_true",
        help="With --log, also record the question, the passages and any answer that an LLM wrote. By default no text "
        "is logged.",
    )
    add(
        "--shadow",
        action="store_true",
        help="Run in shadow mode: grade the chunks, but never trim them, search a fallback or refuse. With --json, "
        "correction.refused says what would have happened.",
    )
    add = parser.add_argument_group(
        "retrieval",
        "When FOLDER falls short, the fallback folders are searched in order, and then the other sources. A search "
        "that fails is reported, and is not an error.",
    ).add_argument
    _add_top_k(add, "How many chunks to retrieve from each folder.")
    add(
        "--fallback",
        metavar="DIR|NAME",
        action="append",
        default=[],
        help=f"Another folder to search, or the name of a source: {' or '.join(SOURCES)}. If a folder has such a "
        "name, the folder is searched. Repeat the option for several. By default there is no fallback.",
    )
    add_source = partial(add, action="append_const", dest="sources", default=[])
    add_source("--wikipedia", const="wikipedia", help="Fall back to Wikipedia. See also --wikipedia-contact.")
    add_source("--web", const="tavily", help="Fall back, last of all, to Tavily's web search. It needs TAVILY_API_KEY.")
    add(
        "--wikipedia-contact",
        metavar="CONTACT",
        help="Your e-mail address or the URL of a contact page, which is sent to Wikipedia with each request. Without "
        "one, Wikipedia allows only about three searches a minute. Default: the variable CRAG_WIKI_CONTACT.",
    )
    add(
        "--wikipedia-language",
        metavar="CODE",
        help="With --wikipedia, the code of the language whose Wikipedia is searched, such as de. Default: en.",
    )
    add(
        "--wikipedia-url",
        metavar="URL",
        type=_url,
        help="With --wikipedia, the api.php of another MediaWiki to search in its place. If the variable "
        "CRAG_WIKI_TOKEN is set, it is sent there as a bearer token.",
    )
    add(
        "--tavily-url",
        metavar="URL",
        type=_url,
        help="With --web, a proxy or test server to use in place of Tavily's own.",
    )
    add(
        "--qdrant-url",
        metavar="URL",
        type=_url,
        help="Keep the index on this Qdrant server, with the variable QDRANT_API_KEY as the key if it is set. Nothing "
        "then keeps two commands from indexing the same folder at once. By default the index is kept in the cache "
        "folder.",
    )
    _add_grader_options(parser)


def _add_case_options(parser: ArgumentParser) -> None:
    """The options that `calibrate` and `eval` share."""
    add = parser.add_argument
    add(
        "cases",
        metavar="CASES",
        help="A file of labelled cases, as JSON Lines, JSON, CSV, TSV or xlsx. A case is a question, the passages "
        "retrieved for it, and whether they answer it. A table needs the columns question and answerable.",
    )
    add(
        "--folder",
        metavar="DIR",
        help="A folder of documents from which passages are retrieved for the cases that have none.",
    )
    _add_top_k(add, "With --folder, how many chunks to retrieve for each case.")
    add("--json", action="store_true", help="Print the result as one JSON object.")


def _add_top_k(add: Callable[..., Action], meaning: str) -> None:
    add("--top-k", metavar="N", type=_positive, default=5, help=f"{meaning} Default: %(default)s.")


def _add_grader_options(parser: ArgumentParser, *, calibration: bool = True) -> None:
    add = parser.add_argument_group("grader").add_argument
    add(
        "--grader",
        choices=_GRADER_NAMES,
        help="What decides whether a passage answers the question. local runs three English models on the CPU. light "
        "leaves out the largest of them, the judge. multilingual runs a cross-encoder for other languages. lexical "
        "compares words and needs no model. llm asks the LLM. cascade runs local, and asks the LLM when that is "
        "unsure. Default: cascade if there is an LLM, and otherwise local.",
    )
    if calibration:
        add(
            "--calibration",
            metavar="FILE",
            type=Path,
            help="Use the grader and the thresholds that crag calibrate saved in this file. An LLM that was not part "
            "of that calibration does not grade.",
        )
    _add_llm_options(parser)


def _add_llm_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "LLM",
        "An LLM is used if the variable OPENAI_API_KEY is set, or if a compatible server is named. It is sent "
        "questions and the text of documents, and the key goes to whichever server you name.",
    ).add_argument
    add(
        "--model",
        metavar="NAME",
        help="The model's name. One that LlamaIndex does not list is taken for a chat model. Default: "
        f"{DEFAULT_MODEL}.",
    )
    add(
        "--api-base",
        metavar="URL",
        type=_url,
        help="The address of an OpenAI-compatible server, such as http://localhost:11434/v1 for Ollama. Default: the "
        "variable OPENAI_API_BASE, then OPENAI_BASE_URL, and then OpenAI itself.",
    )
    add(
        "--context-window",
        metavar="TOKENS",
        type=_positive,
        help="How many tokens the model can read at once. Default: the model's own limit if LlamaIndex lists it, and "
        "otherwise 4096, which is all that Ollama often allows.",
    )
    add(
        "--temperature",
        metavar="T",
        type=_temperature,
        help="The temperature at which answers are written, from 0 to 2. Pass 1 for a model that takes no other. "
        "Default: 0.1.",
    )
    add("--no-llm", action="store_true", help="Use no LLM, even if a key is set.")


COMMANDS = {
    "ask": Command(
        "ask",
        _add_ask,
        "Answer a question from a folder of documents, or refuse.",
        "The command indexes the folder, retrieves chunks of about 1,000 characters, corrects that retrieval, and "
        "prints the answer, the verdict and the sources. With an LLM, the LLM writes the answer, settles unsure "
        "grades and rewrites search queries. Without one, the best strips are quoted. Later runs index only the files "
        "that have changed.",
    ),
    "chat": Command(
        "ask",
        _add_answering_options,
        "Hold a conversation with a folder of documents.",
        "Type or pipe in one message on each line. /reset forgets the conversation, and /exit or the end of the input "
        "ends it. Without an LLM, the best strips are quoted. A turn that fails is reported and the conversation goes "
        "on, but the exit status is then 1.",
    ),
    "download": Command(
        "ask",
        lambda parser: None,
        "Fetch and convert the local models now, so that later runs need no network.",
        "They are the embedder, the cross-encoder and the judge, about 1.2 GB to download in all. They are kept in "
        "the user's cache folder, or in CRAG_CACHE_DIR. Run this while you build a container image.",
    ),
    "generate": Command(
        "tune",
        _add_generate,
        "Have an LLM write cases from a folder of documents, where you have no labels.",
        "Each question takes one call to the LLM, and gives two model-labelled cases: one with the chunk that answers "
        "it, and one without. Each is saved as it arrives, and Ctrl-C waits for the calls under way. Such questions "
        "are closer to the documents' wording than your users' questions are, so prefer crag label once you have a "
        "log.",
    ),
    "label": Command(
        "label",
        _add_label,
        "Label logged questions to calibrate on, with one key each or by an LLM.",
        "Each question is shown with its passages, and without its verdict. Press y if the passages answer it and n "
        "if they do not. The keys 1 to 9 and 0 mark which of the first ten passages answer, s skips the question, u "
        "takes back the last label, and q quits. Each label is saved at once, and the same command continues where "
        "you stopped. Keys may be piped in. The strips that were kept are shown first, marked with >. Judge the whole "
        "passages that follow them, so read on before you press n.",
    ),
    "calibrate": Command(
        "tune",
        _add_calibrate,
        "Choose thresholds that keep to your bounds on new cases, and save them.",
        "The command prints each rate of mistakes before and after calibrating. If there are too few cases for a "
        "bound, or it is out of reach, the error says how many are needed or what can be shown. Use the saved file "
        "with the option --calibration, or with tuning.load_calibration in Python.",
    ),
    "eval": Command(
        "tune",
        _add_eval,
        "Measure a grader on labelled cases.",
        "The command puts each case through the correction, and prints figures in percent with 95 percent intervals, "
        "a table of verdicts against labels, and the ten worst mistakes. A run that is interrupted resumes from the "
        "grades that it kept.",
    ),
    "report": Command(
        "report",
        _add_report,
        "Turn a log into one page: verdicts over time, what to write next, stale documents, cost and latency.",
        "The topics to write about need a log that holds the questions' text.",
    ),
}


class _ShowVersion(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        terminal.show(f"crag {version('llama-index-crag')}")
        parser.exit()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 2:
            return float(text)
    raise ArgumentTypeError("must be a number from 0 to 2")


def _parse_share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ArgumentTypeError("must be a share above 0 and below 1, such as 0.25 for 25%")


def _url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ArgumentTypeError("must start with http:// or https:// and name a host")
    return text.strip()


def _question(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("must not be blank")
    # Bytes that the locale could not decode arrive as lone surrogates, which no tokenizer takes.
    return text.encode(errors="surrogateescape").decode(errors="replace").strip()


def _gate(text: str) -> tuple[str, float]:
    """The name of a figure, and the lowest percentage that passes."""
    name, _, number = text.rpartition("=")
    name = name.strip().lower() or "accuracy"
    with suppress(ValueError):
        least = float(number.removesuffix("%"))
        if name in _GATED_FIGURES and 0 <= least <= 100:
            if 0 < least < 1:
                raise ArgumentTypeError(f"is in percent: write {100 * least:g}, not {least:g}")
            return name, least
    raise ArgumentTypeError(f"must be a percentage such as 80 or auc=85; the figures are {', '.join(_GATED_FIGURES)}")


def _thresholds(text: str) -> Thresholds:
    with suppress(ValueError):
        correct, incorrect = map(float, text.split(","))
        return Thresholds(correct, incorrect)
    raise ArgumentTypeError("must be two scores from 0 to 1, the higher first, such as 0.8,0.2")


def _page(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise ArgumentTypeError("must end in .html")
    return Path(text)
