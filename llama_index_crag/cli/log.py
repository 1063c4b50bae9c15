"""The options that log queries."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from llama_index_crag.cli import terminal

if TYPE_CHECKING:
    from llama_index_crag.cli.answer import Answer
    from llama_index_crag.monitoring import Monitor


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--log", metavar="FILE", help="append the query's record to this JSON Lines file")
    parser.add_argument("--log-text", action="store_true", help="log the question, passages and answer too")
    parser.add_argument("--shadow", action="store_true", help="grade, but never trim, search or refuse")


def from_arguments(args: Namespace) -> "Monitor | None":
    if args.log is None:
        if args.log_text:
            raise ValueError("--log-text needs a file to write to: add --log FILE.")
        return None

    from llama_index_crag.monitoring import JsonLines, Monitor

    sink = JsonLines(args.log)
    try:
        sink.check()
    except OSError as error:
        raise ValueError(f"Cannot write the log {args.log}: {error.strerror}. Give --log another file.") from error
    return Monitor(sink, text=args.log_text)


def as_given(answer: "Answer") -> "Answer":
    """The answer to show. In shadow mode a refusal is only what would have happened."""
    from dataclasses import replace

    correction = answer.correction
    if not (correction.shadow and correction.refused and correction.nodes):
        return answer
    terminal.note("Without --shadow this question would be refused, unless a fallback answered it.")
    correction = replace(correction, refused=False)
    return replace(answer, correction=correction) if answer.model else answer.quoting(correction)
