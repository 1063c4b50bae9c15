"""The `crag` command, and the only code that prints.

A subcommand is a module with `add_arguments(parser)` and `run(args)`, whose docstring is its help. It imports anything
heavy inside `run`, so that `--help` is instant.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from llama_index_crag.cli import ask, calibrate, chat, download, eval, generate, label, report, terminal
from llama_index_crag.errors import CragError

COMMANDS = {
    "ask": ask,
    "calibrate": calibrate,
    "chat": chat,
    "download": download,
    "generate": generate,
    "label": label,
    "eval": eval,
    "report": report,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="crag", description="Corrective RAG: grade what was retrieved, trim it, search a fallback, or refuse."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, its own status, 1 after an error or 130 after Ctrl-C; bad usage exits with 2."""
    args = build_parser().parse_args(argv)
    try:
        with terminal.logging_to_stderr():
            return int(args.run(args) or 0)
    except KeyboardInterrupt:
        terminal.note("Interrupted.")
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("CRAG_DEBUG"):
            raise
        known = isinstance(error, CragError | OSError | ValueError)
        cause = str(error) if known else f"{type(error).__name__}: {error} (set CRAG_DEBUG=1 for a traceback)"
        terminal.note(f"crag: error: {cause}")
        return 1
